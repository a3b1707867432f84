"""The pieces of a state or an action. Every method takes arrays of any leading shape.

A part describes how someone writes a quantity. Its *standard* form is twoam's own: a pose as xyz in metres in the base
frame and a quaternion xyzw, joints in radians, and a gripper from 0 (open) to 1 (closed). A *change* is the way from
one standard value to another, which for a pose is a translation and a rotation vector in the base frame.
"""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from twoam import pose
from twoam.config import Settings
from twoam.embodiment.rotations import ROTATIONS, RotationName
from twoam.errors import InputError
from twoam.messages import MAX_STATE_WIDTH, Array
from twoam.pose import QUAT, XYZ

Width = Annotated[int, Meta(ge=1, le=MAX_STATE_WIDTH)]
Amount = Annotated[float, Meta(ge=-1e9, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
AngleUnit = Literal["rad", "deg"]

_METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_RADIANS = {"rad": 1.0, "deg": math.pi / 180}


class Part(Settings, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", tag=str.lower):
    arm: Annotated[str, Meta(pattern=r"^[\w-]*\Z", max_length=32)] = ""
    """Which arm it belongs to, where there are several."""
    mode: Literal["absolute", "delta", "velocity"] = "absolute"
    """A delta counts from what is measured on its own tick. A velocity, per second, moves the last target on."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def standard(self) -> "Part":
        """The same quantity, absolute and in the standard form."""
        raise NotImplementedError

    def decode(self, values: Array) -> Array:
        """Absolute values in the standard form."""
        return values

    def encode(self, standard: Array) -> Array:
        """The inverse of `decode`."""
        return standard

    def change(self, values: Array) -> Array:
        """The change that a delta asks for, or a velocity in one second."""
        raise NotImplementedError

    def flaw(self, values: Array) -> str | None:
        """Why finite `values` mean nothing, if they do not."""
        return None

    def difference(self, start: Array, end: Array) -> Array:
        """The change from one standard value to another."""
        return end - start

    def advance(self, start: Array, change: Array) -> Array:
        """The inverse of `difference`."""
        return start + change

    def errors(self, a: Array, b: Array) -> dict[str, Array]:
        """How far apart standard values are, by measures whose names hold their units."""
        return {}

    def target(self, values: Array, measured: Array, previous: Array, period_s: float) -> Array:
        """The standard value that an action asks for. `previous` is the last tick's."""
        if self.mode == "absolute":
            return self.decode(values)
        if self.mode == "delta":
            return self.advance(measured, self.change(values))
        return self.advance(previous, self.change(values) * period_s)

    def _named(self, what: str) -> str:
        return what + f" ({self.mode})" * (self.mode != "absolute") + f" of the {self.arm} arm" * bool(self.arm)


class Pose(Part, frozen=True, kw_only=True):
    """The end effector's position, then its orientation."""

    rotation: RotationName = "xyzw"
    unit: Literal["m", "cm", "mm"] = "m"
    angle_unit: AngleUnit = "rad"
    scale: tuple[Positive, Positive] = (1.0, 1.0)
    """What a number of 1 is in those units, for the position and for the angles."""
    clip: Positive | None = None
    """Each number of a delta or a velocity is first brought within ± this."""
    base_m: tuple[Amount, Amount, Amount] = (0.0, 0.0, 0.0)
    """Where the robot's base stands, if positions are in a world frame with the same axes."""
    tool_rad: tuple[Amount, Amount, Amount] = (0.0, 0.0, 0.0)
    """The rotation vector, in the hand's frame, from the robot's end effector frame to the one that is meant here."""

    def __post_init__(self) -> None:
        if ROTATIONS[self.rotation].width != 3 and (self.angle_unit, self.scale[1], self.clip) != ("rad", 1, None):
            raise InputError(f"the rotation form {self.rotation} has no angles for angle_unit, scale or clip to change")
        if self.mode == "velocity" and self.rotation != "rotvec":
            raise InputError('a pose\'s velocity needs rotation = "rotvec": three angular speeds')
        if self.mode == "absolute" and self.clip is not None:
            raise InputError("clip is for a delta or a velocity. [limits] bounds absolute targets")

    def __str__(self) -> str:
        return self._named("a pose")

    @property
    def width(self) -> int:
        return 3 + ROTATIONS[self.rotation].width

    @property
    def standard(self) -> "Pose":
        return Pose(arm=self.arm)

    def decode(self, values: Array) -> Array:
        if self == self.standard:
            return values
        values = values * self._factors
        q = ROTATIONS[self.rotation].decode(values[..., 3:])
        if any(self.tool_rad):
            q = pose.multiply(q, pose.from_rotvec(-np.array(self.tool_rad)))
        return np.concatenate([values[..., XYZ] - self.base_m, q], axis=-1)

    def encode(self, standard: Array) -> Array:
        q = standard[..., QUAT]
        if any(self.tool_rad):
            q = pose.multiply(q, pose.from_rotvec(np.array(self.tool_rad)))
        rotation = ROTATIONS[self.rotation].encode(q)
        return np.concatenate([standard[..., XYZ] + self.base_m, rotation], axis=-1) / self._factors

    def change(self, values: Array) -> Array:
        values = _clipped(values, self.clip) * self._factors
        if self.rotation == "rotvec":
            return values
        turn = pose.to_rotvec(ROTATIONS[self.rotation].decode(values[..., 3:]))
        return np.concatenate([values[..., XYZ], turn], axis=-1)

    def flaw(self, values: Array) -> str | None:
        form = ROTATIONS[self.rotation]
        return None if form.is_valid(values[..., 3:].astype(float)).all() else f"orientations are not {form.valid_ones}"

    def difference(self, start: Array, end: Array) -> Array:
        turn = pose.difference(start[..., QUAT], end[..., QUAT])
        return np.concatenate([end[..., XYZ] - start[..., XYZ], turn], axis=-1)

    def advance(self, start: Array, change: Array) -> Array:
        q = pose.turn(start[..., QUAT], change[..., 3:])
        return np.concatenate([start[..., XYZ] + change[..., XYZ], q], axis=-1)

    def errors(self, a: Array, b: Array) -> dict[str, Array]:
        return {
            "position_mm": 1e3 * np.linalg.norm(a[..., XYZ] - b[..., XYZ], axis=-1),
            "rotation_deg": np.degrees(pose.angle(a[..., QUAT], b[..., QUAT])),
        }

    @property
    def _factors(self) -> Array:
        metres, radians = self.scale[0] * _METRES[self.unit], self.scale[1] * _RADIANS[self.angle_unit]
        return np.array([metres] * 3 + [radians] * (self.width - 3))


class Joints(Part, frozen=True, kw_only=True):
    """An arm's revolute joints, from its base outwards."""

    count: Width
    unit: AngleUnit = "rad"
    scale: Positive | tuple[Positive, ...] = 1.0
    """What a number of 1 is in that unit, for all joints or for each."""
    clip: Positive | None = None
    """Each number of a delta or a velocity is first brought within ± this."""

    def __post_init__(self) -> None:
        if np.shape(self.scale) not in ((), (self.count,)):
            raise InputError(f"scale must be one number, or one for each of the {self.count} joints")
        if self.mode == "absolute" and self.clip is not None:
            raise InputError("clip is for a delta or a velocity. [limits] bounds absolute targets")

    def __str__(self) -> str:
        return self._named(f"{self.count} joints")

    @property
    def width(self) -> int:
        return self.count

    @property
    def standard(self) -> "Joints":
        return Joints(count=self.count, arm=self.arm)

    def decode(self, values: Array) -> Array:
        return values * np.multiply(self.scale, _RADIANS[self.unit])

    def encode(self, standard: Array) -> Array:
        return standard / np.multiply(self.scale, _RADIANS[self.unit])

    def change(self, values: Array) -> Array:
        return self.decode(_clipped(values, self.clip))

    def errors(self, a: Array, b: Array) -> dict[str, Array]:
        return {"joint_deg": np.degrees(np.abs(a - b).max(axis=-1))}


class Gripper(Part, frozen=True, kw_only=True):
    """One number, or one for each finger."""

    open: Amount | tuple[Amount, ...] = 0.0
    closed: Amount | tuple[Amount, ...] = 1.0
    binary: bool = False
    """It is either open or closed, whichever is nearer."""

    def __post_init__(self) -> None:
        if np.shape(self.open) != np.shape(self.closed) or not self._travel.any():
            raise InputError("a gripper's `open` and `closed` must differ, and be as many numbers each")
        if self.binary and self.mode != "absolute":
            raise InputError("a binary gripper is absolute")

    def __str__(self) -> str:
        return self._named("a gripper")

    @property
    def width(self) -> int:
        return len(self.open) if isinstance(self.open, tuple) else 1

    @property
    def standard(self) -> "Gripper":
        return Gripper(arm=self.arm)

    def decode(self, values: Array) -> Array:
        closure = self.change(values - np.asarray(self.open))
        return (closure >= 0.5).astype(float) if self.binary else closure

    def encode(self, standard: Array) -> Array:
        return self.open + (standard > 0.5 if self.binary else standard) * self._travel

    def change(self, values: Array) -> Array:
        travel = self._travel
        return (values @ travel / (travel @ travel))[..., None]

    def errors(self, a: Array, b: Array) -> dict[str, Array]:
        return {"gripper_flips": ((a > 0.5) != (b > 0.5))[..., 0]}

    @property
    def _travel(self) -> Array:
        return np.atleast_1d(np.subtract(self.closed, self.open, dtype=float))


class Numbers(Part, frozen=True, kw_only=True):
    """Numbers that twoam cannot interpret. A robot may measure them, but as an action they drive none."""

    count: Width
    name: str = ""

    def __post_init__(self) -> None:
        if self.mode != "absolute":
            raise InputError("plain numbers have no mode")

    def __str__(self) -> str:
        return self._named(f"{self.count} {self.name or 'undescribed'} numbers")

    @property
    def width(self) -> int:
        return self.count

    @property
    def standard(self) -> "Numbers":
        return self


def _clipped(values: Array, limit: float | None) -> Array:
    return values if limit is None else values.clip(-limit, limit)
