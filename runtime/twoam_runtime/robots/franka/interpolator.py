"""Targets at 20 Hz to a continuous reference. Given to a stiff spring as they come, each would be a jolt."""

import numpy as np

from twoam import pose
from twoam.messages import Array
from twoam.pose import QUAT, XYZ

CREEP = np.array([0.01, 0.05])
"""m/s and rad/s that are always allowed, so that what is left of a segment is closed when the targets stand still."""


def separation(start: Array, end: Array) -> Array:
    """The base-frame translation and rotation vector from one pose to another, as [2, 3]."""
    return np.stack([end[XYZ] - start[XYZ], pose.difference(start[QUAT], end[QUAT])])


def shift(start: Array, way: Array) -> Array:
    """The inverse of `separation`."""
    return np.concatenate([start[XYZ] + way[0], pose.turn(start[QUAT], way[1])])


class Interpolator:
    """Moves in a straight line to each target, arriving as the next is due."""

    def __init__(self, start: Array, period_s: float) -> None:
        self.target = start
        self.acceleration_m_s2 = np.zeros(3)
        """Of the targets, by their last three. Timing plays no part, so jitter adds none."""
        self._period_s = period_s
        self._arrival_s = -np.inf
        self._twist = self._asked = np.zeros((2, 3))

    def aim(self, target: Array, time_s: float) -> None:
        way = separation(self.at(time_s)[0], target)
        asked = separation(self.target, target) / self._period_s
        self.acceleration_m_s2, self._asked = (asked - self._asked)[0] / self._period_s, asked
        # A target that comes early finds the last segment unfinished. Catching up would exceed the guard's speed
        # limit, so the reference goes no faster than the targets do, or than it was already going.
        allowed = np.max([*np.linalg.norm([asked, self._twist], axis=2), CREEP], axis=0)
        duration_s = max(self._period_s, *np.linalg.norm(way, axis=1) / allowed)
        self.target, self._twist, self._arrival_s = target, way / duration_s, time_s + duration_s

    def at(self, time_s: float) -> tuple[Array, Array]:
        """The pose (xyz, xyzw) and the twist ([2, 3]) to feed forward. The pose never passes the target."""
        place = shift(self.target, -self._twist * max(0.0, self._arrival_s - time_s))
        # Dropping the twist brakes hard, so it outlasts a tick that is a little late.
        return place, self._twist * (time_s < self._arrival_s + self._period_s / 2)
