"""What the robot's own state says about a pick or a release: a witness that cannot misread a picture."""

from twoam.config import Settings
from twoam.messages import Array
from twoam.pose import GRIPPER

CLOSED = 0.08
"""Fingers stop on what they hold, so a wide object closes them very little."""
PATIENCE_TICKS = 30


class Grip(Settings, frozen=True):
    """The gripper since the current stage began."""

    closure: float = 0.0
    tightest: float = 0.0
    height_m: float = 0.0
    lowest_m: float | None = None
    tick: int = 0
    closed_at: int | None = None

    def after(self, state: Array, tick: int) -> "Grip":
        closure, height_m = float(state[GRIPPER]), float(state[2])
        lowest_m = height_m if self.lowest_m is None else min(height_m, self.lowest_m)
        closed_at = None if closure < CLOSED else tick if self.closed_at is None else self.closed_at
        return Grip(closure, max(closure, self.tightest), height_m, lowest_m, tick, closed_at)

    def afresh(self) -> "Grip":
        """For the next stage."""
        return Grip(self.closure, self.closure, self.height_m, self.height_m, self.tick)

    @property
    def released(self) -> bool:
        """Halfway open is enough: waiting for the fingers to finish would cost a round."""
        return self.closure < max(CLOSED, self.tightest / 2)

    def lifted(self, lift_m: float) -> bool:
        if self.closed_at is None or self.lowest_m is None:
            return False
        # A slow Agent can miss the lowest point altogether, so a grip that lasts counts too.
        return self.height_m - self.lowest_m >= lift_m or self.tick - self.closed_at >= PATIENCE_TICKS
