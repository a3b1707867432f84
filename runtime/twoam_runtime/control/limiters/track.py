"""What the guard remembers of a part, and asks of its limiter."""

import math
from typing import Protocol

from twoam.messages import Array, Message

_ROUNDING = 1e-6


class Track(Message, frozen=True):
    target: Array
    velocity: Array
    """Per second. A pose's is linear, then angular."""
    goal: Array | None = None
    """What the policy wanted, brought inside the limits on position. None at a hold."""


class Notes(list[str]):
    """The limits that have changed something on this tick, in order."""

    def __call__(self, limit: str, before: Array, after: Array) -> Array:
        if limit not in self and math.dist(before, after) > _ROUNDING:
            self.append(limit)
        return after


class Limiter(Protocol):
    def at_rest(self, measured: Array) -> Track: ...

    def follow(self, track: Track, wanted: Array, note: Notes) -> Track:
        """One tick towards `wanted`, after which braking still breaks no limit. A path inside them passes unchanged."""

    def brake(self, track: Track) -> Track:
        """One tick of slowing down along the present direction."""

    def has_reached(self, track: Track, exactly: bool) -> bool:
        """Whether the target is on its goal or, if not `exactly`, so near that it would have to brake for it."""

    def implausible(self, wanted: Array) -> str | None:
        """What is so wrong with absolute actions [steps, width] that they must be in another frame or unit."""

    def fault(self, measured: Array, target: Array) -> str | None:
        """Why the robot is not where it may be, or not near its last target."""
