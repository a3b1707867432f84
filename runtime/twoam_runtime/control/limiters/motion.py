"""Following a moving goal in whole ticks, within a speed and an acceleration."""

import math
from collections.abc import Callable
from typing import NamedTuple

from twoam.messages import Array


def euclidean(vector: Array) -> float:
    return math.hypot(*vector.tolist())


def largest(vector: Array) -> float:
    return max(map(abs, vector.tolist()))


class Dynamics(NamedTuple):
    speed: float
    change: float
    """How much the velocity may change in one tick."""
    length: Callable[[Array], float] = euclidean
    """How both are measured."""

    def pursuit(self, needed: Array, lag: Array) -> Array:
        """Move as the goal moves, and make up lost ground no faster than the arm could stop at the end of it.

        The velocity `needed` would reach this tick's goal in one tick, and `lag` the last tick's.
        """
        return needed - lag + self._shortened(lag, self._speed_to_stop_within(self.length(lag)))

    def capped(self, velocity: Array) -> Array:
        return self._shortened(velocity, self.speed)

    def nudged(self, velocity: Array, towards: Array) -> Array:
        return velocity + self._shortened(towards - velocity, self.change)

    def slowed(self, velocity: Array) -> Array:
        return self.nudged(velocity, 0 * velocity)

    def ticks_to_stop(self, velocity: Array) -> float:
        """The distance of one tick at `velocity` and of braking on each later one, in ticks at `velocity`."""
        speed = self.length(velocity)
        braking = speed // self.change
        return (braking + 1) * (1 - self.change * braking / (2 * speed)) if braking else 1.0

    def stopping_distance(self, velocity: Array, period_s: float) -> float:
        return self.length(velocity) * period_s * self.ticks_to_stop(velocity)

    def _speed_to_stop_within(self, speed_sum: float) -> float:
        """The speed that, times its `ticks_to_stop`, is `speed_sum`."""
        braking = (math.sqrt(1 + 8 * speed_sum / self.change) - 1) // 2
        return speed_sum / (braking + 1) + self.change * braking / 2

    def _shortened(self, vector: Array, limit: float) -> Array:
        length = self.length(vector)
        return vector if length <= limit else vector * (limit / length)
