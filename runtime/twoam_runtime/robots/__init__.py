"""What the control loop needs of an arm.

A robot plugs in through the `twoam.robots` entry point, as
`open_robot(options: Mapping[str, Any], now: Callable[[], float]) -> Robot`, where `now` is the loop's clock.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from twoam.embodiment import Embodiment
from twoam.embodiment.body import Body
from twoam.messages import STANDARD_VIEWS, Array
from twoam_runtime.cameras import Camera
from twoam_runtime.control.limits import Limits


@dataclass(frozen=True)
class Reading:
    state: Array
    """As `RobotInfo.body` describes it: by default xyz, xyzw and gripper, in the base frame."""
    time_s: float
    fault: str | None = None
    """Why the arm has stopped by itself. It lasts until `recover`."""


@dataclass(frozen=True)
class RobotInfo:
    name: str
    simulated: bool
    limits: Limits
    """This arm's defaults for the guard, which the config may change."""
    rate_hz: float = 20.0
    frame: str = "robot_base"
    body: Body = field(default_factory=Body)


class Robot(Protocol):
    """`read`, `send` and `stop` run on the control tick and must not block.

    `recover` and `home` run on another thread, while `read` goes on. They raise `TwoamError` when they fail.
    """

    @property
    def info(self) -> RobotInfo: ...

    def read(self) -> Reading: ...

    def send(self, target: Array) -> None:
        """Track one guarded absolute target, as in `info.body`. It comes on every tick, also while holding."""

    def stop(self) -> None:
        """End motion now, keeping the gripper as it is. No `send` follows until the operator resumes."""

    def recover(self) -> None:
        """Clear the arm's fault, at the operator's request. It may block."""

    def home(self) -> None:
        """Move slowly to the start pose, at the operator's request. It may block, and `stop` ends it early."""

    def close(self) -> None: ...


@runtime_checkable
class Adaptable(Robot, Protocol):
    """A robot that can be driven in several ways, such as by poses or by joints, or at several rates."""

    def adapt(self, embodiment: Embodiment) -> None:
        """Before any `send`, make `info` and `read` suit this policy as far as they can. It may block, and not move."""


@runtime_checkable
class PlansHome(Robot, Protocol):
    """A robot that can say where `home` would take its hand, so that the path is checked against the workspace."""

    def home_path(self) -> Array:
        """The hand's positions [points, 3], a few millimetres apart. It may block until the arm is at rest."""


@runtime_checkable
class GripsAlone(Robot, Protocol):
    """A robot whose gripper works while its arm is sent nothing: in a hold, in a fault, or guided by hand."""

    def grip(self, closure: float) -> None:
        """Open (0) or close (1) the first gripper. It must not block, move the arm, or start controlling it."""


@runtime_checkable
class Revealing(Protocol):
    """A world that can publish its truth. Not part of `World`, since `isinstance` reads a protocol's properties."""

    @property
    def agent_options(self) -> dict[str, Any]:
        """Where the scripted Agent, and no other, reads it, from any process on this machine."""


@runtime_checkable
class Extendable(Robot, Protocol):
    """A simulator whose horizon is a benchmark's, which allows no time for thinking."""

    def extend_horizon(self, factor: int) -> None: ...


@runtime_checkable
class Sighted(Robot, Protocol):
    """A robot that brings its own cameras, and closes them. Any other takes them from the config."""

    @property
    def cameras(self) -> Mapping[str, Camera] | tuple[Camera, Camera]:
        """By name, or the agent view and the wrist view. They may render, so ask for a frame only when it is needed."""


def cameras_of(robot: Sighted) -> Mapping[str, Camera]:
    cameras = robot.cameras
    return cameras if isinstance(cameras, Mapping) else dict(zip(STANDARD_VIEWS, cameras, strict=True))


@runtime_checkable
class World(Sighted, Protocol):
    """A simulated robot with its own cameras and task, whose time passes only in `advance`."""

    @property
    def instruction(self) -> str: ...

    @property
    def finished(self) -> bool:
        """Whether the episode has reached its horizon."""

    def advance(self) -> None:
        """Simulate one control period."""

    def reset(self) -> None:
        """Start the episode again."""

    def summary(self) -> str:
        """How the episode went, for the user."""
