"""What the robot's own state says about a pick or a release: a witness that cannot misread a picture."""

from twoam.config import Settings
from twoam.messages import Array
from twoam.pose import GRIPPER

CLOSED = 0.08
"""Fingers stop on what they hold, so a wide object closes them very little."""
MOVED = 0.04
"""A change in closure beyond a sensor's noise. It shows a grip on an object that nearly fills the gripper."""
PATIENCE_TICKS = 30
PICKED_UP_M = 0.05
STILL_M = 0.0002
"""A hand that rises less in a tick has reached the top of its lift."""


class Grip(Settings, frozen=True):
    """The gripper since the current stage began."""

    closure: float = 0.0
    tightest: float = 0.0
    height_m: float = 0.0
    lowest_m: float | None = None
    tick: int = 0
    closed_at: int | None = None
    widest: float = 1.0
    """The least closure since the gripper last let go."""
    first: float | None = None
    """The closure as the stage began."""

    def after(self, state: Array, tick: int, rise_m: float = 0.0) -> "Grip":
        """`rise_m` is a lift that was measured between this state and the last."""
        closure, height_m = float(state[GRIPPER]), float(state[2])
        lowest_m = height_m - rise_m if self.lowest_m is None else min(height_m - rise_m, self.lowest_m)
        widest, first = min(closure, self.widest), closure if self.first is None else self.first
        closed_at = None if closure < _least_grip(widest) else tick if self.closed_at is None else self.closed_at
        return Grip(closure, max(closure, self.tightest), height_m, lowest_m, tick, closed_at, widest, first)

    def afresh(self) -> "Grip":
        """For the next stage."""
        closure, widest = self.closure, self.closure if self.released else self.widest
        return Grip(closure, closure, self.height_m, self.height_m, self.tick, None, widest, closure)

    @property
    def released(self) -> bool:
        """Halfway open is enough: waiting for the fingers to finish would cost a round."""
        return self.closure < max(_least_grip(self.widest), self.tightest / 2)

    @property
    def tightened(self) -> bool:
        """Fingers close further when what they held is gone."""
        return self.first is not None and self.tightest >= self.first + MOVED

    @property
    def loosened(self) -> bool:
        return self.first is not None and self.closure <= self.first - MOVED

    @property
    def rise_m(self) -> float:
        return 0.0 if self.lowest_m is None else self.height_m - self.lowest_m

    def lifted(self, lift_m: float) -> bool:
        # A policy may hold an object only just clear of the table, so a grip that lasts counts too.
        return self.closed_at is not None and (self.rise_m >= lift_m or self.tick - self.closed_at >= PATIENCE_TICKS)


def _least_grip(widest: float) -> float:
    return min(CLOSED, widest + MOVED)


class Carry(Settings, frozen=True):
    """The gripper since it last let go, for whoever sees every tick."""

    grip: Grip = Grip()
    lifted: bool = False
    """From the top of the lift, where a picture shows it best."""

    def after(self, state: Array, tick: int) -> "Carry":
        grip = self.grip.after(state, tick)
        if grip.released:
            return Carry(grip.afresh())
        at_top = grip.rise_m >= PICKED_UP_M and grip.height_m - self.grip.height_m < STILL_M
        return Carry(grip, self.lifted or at_top)
