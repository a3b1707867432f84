"""Rotation maths on arrays of any leading shape. Quaternions are xyzw, and q and −q mean the same everywhere."""

import numpy as np

from twoam.messages import Array

XYZ, QUAT, GRIPPER = slice(0, 3), slice(3, 7), 7
"""Where each part sits in a state or an action."""


def normalize(q: Array) -> Array:
    return q / np.linalg.norm(q, axis=-1, keepdims=True)


def inverse(q: Array) -> Array:
    return q * np.array([-1.0, -1.0, -1.0, 1.0])


def multiply(a: Array, b: Array) -> Array:
    """The rotation `b`, then `a`."""
    ax, ay, az, aw = a[..., 0], a[..., 1], a[..., 2], a[..., 3]
    bx, by, bz, bw = b[..., 0], b[..., 1], b[..., 2], b[..., 3]
    x = aw * bx + ax * bw + ay * bz - az * by
    y = aw * by - ax * bz + ay * bw + az * bx
    z = aw * bz + ax * by - ay * bx + az * bw
    return np.stack([x, y, z, aw * bw - ax * bx - ay * by - az * bz], axis=-1)


def from_rotvec(rotvec: Array) -> Array:
    half = np.linalg.norm(rotvec, axis=-1, keepdims=True) / 2
    return np.concatenate([rotvec * np.sinc(half / np.pi) / 2, np.cos(half)], axis=-1)


def to_rotvec(q: Array) -> Array:
    """The shortest rotation vector, at most π long."""
    q = normalize(np.where(q[..., 3:] < 0, -q, q))
    half = np.arctan2(np.linalg.norm(q[..., :3], axis=-1, keepdims=True), q[..., 3:])
    return 2 * q[..., :3] / np.sinc(half / np.pi)


def difference(start: Array, end: Array) -> Array:
    """The base-frame rotation vector that turns `start` into `end` the short way."""
    return to_rotvec(multiply(end, inverse(start)))


def turn(q: Array, rotvec: Array) -> Array:
    """`q` turned by a base-frame rotation vector: the inverse of `difference`."""
    return normalize(multiply(from_rotvec(rotvec), q))


def angle(a: Array, b: Array) -> Array:
    """Radians between two orientations."""
    return np.linalg.norm(difference(a, b), axis=-1)


def slerp(a: Array, b: Array, fraction: float | Array) -> Array:
    return turn(a, difference(a, b) * np.asarray(fraction)[..., None])


def to_matrix(q: Array) -> Array:
    x, y, z, w = np.moveaxis(normalize(q), -1, 0)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)),
        *(2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)),
        *(2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)),
    ]
    return np.stack(entries, axis=-1).reshape(*q.shape[:-1], 3, 3)


def from_matrix(matrix: Array) -> Array:
    """Rotation matrices [..., 3, 3] as quaternions."""
    turned = np.swapaxes(matrix, -1, -2)
    trace = np.trace(matrix, axis1=-2, axis2=-1)[..., None]
    axis = (matrix - turned)[..., [2, 0, 1], [1, 2, 0]]
    upper = np.concatenate([matrix + turned + (1 - trace[..., None]) * np.eye(3), axis[..., None]], axis=-1)
    # This is 4 q qᵀ. Every row is a multiple of q, and the one with the largest diagonal loses no precision.
    outer = np.concatenate([upper, np.concatenate([axis, 1 + trace], axis=-1)[..., None, :]], axis=-2)
    best = np.diagonal(outer, axis1=-2, axis2=-1).argmax(axis=-1)
    return normalize(np.take_along_axis(outer, best[..., None, None], axis=-2)[..., 0, :])


def from_rpy(angles: Array) -> Array:
    """Roll, pitch and yaw about the base's fixed x, y and z, in that order."""
    roll, pitch, yaw = (from_rotvec(angles * axis) for axis in np.eye(3))
    return multiply(yaw, multiply(pitch, roll))


def to_rpy(q: Array) -> Array:
    """Roll and yaw in [−π, π], and pitch in [−π/2, π/2]. By half angles, which also hold at gimbal lock."""
    x, y, z, w = np.moveaxis(q, -1, 0)
    half_sum, half_gap = np.arctan2(x + z, w - y), np.arctan2(z - x, w + y)
    pitch = 2 * np.arctan2(np.hypot(w + y, z - x), np.hypot(w - y, x + z)) - np.pi / 2
    roll, yaw = ((angle + np.pi) % (2 * np.pi) - np.pi for angle in (half_sum - half_gap, half_sum + half_gap))
    return np.stack([roll, pitch, yaw], axis=-1)
