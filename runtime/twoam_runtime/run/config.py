"""twoam.toml: one file that says which robot, cameras, policy and Agent a run uses."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import asdict, replace

from twoam.config import Settings, apply_change, convert, read_toml
from twoam.errors import InputError
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.rules import Pacing, Teaching

FILE_NAME = "twoam.toml"
Table = dict[str, Any]
Seconds = Annotated[float, Meta(gt=0, le=3600)]


class PolicyConfig(Settings, frozen=True, kw_only=True):
    bundle: str | None = None
    """Served by a process that the run starts."""
    address: str | None = None
    """A server that is already running."""
    engine: str = "auto"
    threads: Annotated[int, Meta(ge=1)] | None = None
    keys: str | None = None
    timeout_s: Seconds | None = None
    openpi: Table | None = None
    """What an openpi server does not say about itself."""

    def __post_init__(self) -> None:
        if self.bundle is not None and self.address is not None:
            raise InputError("[policy] takes a bundle or an address, not both")


class AgentConfig(Settings, frozen=True, kw_only=True):
    name: str | None = None
    """`vlm`, `console`, a plug-in's name, or the address of an Agent that is already running."""
    instruction: str | None = None
    hints: bool = True
    keys: str | None = None
    timeout_s: Seconds = 120.0
    """For one round, which may hold several requests to a VLM."""
    options: Table = {}


class ConsoleConfig(Settings, frozen=True, kw_only=True):
    enabled: bool = True
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None


class RecordingConfig(Settings, frozen=True, kw_only=True):
    enabled: bool = True
    folder: str = "recordings"
    view_hz: Annotated[float, Meta(ge=0, le=1000)] | None = None
    """How often views are kept, besides those that the policy saw and those of every tick that the operator drives.

    By default 10, and 0 where they must be rendered.
    """
    min_free_gb: Annotated[float, Meta(ge=0, le=1e6)] = 1.0


class Config(Settings, frozen=True, kw_only=True):
    robot: Table = {}
    """An optional `name`, and that robot's options."""
    cameras: dict[str, Table] | None = None
    """By the names that the policy has for them. Each table has a `kind`, and that kind's options."""
    limits: Table = {}
    """Changes to the robot's own defaults."""
    policy: PolicyConfig = PolicyConfig()
    agent: AgentConfig = AgentConfig()
    pacing: Table = {}
    teaching: Teaching = Teaching()
    console: ConsoleConfig = ConsoleConfig()
    recording: RecordingConfig = RecordingConfig()

    def __post_init__(self) -> None:
        if not isinstance(self.robot.get("name", ""), str):
            raise InputError('[robot] name must be text, such as "franka"')
        for name, table in (self.cameras or {}).items():
            if not isinstance(table.get("kind"), str):
                raise InputError(f'[cameras.{name}] needs a kind, such as kind = "usb"')
        # The robot's defaults are unknown until it is open, and a typing mistake should not wait for that.
        joints = self.limits.get("joint_min_rad", self.limits.get("joint_max_rad"))
        far = (1e9,) * (len(joints) if isinstance(joints, list | tuple) else 0)
        boundless = Limits(workspace_min_m=(-1e9, -1e9, -1e9), workspace_max_m=(1e9, 1e9, 1e9))
        self.limits_over(replace(boundless, joint_min_rad=tuple(-end for end in far), joint_max_rad=far))
        self.pacing_with(lockstep=False)

    @property
    def robot_name(self) -> str | None:
        return self.robot.get("name", "").strip().lower() or None

    @property
    def robot_options(self) -> Table:
        return {key: value for key, value in self.robot.items() if key != "name"}

    def limits_over(self, defaults: Limits) -> Limits:
        return convert(asdict(defaults) | self.limits, Limits, "[limits]")

    def pacing_with(self, *, lockstep: bool) -> Pacing:
        """`lockstep` is the default for this robot and Agent."""
        return convert({"lockstep": lockstep} | self.pacing, Pacing, "[pacing]")


def load(path: Path | None = None, changes: Mapping[str, Any] | None = None) -> Config:
    """The config at `path`, or the working folder's, with `changes` such as `{"policy.bundle": ...}` on top."""
    file = path or Path(FILE_NAME)
    if not file.is_file():
        raise InputError(f"there is no config at {file.absolute()}. Run twoam-doctor to write one")
    return changed(convert(read_toml(file), Config, str(file)), changes or {})


def for_run(path: Path | None, changes: Mapping[str, Any], tell: Callable[[str], None]) -> Config:
    """As `load`, but the working folder may have no config, or one for another robot than `changes` names."""
    config = load(path) if path is not None or Path(FILE_NAME).exists() else Config()
    wanted = changed(config, changes)
    if config.robot_name in (None, wanted.robot_name):
        # Options such as a VLM's URL would be nonsense to another Agent.
        same_agent = (config.agent.name or "vlm").lower() == (wanted.agent.name or "vlm").lower()
        return wanted if same_agent else changed(config, {"agent.options": {}} | dict(changes))
    if path is not None:
        raise InputError(f"{path} is for the robot `{config.robot_name}`. Leave out --robot, or give another --config")
    tell(f"notice: {FILE_NAME} is for the robot `{config.robot_name}`, so this run does not use it")
    return changed(Config(), changes)


def changed(config: Config, changes: Mapping[str, Any]) -> Config:
    data = msgspec.to_builtins(config)
    for dotted, value in changes.items():
        apply_change(data, dotted, value)
    return convert(data, Config, "the command line")
