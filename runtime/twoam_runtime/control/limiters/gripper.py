"""A gripper's target stays between open and closed. How fast it gets there is the gripper's own affair."""

import numpy as np

from twoam.messages import Array
from twoam_runtime.control.limiters.track import Limiter, Notes, Track

_STILL = np.zeros(1)
_JITTER = 0.1


def grip_changes(before: Array, after: Array) -> Array:
    """Whether closures [..., 1] open or close the gripper, rather than waver."""
    return (((before > 0.5) != (after > 0.5)) | (np.abs(after.clip(0, 1) - before.clip(0, 1)) > _JITTER))[..., 0]


class GripperLimiter(Limiter):
    def at_rest(self, measured: Array) -> Track:
        return Track(measured.clip(0, 1), _STILL)

    def follow(self, track: Track, wanted: Array, note: Notes) -> Track:
        goal = note("gripper", wanted, wanted.clip(0, 1))
        return Track(goal, _STILL, goal)

    def brake(self, track: Track) -> Track:
        return Track(track.target, _STILL)

    def has_reached(self, track: Track, exactly: bool) -> bool:
        return True

    def implausible(self, wanted: Array) -> str | None:
        return None

    def fault(self, measured: Array, target: Array) -> str | None:
        """Fingers stop on what they hold, so they may be far from their target."""
