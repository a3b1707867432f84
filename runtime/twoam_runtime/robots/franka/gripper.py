"""The Franka Hand. Each command blocks for about a second, so they run on a thread of their own."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

from twoam.errors import TwoamError
from twoam_runtime.robots.franka.grip_latch import GripLatch

SPEED_M_S = 0.1
POLL_S = 0.02
DEADLINE_S = 4.0
"""For one command. The whole stroke takes 0.8 s, and libfranka would wait for minutes on blocked fingers."""


class Gripper:
    """Opens or grasps, and never does either twice in a row: a second `grasp` hangs the hand."""

    def __init__(self, device: Any, force_n: float) -> None:
        self._device, self._force_n = device, force_n
        self._state = device.state
        self._max_width_m: float = self._state.max_width
        if self._max_width_m <= 0:
            raise TwoamError("the Franka Hand is not calibrated. Home it in Desk, under Settings, End Effector")
        self._error: Exception | None = None
        self._deadline_s = math.inf
        self._latch: GripLatch | None = None
        self._closed: bool | None = None
        self._wanted: bool | None = None
        self._changed = threading.Condition()
        for work in (self._obey, self._measure):
            threading.Thread(target=self._repeat, args=(work,), daemon=True).start()

    @property
    def closure(self) -> float:
        """0 open to 1 closed, as measured."""
        return min(max(1 - self._state.width / self._max_width_m, 0.0), 1.0)

    @property
    def fault(self) -> str | None:
        """Why the hand is of no more use on this connection."""
        if self._error is not None:
            return f"the gripper failed ({self._error}). Check its cable and Desk"
        if time.monotonic() > self._deadline_s:
            verb = "grasp" if self._closed else "open"
            return f"the gripper did not {verb} in {DEADLINE_S:g} s. Free its fingers, or home it in Desk"
        return None

    def want(self, closure: float) -> None:
        with self._changed:
            if self._latch is None:  # As late as this, because an object may be put in the hand before arming.
                self._latch = GripLatch(self.closure, self._state.is_grasped)
                self._closed = self._latch.closed
            self._latch.take(closure, self.closure)
            self._wanted = self._latch.closed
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
            self._error = error

    def _obey(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._wanted != self._closed)
            closed = self._closed = self._wanted
        self._deadline_s = time.monotonic() + DEADLINE_S
        if closed:
            # `move` blocks on an object in the way, and `grasp` lets go of one whose width is outside the tolerance.
            self._device.grasp(0.0, SPEED_M_S, self._force_n, self._max_width_m, self._max_width_m)
        else:
            self._device.move(self._max_width_m, SPEED_M_S)
        self._deadline_s = math.inf

    def _measure(self) -> None:
        self._state = self._device.state
        time.sleep(POLL_S)
