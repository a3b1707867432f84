"""Recovery, resets and homing. They take seconds on hardware, and the operator's hold must work all the while."""

from collections import deque
from collections.abc import Sequence

from twoam_runtime.control.signals import Routine
from twoam_runtime.robots import Robot, World
from twoam_runtime.workers import Worker


class ResetAndHome:
    def __init__(self, robot: Robot, worker: Worker) -> None:
        self._robot, self._worker = robot, worker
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
            jobs = {"clear": self._robot.recover, "reset": self._reset, "home": self._robot.home}
            self._worker.submit(jobs[self._running])

    def _reset(self) -> None:
        self._robot.recover()
        if isinstance(self._robot, World):
            self._robot.reset()
