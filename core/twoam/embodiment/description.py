"""An embodiment, and the TOML files that hold one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from twoam.config import Settings, convert, read_json, read_toml, suggest
from twoam.embodiment import vectors
from twoam.embodiment.parts import Numbers
from twoam.embodiment.vectors import POSE_AND_GRIPPER, Parts
from twoam.embodiment.wording import Wording
from twoam.errors import InputError
from twoam.messages import MAX_CAMERAS, MAX_STATE_WIDTH, POINT_RANGE, STANDARD_VIEWS, Array, Command, Observation

T = TypeVar("T")
CameraName = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z", max_length=64)]

_SHIPPED = Path(__file__).with_name("shipped")
_REQUIRED = ("cameras", "rate_hz", "state", "action")


class Embodiment(Settings, frozen=True, kw_only=True):
    """The defaults are twoam's own: two views, and an absolute pose and gripper at 20 Hz."""

    cameras: Annotated[tuple[CameraName, ...], Meta(min_length=1, max_length=MAX_CAMERAS)] = STANDARD_VIEWS
    """The first is the agent view, which the Agent sees and points refer to."""
    aliases: dict[CameraName, CameraName] = {}
    """Other names for those cameras, as checkpoints, clients and rigs call them."""
    mirrored: bool = False
    """The policy takes the mirror image of each upright view."""
    rate_hz: Annotated[float, Meta(gt=0, le=1e6)] = 20.0
    frame: str = "robot_base"
    state: Parts = POSE_AND_GRIPPER
    action: Annotated[Parts, Meta(min_length=1)] = POSE_AND_GRIPPER
    simulator_only: bool = False
    """Its actions suit a simulator's controller, so they never drive hardware."""
    stock_look: bool = False
    """It learnt from LIBERO's own images, so twoam's LIBERO must not draw its lighter meshes for it."""
    hints: Wording = Wording()

    def __post_init__(self) -> None:
        if len(set(self.cameras)) < len(self.cameras):
            raise InputError(f"two cameras have one name: {', '.join(self.cameras)}")
        for alias, camera in self.aliases.items():
            if alias in self.cameras or camera not in self.cameras:
                raise InputError(f"the alias `{alias}` must be a new name for one of: {', '.join(self.cameras)}")
        if len(set(vectors.standard(self.action))) < len(self.action):
            raise InputError("the action has two parts of one kind. Give each the `arm` that it belongs to")
        if max(self.state_dim, self.action_dim) > MAX_STATE_WIDTH:
            raise InputError(f"a state or an action may have {MAX_STATE_WIDTH} numbers at most")

    @property
    def state_dim(self) -> int:
        return vectors.width(self.state)

    @property
    def action_dim(self) -> int:
        return vectors.width(self.action)

    @property
    def drives_robots(self) -> bool:
        return not any(isinstance(part, Numbers) for part in self.action)

    @property
    def embodiment(self) -> "Embodiment":
        """Without the fields that a subclass adds."""
        return Embodiment(**{name: getattr(self, name) for name in Embodiment.__struct_fields__})

    def select(self, named: Mapping[str, T], owner: str = "the observation") -> dict[str, T]:
        """What `named` has for each camera, in order and under the camera's own name. The rest is left out."""
        selected = {}
        for camera in self.cameras:
            names = [camera, *(alias for alias, meant in self.aliases.items() if meant == camera)]
            if len(found := [name for name in names if name in named]) != 1:
                problem = f"{owner} has {'both ' if found else ''}{', '.join(found or named) or 'none'}"
                raise InputError(f"the policy needs one camera called {' or '.join(names)}, and {problem}")
            selected[camera] = named[found[0]]
        return selected

    def views(self, images: Mapping[str, Array]) -> dict[str, Array]:
        """Upright images as the policy takes them."""
        return {name: image[:, ::-1] if self.mirrored else image for name, image in self.select(images).items()}

    def observe(self, images: Mapping[str, Array], state: Array, parts: Parts) -> Observation:
        """A robot's upright images, and its state of `parts`, as the policy takes them."""
        return Observation(images=self.views(images), state=vectors.convert(state, parts, self.state))

    def orient(self, command: Command) -> Command:
        """Points in the upright agent view as points in the policy's, or the other way."""
        if not self.mirrored:
            return command
        return msgspec.structs.replace(command, **{k: (POINT_RANGE - x, y) for k, (x, y) in command.points.items()})


def load(name: str | Path) -> Embodiment:
    """One that ships with twoam, or a TOML or JSON file. With `base = "NAME"`, a file changes a shipped one."""
    path = Path(name).expanduser() if Path(name).expanduser().is_file() else _shipped(str(name))
    tables = read_json(path) if path.suffix.lower() == ".json" else read_toml(path)
    if "base" in tables:
        tables = _over(read_toml(_shipped(str(tables.pop("base")))), tables)
    embodiment = convert(tables, Embodiment, str(name))
    if missing := [key for key in _REQUIRED if key not in tables]:
        raise InputError(f"{name} must say its {' and '.join(missing)}, or name a `base` that does")
    return embodiment


def _shipped(name: str) -> Path:
    files = {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}
    if name.lower() not in files:
        raise InputError(f"`{name}` is neither a file nor an embodiment that twoam ships. {suggest(name, [*files])}")
    return files[name.lower()]


def _over(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if "cameras" in changes:
        base.pop("aliases", None)  # They are names of the cameras that have been replaced.
    return base | changes
