"""The one camera model: points in the robot's base frame to points in a view.

Axes and distortion are OpenCV's: x right, y down, z forward. Pixels count from the picture's upper left corner, as
hints do, so the first pixel's middle is at (0.5, 0.5) where OpenCV has it at (0, 0).
"""

from functools import cached_property
from typing import Annotated, TypeVar

import numpy as np
from msgspec import Meta
from msgspec.structs import asdict, replace

from twoam import pose
from twoam.config import Settings
from twoam.errors import InputError
from twoam.messages import POINT_RANGE, Array

L = TypeVar("L", bound="Lens")
Positive = Annotated[float, Meta(gt=0)]

OPENCV_OFFSET_PX = 0.5
"""What to add to a pixel of OpenCV, ROS or librealsense."""
_NEAREST_M = 1e-6
_RADII = np.linspace(0, 4, 401)
"""Tangents of the angle from the axis, up to 76°."""


class Lens(Settings, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    size_px: tuple[Positive, Positive]
    """The width and height that `focal_px` and `centre_px` refer to."""
    focal_px: tuple[Positive, Positive]
    centre_px: tuple[float, float]
    distortion: tuple[float, ...] = ()
    """k1, k2, p1, p2, then k3, then k4, k5, k6."""

    def __post_init__(self) -> None:
        if len(self.distortion) not in (0, 4, 5, 8):
            raise InputError(f"distortion takes OpenCV's 4, 5 or 8 coefficients, not {len(self.distortion)}")
        if not np.isfinite([*self.size_px, *self.focal_px, *self.centre_px, *self.distortion]).all():
            raise InputError("size_px, focal_px, centre_px and distortion must be finite")

    def pixels_of(self, seen: Array) -> Array:
        """Positions [..., 3] in the camera's own frame as pixels. What is behind it lands far outside the picture."""
        depth = np.maximum(seen[..., 2:], _NEAREST_M)
        plane = seen[..., :2] / depth
        bent = self._distorted(plane) if self.distortion else plane
        return bent * self.focal_px + seen[..., 2:] / depth * self.centre_px

    def cropped(self: L, left: float, top: float, width: float, height: float) -> L:
        return replace(self, size_px=(width, height), centre_px=(self.centre_px[0] - left, self.centre_px[1] - top))

    def turned(self: L, clockwise_deg: int) -> L:
        """For the picture turned by a multiple of 90°."""
        for _ in range(clockwise_deg // 90 % 4):
            self = self._quarter_turned()
        return self

    def at(self, position_m: Array, orientation_xyzw: Array) -> "Calibration":
        place = {"position_m": tuple(position_m.tolist()), "orientation_xyzw": tuple(orientation_xyzw.tolist())}
        return Calibration(**asdict(self) | place)

    def _quarter_turned(self: L) -> L:
        (width, height), (x, y), terms = self.size_px, self.centre_px, self.distortion
        return replace(
            self,
            size_px=(height, width),
            focal_px=(self.focal_px[1], self.focal_px[0]),
            centre_px=(height - y, x),
            distortion=terms and (*terms[:2], terms[3], -terms[2], *terms[4:]),
        )

    def _distorted(self, plane: Array) -> Array:
        # Past its widest radius the polynomial folds back, and would put what is far out of view into the picture.
        beyond = np.maximum(np.linalg.norm(plane, axis=-1, keepdims=True) / self._widest_radius, 1)
        inner, tilt = plane / beyond, np.array([self.distortion[3], self.distortion[2]])
        squared = (inner**2).sum(axis=-1, keepdims=True)
        return beyond * (inner * (self._radial(squared) + 2 * (inner @ tilt)[..., None]) + squared * tilt)

    def _radial(self, squared: Array) -> Array:
        k1, k2, _, _, k3, k4, k5, k6 = (*self.distortion, 0, 0, 0, 0)[:8]
        above = 1 + squared * (k1 + squared * (k2 + squared * k3))
        return above / (1 + squared * (k4 + squared * (k5 + squared * k6)))

    @cached_property
    def _widest_radius(self) -> float:
        folds = np.flatnonzero(np.diff(_RADII * self._radial(_RADII**2)) <= 0)
        return float(_RADII[max(folds[0], 1) if len(folds) else -1])


class Calibration(Lens, frozen=True, kw_only=True):
    position_m: tuple[float, float, float]
    """The camera's pose in the robot's base frame."""
    orientation_xyzw: tuple[float, float, float, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not abs(np.linalg.norm(self.orientation_xyzw) - 1) < 0.01:
            raise InputError("orientation_xyzw must be a unit quaternion")

    def pixels(self, xyz: Array) -> Array:
        """Base-frame positions [..., 3] as pixels [..., 2]."""
        return self.pixels_of((xyz - self.position_m) @ self._rotation)

    def project(self, xyz: Array) -> Array:
        """Base-frame positions [..., 3] as points (x, y), which lie in [0, 1000]² if they are in view."""
        return self.pixels(xyz) / self.size_px * POINT_RANGE

    def _quarter_turned(self) -> "Calibration":
        roll = pose.from_rotvec(np.array([0, 0, -np.pi / 2]))
        orientation = pose.multiply(np.array(self.orientation_xyzw), roll)
        return replace(super()._quarter_turned(), orientation_xyzw=tuple(orientation.tolist()))

    @cached_property
    def _rotation(self) -> Array:
        return pose.to_matrix(np.array(self.orientation_xyzw))
