"""The forms in which policies write a rotation, each to and from a quaternion xyzw."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from twoam import pose
from twoam.messages import Array

RotationName = Literal["xyzw", "wxyz", "rotvec", "rotvec_down", "rpy", "6d_rows", "6d_columns", "matrix"]
UNIT_TOLERANCE = 0.05
_LEAST_6D_AREA = 0.05


class RotationForm(NamedTuple):
    width: int
    decode: Callable[[Array], Array]
    encode: Callable[[Array], Array]
    is_valid: Callable[[Array], Array] = np.isfinite
    valid_ones: str = "finite"


def _is_unit(q: Array) -> Array:
    return np.abs(np.linalg.norm(q, axis=-1) - 1) <= UNIT_TOLERANCE


def _to_rotvec_down(q: Array) -> Array:
    """A hand that points down is turned by about π around x, where the shortest vector flips. This one runs on."""
    q = pose.normalize(np.where(q[..., :1] < 0, -q, q))
    sine = np.linalg.norm(q[..., :3], axis=-1, keepdims=True)
    return 2 * np.arctan2(sine, q[..., 3:]) * q[..., :3] / np.maximum(sine, 1e-12)


def _spans_a_plane(rows: Array) -> Array:
    return np.linalg.norm(np.cross(rows[..., :3], rows[..., 3:6]), axis=-1) >= _LEAST_6D_AREA


def _from_rows(rows: Array) -> Array:
    """A matrix's first two rows, made orthonormal by Gram-Schmidt as a network's output must be."""
    first = pose.normalize(rows[..., :3])
    third = pose.normalize(np.cross(first, rows[..., 3:6]))
    return pose.from_matrix(np.stack([first, np.cross(third, first), third], axis=-2))


def _to_rows(q: Array, count: int = 2) -> Array:
    return pose.to_matrix(q)[..., :count, :].reshape(*q.shape[:-1], 3 * count)


ROTATIONS: dict[RotationName, RotationForm] = {
    "xyzw": RotationForm(4, lambda q: q, lambda q: q, _is_unit, "unit quaternions"),
    "wxyz": RotationForm(4, lambda q: np.roll(q, -1, -1), lambda q: np.roll(q, 1, -1), _is_unit, "unit quaternions"),
    "rotvec": RotationForm(3, pose.from_rotvec, pose.to_rotvec),
    "rotvec_down": RotationForm(3, pose.from_rotvec, _to_rotvec_down),
    "rpy": RotationForm(3, pose.from_rpy, pose.to_rpy),
    "6d_rows": RotationForm(6, _from_rows, _to_rows, _spans_a_plane, "two independent axes"),
    "6d_columns": RotationForm(
        6,
        lambda columns: pose.inverse(_from_rows(columns)),
        lambda q: _to_rows(pose.inverse(q)),
        _spans_a_plane,
        "two independent axes",
    ),
    "matrix": RotationForm(9, _from_rows, lambda q: _to_rows(q, 3), _spans_a_plane, "rotation matrices"),
}
