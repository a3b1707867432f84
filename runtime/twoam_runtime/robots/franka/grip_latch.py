"""A policy's closures, from 0 to 1, to the two things that the Franka Hand can safely do: grasp and open.

Some policies give only 0 and 1. Others give the fingers' width, which on a 50 mm object is 0.375. No fixed threshold
suits both, so a target is judged by how far it has come since the grip last changed. One that stays as it was never
changes the grip, and in doubt the hand holds on.
"""

OPEN_BELOW, CLOSE_ABOVE = 0.4, 0.6
NARROWING = 0.15
"""12 mm. Two targets in a row that are this much narrower than the widest are a grasp."""
NOISE = 0.05


class GripLatch:
    def __init__(self, measured: float, is_grasped: bool) -> None:
        self.closed: bool | None = True if is_grasped else False if measured < NOISE else None
        """None while the fingers are part of the way, where something else left them."""
        self._widest = self._tightest = self._last = measured

    def take(self, target: float, measured: float) -> None:
        self._widest, self._tightest = min(self._widest, target), max(self._tightest, target)
        lasting, self._last = min(self._last, target), target
        if self.closed is not True and (
            target > max(CLOSE_ABOVE, self._widest + NOISE) or lasting > self._widest + NARROWING
        ):
            self.closed, self._tightest = True, target
        # Halfway from the fingers to open is no way to ask for the width of what they hold.
        elif self.closed is not False and target < min(OPEN_BELOW, self._tightest / 2, max(measured / 2, NOISE)):
            self.closed, self._widest = False, target
