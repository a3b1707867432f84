"""What the Action Model takes and gives.

Images are RGB uint8, height × width × 3. A policy's contract says what its state and actions hold. By default images
are upright, and both are eight floats: xyz in metres in the robot's base frame, a quaternion xyzw, and the gripper
from 0 (open) to 1 (closed).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import force_setattr
from numpy.typing import ArrayLike

from twoam.errors import InputError

Array: TypeAlias = np.ndarray[Any, Any]
Point: TypeAlias = tuple[float, float]

POINT_RANGE = 1000
HINTS = ("grasp", "place", "move")
MAX_TEXT_CHARS = 2000
MAX_IMAGE_SIDE = 4096
MAX_CAMERAS = 16
MAX_STATE_WIDTH = 256
STATE_DIM = 8
STANDARD_VIEWS = ("agent_view", "wrist_view")


class Message(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of everything that crosses a socket."""


class Command(Message, frozen=True):
    """A subtask and optional points `(x, y)` in [0, 1000]², origin upper left, in the agent view."""

    subtask: str | None = None
    grasp: Point | None = None
    place: Point | None = None
    move: Point | None = None

    def __post_init__(self) -> None:
        if self.subtask is not None:
            check_text("subtask", self.subtask)
            if not self.subtask.strip():
                force_setattr(self, "subtask", None)
        for name, point in self.points.items():
            force_setattr(self, name, _checked_point(name, point))
        if self.subtask is None and not self.points:
            raise InputError("a command needs a subtask or at least one of grasp, place and move")

    @property
    def points(self) -> dict[str, Point]:
        """The hints that are present, in prompt order."""
        return {name: point for name in HINTS if (point := getattr(self, name)) is not None}


@dataclass(frozen=True, init=False, eq=False)
class Observation:
    """`Observation(images={"front": rgb, "wrist": rgb}, state=vector)`, by the names and parts of a policy's contract.

    `Observation(agent_view, wrist_view, state)` is short for twoam's own two views and eight numbers.
    """

    images: dict[str, Array]
    state: Array

    def __init__(
        self,
        agent_view: Array | None = None,
        wrist_view: Array | None = None,
        state: ArrayLike | None = None,
        *,
        images: Mapping[str, Array] | None = None,
    ) -> None:
        if images is None:
            images, state = dict(zip(STANDARD_VIEWS, (agent_view, wrist_view), strict=True)), checked_state(state)  # type: ignore[arg-type]
        elif agent_view is not None or wrist_view is not None or not isinstance(images, Mapping):
            raise InputError("an observation takes agent_view and wrist_view, or else images: a dict by camera name")
        object.__setattr__(self, "images", dict(images))
        object.__setattr__(self, "state", state)
        self.__post_init__()

    def __post_init__(self) -> None:
        if not 1 <= len(self.images) <= MAX_CAMERAS:
            raise InputError(f"an observation has 1 to {MAX_CAMERAS} images, not {len(self.images)}")
        for name, image in self.images.items():
            check_image(name, image)
        state = checked_floats("state", self.state)
        if state.ndim != 1 or len(state) > MAX_STATE_WIDTH:
            raise InputError(f"state must be one row of at most {MAX_STATE_WIDTH} numbers, not of shape {state.shape}")
        object.__setattr__(self, "state", state)

    @property
    def agent_view(self) -> Array:
        return self.images["agent_view"]

    @property
    def wrist_view(self) -> Array:
        return self.images["wrist_view"]


class Chunk(Message, frozen=True):
    actions: Array
    """float32 [horizon, action_dim], as the contract's `action` describes them."""
    infer_ms: float
    """Time inside the policy, without transport."""
    noise: Array | None = None
    """The noise that the flow started from. Passing it back reproduces the actions."""
    stage_ms: dict[str, float] = {}
    """`infer_ms` by stage: encode, vision, language, expert, decode."""


def check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"{name} must be text, not {type(text).__name__}")
    if len(text) > MAX_TEXT_CHARS:
        raise InputError(f"{name} is too long: {len(text)} characters, and the limit is {MAX_TEXT_CHARS}")


def check_image(name: str, image: object) -> None:
    if not isinstance(image, np.ndarray):
        raise InputError(f"{name} must be a numpy array, not {type(image).__name__}")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or min(image.shape[:2]) < 4:
        raise InputError(f"{name} must be a uint8 image of shape height × width × 3, not {image.dtype} {image.shape}")
    if max(image.shape) > MAX_IMAGE_SIDE:
        raise InputError(f"{name} has shape {image.shape}, and the limit is {MAX_IMAGE_SIDE} pixels a side")


def checked_floats(name: str, values: object, shape: tuple[int, ...] | None = None) -> Array:
    """`values` as finite float32, of exactly `shape` if one is given."""
    try:
        array = np.asarray(values, dtype=np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers" + ("" if shape is None else f" of shape {shape}")) from None
    if shape not in (None, array.shape):
        raise InputError(f"{name} must have shape {shape}, not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError(f"{name} holds NaN or infinity")
    return array


def checked_state(state: object) -> Array:
    return checked_floats("state (xyz, xyzw, gripper)", state, (STATE_DIM,))


def _checked_point(name: str, point: Any) -> Point:
    try:
        x, y = point
        inside = 0 <= x <= POINT_RANGE and 0 <= y <= POINT_RANGE
    except (TypeError, ValueError):
        raise InputError(f"{name} must be two numbers (x, y), not {point!r}") from None
    if not inside:
        raise InputError(f"{name} point ({x}, {y}) is out of range: x and y run from 0 to {POINT_RANGE}")
    return float(x), float(y)
