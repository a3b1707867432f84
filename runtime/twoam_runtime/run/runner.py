"""One run from start to end: open the robot, start the other processes, loop, and leave nothing behind."""

import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from twoam import plugins
from twoam.config import read_toml
from twoam.embodiment import Joints
from twoam.errors import InputError
from twoam.messages import STANDARD_VIEWS, Command, check_text
from twoam.spec import Contract
from twoam_runtime.cameras import Camera, open_configured
from twoam_runtime.cameras.optics import describe_view
from twoam_runtime.clock import Clock, SimulatedClock, WallClock
from twoam_runtime.control import Rules
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.control.rules import Pacing
from twoam_runtime.control.teleop import can_jog
from twoam_runtime.control.tick import Tick, Watcher
from twoam_runtime.operator.display import Display
from twoam_runtime.operator.keyboard import KEY_HELP, Keys
from twoam_runtime.operator.station import OperatorStation
from twoam_runtime.recording import Header
from twoam_runtime.recording.recorder import Recorder
from twoam_runtime.recording.video import VideoSink
from twoam_runtime.recording.writer import RecordingWriter
from twoam_runtime.robots import Extendable, GripsAlone, Revealing, Robot, Sighted, World, cameras_of
from twoam_runtime.robots.fit import check_limits, fit
from twoam_runtime.run.aspect import check_cameras
from twoam_runtime.run.config import FILE_NAME, Config
from twoam_runtime.run.loop import Loop
from twoam_runtime.run.priority import Priority
from twoam_runtime.run.processes import TASK_AGENTS, Processes
from twoam_runtime.workers import ThreadWorker

VIEW_HZ = 10.0
RENDERED_CONSOLE_HZ = 4.0
NO_POLICY = "none, because the operator teaches"
THINKING_HORIZONS = 20
"""How many of a benchmark's horizons a VLM gets in real time. One that takes 10 s a reply needs about twelve."""


@dataclass(frozen=True)
class Options:
    """What belongs to one run, and not to the rig that the config describes."""

    relay: Sequence[str] = ()
    """Arguments that make twoam-agent repeat one command."""
    seconds: float = math.inf
    video: Path | None = None
    shadow: bool = False
    armed: bool = False
    keys: bool = True
    teach: Literal["device", "hand"] | None = None
    """How the operator moves the arm in a run with no policy and no Agent, whatever the config has."""


