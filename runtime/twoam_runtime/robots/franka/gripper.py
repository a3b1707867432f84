"""The Franka Hand. Each command blocks for about a second, so they run on a thread of their own."""

import threading
import time
from collections.abc import Callable
from typing import Any

from twoam.errors import TwoamError

OPEN_BELOW, CLOSE_ABOVE = 0.4, 0.6
ALREADY_THERE = 0.02
SPEED_M_S = 0.1
POLL_S = 0.02


class Gripper:
    """Opens or grasps, and does nothing while the command wavers between the two."""

    def __init__(self, device: Any, force_n: float) -> None:
        self._device, self._force_n = device, force_n
        state = device.state
        self._max_width_m: float = state.max_width
        if self._max_width_m <= 0:
            raise TwoamError("the Franka Hand is not calibrated. Home it in Desk, under Settings, End Effector")
        self._width_m: float = state.width
        self.error: Exception | None = None
        """What ended a worker. The hand is then of no more use."""
        self._closed: bool | None = None
        self._wanted: bool | None = None
        self._changed = threading.Condition()
        for work in (self._obey, self._measure):
            threading.Thread(target=self._repeat, args=(work,), daemon=True).start()

    @property
    def closure(self) -> float:
        """0 open to 1 closed, as measured."""
        return min(max(1 - self._width_m / self._max_width_m, 0.0), 1.0)

    def want(self, closure: float) -> None:
        # A hand that grips a 6 cm box measures 0.25. Being told to stay there must not drop the box.
        stay = ALREADY_THERE < closure < 1 - ALREADY_THERE and abs(closure - self.closure) <= ALREADY_THERE
        if not stay and not OPEN_BELOW <= closure <= CLOSE_ABOVE:
            with self._changed:
                self._wanted = closure > CLOSE_ABOVE
                self._changed.notify()

    def forget(self) -> None:
        """Drop a command that has not begun."""
        with self._changed:
            self._wanted = self._closed

    def _repeat(self, work: Callable[[], None]) -> None:
        try:
            while True:
                work()
        except Exception as error:
            self.error = error

    def _obey(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._wanted != self._closed)
            closed = self._closed = self._wanted
        if closed:
            # `move` blocks on an object in the way, and `grasp` lets go of one whose width is outside the tolerance.
            self._device.grasp(0.0, SPEED_M_S, self._force_n, self._max_width_m, self._max_width_m)
        else:
            self._device.move(self._max_width_m, SPEED_M_S)

    def _measure(self) -> None:
        self._width_m = self._device.state.width
        time.sleep(POLL_S)
