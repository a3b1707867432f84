"""The loop's time: the machine's, or a count of ticks."""

import time
from typing import Protocol


class Clock(Protocol):
    def now(self) -> float: ...

    def wait(self, period_s: float) -> float:
        """Wait for the next tick, and return how many seconds late it is."""


class WallClock:
    """Ticks fall on absolute deadlines, so small delays do not add up."""

    now = staticmethod(time.monotonic)

    def __init__(self) -> None:
        self._deadline_s: float | None = None

    def wait(self, period_s: float) -> float:
        self._deadline_s = (self._deadline_s or self.now()) + period_s
        time.sleep(max(self._deadline_s - self.now(), 0))
        late_s = self.now() - self._deadline_s
        if late_s > period_s / 4:  # Catching up would bunch the targets, and so break the speed limit.
            self._deadline_s += late_s
        return late_s


class SimulatedClock:
    """Moves by exactly one period a tick: as fast as it is asked, or no faster than `pace`."""

    def __init__(self, pace: Clock | None = None) -> None:
        self._pace, self._now_s = pace, 0.0

    def now(self) -> float:
        return self._now_s

    def wait(self, period_s: float) -> float:
        self._now_s = round(self._now_s + period_s, 9)
        return 0.0 if self._pace is None else self._pace.wait(period_s)