class Runner:
    """After `run`, however it ended, `metrics`, `fault` and `results` say what happened."""

    def __init__(self, config: Config, options: Options) -> None:
        self.metrics = Metrics()
        self.fault: str | None = None
        self.results: list[str] = []
        self._config, self._options = config, options
        self._agent = _agent_name(config, options)

    def run(self) -> None:
        config = self._config
        if config.robot_name is None:
            raise InputError(f"choose a robot with --robot, or run twoam-doctor to write a {FILE_NAME}")
        open_robot = plugins.find("robot", config.robot_name)
        if self._options.teach is None and config.policy.bundle is None and config.policy.address is None:
            raise InputError(f"give --bundle DIR or --policy ADDRESS, or run twoam-doctor to write a {FILE_NAME}")
        with ExitStack() as stack:
            display = stack.enter_context(closing(Display()))
            processes = Processes(config, display.log, stack)
            if self._options.teach is None:
                processes.start_policy()
            if config.console.enabled:
                processes.start_console()
            robot = stack.enter_context(closing(self._open(open_robot)))
            self._run_robot(robot, processes, display, stack)

    def _run_robot(self, robot: Robot, processes: Processes, display: Display, stack: ExitStack) -> None:
        config, options, log = self._config, self._options, display.log
        world = robot if isinstance(robot, World) else None
        instruction = self._first_task(world)
        if self._agent in TASK_AGENTS and not (instruction or "plan" in config.agent.options):
            raise InputError("the Agent needs a task: give --instruction, or set it under [agent]")
        if self._agent != "console":
            processes.start_agent(self._agent, options.relay, self._agent_options(robot, instruction))
        configured = self._open_cameras(robot, stack)
        pacing = self._pacing(robot)
        chunk_age_s = config.limits_over(robot.info.limits).chunk_age_s
        policy = None if options.teach else processes.connect_policy(pacing.lockstep, chunk_age_s)
        peers = processes.peers(policy)
        if policy is not None:
            fit(robot, policy.contract)
        named = configured or (cameras_of(robot) if isinstance(robot, Sighted) else {})
        contract = _teaching_contract(robot, list(named)) if policy is None else policy.contract
        rules = self._rules(robot, contract, pacing)
        cameras = contract.select(named, "[cameras]" if configured else robot.info.name)
        check_cameras(contract, named, config.cameras)
        optics, calibration = describe_view(cameras[contract.cameras[0]], configured, config.cameras)
        pace = "in lockstep" if rules.pacing.lockstep else "in real time"
        log(f"{robot.info.name}, {pace}; {'teaching' if policy is None else policy.description}")
        for notice in self._notices(rules):
            log(f"notice: {notice}")
        endings = ["ended", "fault"]
        if self._agent == "vlm" and not pacing.lockstep and isinstance(robot, Extendable):
            robot.extend_horizon(THINKING_HORIZONS)
            endings.append("done")
            log(f"notice: the VLM has {THINKING_HORIZONS} times the task's horizon, so this is no benchmark score")

        header = Header(
            rules=rules,
            started_ns=time.time_ns(),
            robot=robot.info.name,
            simulated=robot.info.simulated,
            instruction=instruction,
            agent=self._agent,
            policy=NO_POLICY if policy is None else policy.description,
            bundle_hash="" if policy is None else policy.bundle_hash,
            shadow=options.shadow,
            config=msgspec.to_builtins(config),
            optics=optics,
            calibration=calibration,
        )
        console = processes.connect_console(rules, 1 / (VIEW_HZ if world is None else RENDERED_CONSOLE_HZ))
        recorders = self._open_recorders(header, world is not None, stack)
        keys = stack.enter_context(closing(Keys(log))) if options.keys else None
        station = OperatorStation(rules, log, keys, console, recorders)
        self.metrics, display.status = station.metrics, station.status
        if keys is not None and keys.is_terminal:
            log(KEY_HELP)
        if rules.start_held:
            log("the arm is held: press g, or Resume in the console, to arm it")

        clock: Clock = WallClock() if world is None else SimulatedClock(None if rules.pacing.lockstep else WallClock())
        watchers: list[Watcher] = [station.watch, *recorders.values()]
        if rules.pacing.lockstep:
            watchers.append(partial(_pace_override, WallClock(), rules.period_s))
        routines = stack.enter_context(closing(ThreadWorker("routines"))) if world is None else None
        loop = Loop(
            rules, robot, cameras, peers, clock, instruction, station.listen, watchers, options.shadow, routines
        )
        end_s = clock.now() + options.seconds - 1e-6

        def is_over(tick: Tick) -> bool:
            self.fault = tick.after.fault
            ended = world is not None and rules.has_agent and tick.record.outputs.mode in endings
            watched = console is not None and console.watched  # Its operator may clear the fault, or go again.
            return (ended and not watched) or clock.now() >= end_s or (keys is not None and keys.quit)

        try:
            with closing(Priority(world is None, log)) as priority:
                watchers.append(priority.watch)
                loop.run(is_over)
        finally:
            display.status = None
            if console is not None:
                console.end(None if world is None else world.summary())
            if score := station.scoreboard.score:
                self.results.append(f"trials: {score}")
        if world is not None:
            self.results.append(world.summary())

    def _first_task(self, world: World | None) -> str:
        """The one that the Agent would work on, wherever it was given."""
        agent = self._config.agent
        given = agent.options if self._agent in TASK_AGENTS else {}
        task = given.get("instruction") or agent.instruction or ("" if world is None else world.instruction)
        if not task and "plan" in given:
            task = read_toml(Path(str(given["plan"])).expanduser()).get("instruction", "")
        check_text("the instruction", task)
        return task

    def _agent_options(self, robot: Robot, instruction: str) -> dict[str, Any]:
        if self._agent == "scripted" and isinstance(robot, Revealing):
            return robot.agent_options
        # Told its task now, the local Agent says before the arm is armed that it has no plan for it.
        return {"first_task": instruction} if self._agent == "local" and instruction else {}

    def _open(self, open_robot: Callable[..., Robot]) -> Robot:
        try:
            return open_robot(self._config.robot_options, WallClock.now)
        except InputError as error:
            if self._config.robot_options or "twoam-doctor" in str(error):
                raise
            raise InputError(f"{str(error).rstrip('.')}. Run twoam-doctor to write a {FILE_NAME}") from None

    def _open_cameras(self, robot: Robot, stack: ExitStack) -> dict[str, Camera]:
        """Those of the config, which a robot that has its own does without."""
        tables = self._config.cameras
        if not tables and isinstance(robot, Sighted):
            return {}
        if not tables:
            raise InputError(f"{robot.info.name} needs [cameras] in {FILE_NAME}. Run twoam-doctor to write one")
        if isinstance(robot, World):
            raise InputError(f"{robot.info.name} renders its own views. Remove [cameras] from the config")
        moves_hardware = not (robot.info.simulated or self._options.shadow)
        return {
            name: stack.enter_context(closing(open_configured(name, table, WallClock.now, moves_hardware)))
            for name, table in tables.items()
        }

    def _pacing(self, robot: Robot) -> Pacing:
        config, options, is_world = self._config, self._options, isinstance(robot, World)
        pacing = config.pacing_with(lockstep=is_world and self._agent != "console")
        if pacing.lockstep and not is_world:
            raise InputError(f"lockstep pauses the world, which {robot.info.name} cannot do. Run it in real time")
        if options.armed and not robot.info.simulated:
            raise InputError("--armed is for simulated robots. On hardware, arm the run with g or in the console")
        return pacing

    def _rules(self, robot: Robot, contract: Contract, pacing: Pacing) -> Rules:
        config, options, is_world = self._config, self._options, isinstance(robot, World)
        limits = config.limits_over(robot.info.limits.for_policy(contract))
        check_limits(limits, robot.info)
        if options.shadow:  # An arm that is sent nothing follows nothing.
            limits = replace(limits, tracking_error_m=1e3, tracking_error_rad=1e3, tracking_error_joint_rad=1e3)
        rules = Rules(
            contract=contract,
            limits=limits,
            body=robot.info.body,
            pacing=pacing,
            run_id=uuid.uuid4().hex[:12],
            start_held=not (is_world or options.armed or options.shadow),
            reset_opens_gripper=is_world,
            has_agent=self._agent != "console",
            has_policy=options.teach is None,
            guided=options.teach == "hand",
            grips_alone=isinstance(robot, GripsAlone),
            teaching=config.teaching,
            hints=config.agent.hints,
        )
        if options.teach == "device" and not can_jog(rules):
            raise InputError(f"{robot.info.name} takes joints, and an input device moves only a pose")
        if rules.guided and not rules.grips_alone:
            raise InputError(f"{robot.info.name} cannot work its gripper while it is guided by hand. Use --teach")
        return rules

    def _notices(self, rules: Rules) -> Iterator[str]:
        if rules.contract.weights == "random":
            yield "these weights are untrained, so the arm will move at random"
        if any(isinstance(part, Joints) and part.arm not in rules.body.kinematics for part in rules.body.target):
            yield "this robot gives no kinematics, so the guard limits its joints, and not where its hand goes"
        if self._agent == "scripted":
            yield "the scripted Agent reads the simulator's truth"
        if self._options.shadow:
            yield "this is a shadow run, so nothing is sent to the robot"

    def _open_recorders(self, header: Header, renders: bool, stack: ExitStack) -> dict[str, Recorder]:
        recording, video, rules = self._config.recording, self._options.video, header.rules
        recorders: dict[str, Recorder] = {}

        def add(name: str, path: Path, recorder: Recorder) -> None:
            def finish() -> None:
                recorder.close()
                self.results.append(f"{name}: {path}" + (f" ({recorder.trouble})" if recorder.trouble else ""))

            recorders[name] = recorder
            stack.callback(finish)

        if video is not None:
            view_hz = rules.contract.rate_hz if rules.pacing.lockstep else VIEW_HZ
            add("video", video, Recorder(VideoSink(video, rules.contract.rate_hz), view_hz))
        if recording.enabled:
            path = Path(recording.folder, f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{rules.run_id}.mcap").expanduser()
            try:
                writer = RecordingWriter(path, header, recording.min_free_gb * 1e9)
            except OSError as error:
                raise InputError(f"cannot record: {error}. Give another --record DIR, or --no-record") from None
            default_hz = 0 if renders else VIEW_HZ
            add("recording", path, Recorder(writer, default_hz if recording.view_hz is None else recording.view_hz))
        return recorders


def _pace_override(clock: Clock, period_s: float, tick: Tick) -> None:
    """Lockstep runs as fast as it can. An operator's command plays in real time, so that they can watch and stop it."""
    outputs = tick.record.outputs
    if (outputs.manual or isinstance(tick.record.inputs.override, Command)) and not outputs.paused:
        clock.wait(period_s)


def _teaching_contract(robot: Robot, cameras: Sequence[str]) -> Contract:
    """What a policy that learns from this run would take and give. No model sees the views, so their size is unused."""
    info, agent_view_first = robot.info, sorted(cameras, key=lambda name: name != STANDARD_VIEWS[0])
    return Contract(
        cameras=tuple(agent_view_first),
        rate_hz=info.rate_hz,
        frame=info.frame,
        state=info.body.state,
        action=info.body.target,
        image_size=(256, 256),
    )


def _agent_name(config: Config, options: Options) -> str:
    if options.teach == "device" and not config.console.enabled:
        raise InputError("input devices reach the run through the console, so --teach needs it")
    if options.teach is not None:
        return "console"
    given = config.agent.options
    name = (config.agent.name or ("vlm" if "url" in given else "local" if "plan" in given else "console")).strip()
    if options.relay:
        return "relay"
    if "plan" in given and ("://" in name or name.lower() in ("console", "scripted", "instruction")):
        raise InputError(f"--plan is for --agent vlm or local, not {name}")
    if name.lower() == "console" and not config.console.enabled:
        raise InputError("without the console, nothing would give commands. Choose an --agent, or give --say")
    return name if "://" in name else name.lower()
