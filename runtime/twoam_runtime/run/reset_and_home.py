"""Recovery, resets and homing. They take seconds on hardware, and the operator's hold must work all the while."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from twoam.errors import TwoamError
from twoam.messages import Array
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.signals import Routine
from twoam_runtime.robots import PlansHome, Robot, World
from twoam_runtime.workers import Worker

_GRAZE_M = 0.001


class ResetAndHome:
    def __init__(self, robot: Robot, limits: Limits, worker: Worker) -> None:
        self._robot, self._limits, self._worker = robot, limits, worker
        self._waiting: deque[Routine] = deque()
        self._running: Routine | None = None
        self._interrupted = False

    @property
    def busy(self) -> bool:
        return self._running is not None

    def add(self, routines: Sequence[Routine]) -> None:
        self._waiting.extend(routines)
        self._start_next()

    def interrupt(self) -> None:
        self._waiting.clear()
        if self._running == "home":
            self._interrupted = True
            self._robot.stop()

    def poll(self) -> str | None:
        """Why a routine has just failed, if one has."""
        if (outcome := self._worker.take()) is None:
            if self._interrupted:
                self._robot.stop()  # The first may have come before the homing began.
            return None
        routine, interrupted, self._running, self._interrupted = self._running, self._interrupted, None, False
        if outcome.failure is not None and not interrupted:
            self._waiting.clear()
            return f"{routine} failed: {outcome.failure.text}"
        self._start_next()
        return None

    def _start_next(self) -> None:
        if self._waiting and self._running is None:
            self._running = self._waiting.popleft()
            jobs = {"clear": self._robot.recover, "reset": self._reset, "home": self._home}
            self._worker.submit(jobs[self._running])

    def _home(self) -> None:
        if isinstance(self._robot, PlansHome):
            check_home_path(self._robot.home_path(), self._limits)
        if not self._interrupted:
            self._robot.home()

    def _reset(self) -> None:
        self._robot.recover()
        if isinstance(self._robot, World):
            self._robot.reset()


def check_home_path(positions: Array, limits: Limits) -> None:
    """A hand that starts outside the box may come in, but may not leave it or go further out at any wall."""
    beyond_m = np.hstack([limits.workspace_min_m - positions, positions - limits.workspace_max_m]).clip(min=0)
    outward_m = (beyond_m - np.minimum.accumulate(beyond_m)).max(axis=0)
    if outward_m.max() <= _GRAZE_M:
        return
    if beyond_m[-1].max() > _GRAZE_M:
        home = "({:.3f}, {:.3f}, {:.3f}) m".format(*positions[-1])
        raise TwoamError(f"the home pose, at {home}, is outside the workspace. Change it under [robot], or [limits]")
    wall = int(outward_m.argmax())
    raise TwoamError(
        f"the way home goes {1000 * beyond_m[:, wall].max():.0f} mm {'below' if wall < 3 else 'above'} the "
        f"workspace's {'xyz'[wall % 3]}. Guide the arm nearer to its home pose by hand, clear this and home again"
    )
