"""One target a tick to a continuous reference. Given to a stiff spring as they come, each would be a jolt."""

import numpy as np

from twoam.messages import Array
from twoam_runtime.robots.franka.spaces import Space

LATE_TICK_S = 0.025


class Interpolator:
    """Moves in a straight line to each target, arriving as the next is due. Rates have the rows of the space's ways."""

    def __init__(self, space: Space, start: Array, period_s: float) -> None:
        self.target = start
        self._space, self._period_s = space, period_s
        self._arrival_s = -np.inf
        self._velocity = self._asked = np.zeros_like(space.separation(start, start))
        self.acceleration = self._asked
        """Of the targets, by their last three. Timing plays no part, so jitter adds none."""

    def aim(self, target: Array, time_s: float) -> None:
        way = self._space.separation(self.at(time_s)[0], target)
        asked = self._space.separation(self.target, target) / self._period_s
        self.acceleration, self._asked = (asked - self._asked) / self._period_s, asked
        # A target that comes early finds the last segment unfinished. Catching up would exceed the guard's speed
        # limit, so the reference goes no faster than the targets do, or than it was already going.
        allowed = np.max([*np.linalg.norm([asked, self._velocity], axis=2), self._space.creep], axis=0)
        duration_s = max(self._period_s, *np.linalg.norm(way, axis=1) / allowed)
        self.target, self._velocity, self._arrival_s = target, way / duration_s, time_s + duration_s

    def at(self, time_s: float) -> tuple[Array, Array]:
        """The place, which never passes the target, and the velocity to feed forward."""
        place = self._space.shift(self.target, -self._velocity * max(0.0, self._arrival_s - time_s))
        # Dropping the velocity brakes hard, so it outlasts a tick that is a little late.
        return place, self._velocity * (time_s < self._arrival_s + LATE_TICK_S)
