"""What passes between the runtime and the operator's page."""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from twoam.errors import TwoamError
from twoam.images import jpeg
from twoam.messages import Command, check_image, checked_state
from twoam.operator import Jog, OperatorInput, Poll, Press, Status
from twoam.trials import Mark, NextTask
from twoam_runtime.operator.console.clicked_move import Steps

RUNTIME_GONE_S = 1.5
PAGE_GONE_S = 3.0
PRESS_LIFE_S = 1.0
MAX_PRESSES = 16
MAX_DEVICES = 8
DEVICE_GONE_S = 10.0
FAREWELL_S = 0.5
MAX_VIEW_SIDE = 960


class Relay:
    """Shared by the runtime's thread and the page's threads."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._changed = threading.Condition()
        self._status: Status | None = None
        self._serial = self._fetched = 0
        self._status_s = self._page_s = self._corrected_s = -math.inf
        self._presses: list[tuple[Press, float]] = []
        self._jogs: dict[str, tuple[Jog, float]] = {}
        self._corrected_count: int | None = None
        self._steps = Steps()

    def exchange(self, status: Status | Poll) -> OperatorInput:
        """The runtime's side."""
        for name, view in () if isinstance(status, Poll) else status.views.items():
            check_image(name, view)
        with self._changed:
            now = self._now()
            # A press that had to wait would move the arm when nobody expects it.
            buttons = [button for button, at in self._presses if _keeps(button) or now - at <= PRESS_LIFE_S]
            count = self._corrected_count if now - self._corrected_s <= PRESS_LIFE_S else None
            self._presses, self._corrected_count = [], None
            self._jogs = {name: (jog, at) for name, (jog, at) in self._jogs.items() if now - at <= DEVICE_GONE_S}
            jogs = tuple(replace(jog, age_s=now - at) for jog, at in self._jogs.values())
            if isinstance(status, Status) and self._status is not None and status.episode != self._status.episode:
                self._steps, count = Steps(), None
            watching, lost = now - self._page_s <= PAGE_GONE_S, None
            if self._steps.remaining and not watching:
                self._steps, lost = Steps(), "the console's tab closed while it was commanding the arm"
            elif self._status is None and isinstance(status, Status) and status.overruled:
                lost = "the console restarted while it was commanding the arm"
            if isinstance(status, Status):
                self._follow_steps(status)
                self._status, self._status_s, self._serial = status, now, self._serial + 1
                self._changed.notify_all()
                if status.mode == "over" and watching:  # This process is ended next, and the page must know why.
                    self._changed.wait_for(lambda: self._fetched == self._serial, FAREWELL_S)
            return OperatorInput(tuple(buttons), next(iter(self._steps.remaining), None), count, lost, watching, jogs)

    def snapshot(self, after: int, wait_s: float) -> bytes:
        """The page's JSON, once there is a status other than number `after` or `wait_s` has passed."""
        with self._changed:
            self._changed.wait_for(lambda: self._serial != after, wait_s)
            self._page_s = self._now()
            status = self._status
            page: dict[str, Any] = {"serial": self._serial, "live": self._live, "steps": self._steps.remaining}
        if status is not None and page["serial"] != after:
            pictures = [(name, jpeg(view, min(MAX_VIEW_SIDE, max(view.shape)))) for name, view in status.views.items()]
            page["status"] = asdict(status) | {
                "views": pictures,
                "state": None if status.state is None else status.state.tolist(),
            }
        return msgspec.json.encode(page)

    def acknowledge(self, serial: int) -> None:
        """A page has shown that status."""
        with self._changed:
            self._fetched = serial
            self._changed.notify_all()

    def press(self, button: Press) -> None:
        with self._changed:
            if button != "hold":
                self._require_runtime()
            self._presses = [*self._presses[1 - MAX_PRESSES :], (button, self._now())]
            if button in ("reset", "home"):
                self._steps = Steps()

    def jog(self, jog: Jog) -> None:
        with self._changed:
            if jog.device not in self._jogs and len(self._jogs) >= MAX_DEVICES:
                raise TwoamError(f"{MAX_DEVICES} input devices are connected already. Close another tab.")
            self._jogs[jog.device] = jog, self._now()

    def overrule(self, episode: str, command: Command | None) -> None:
        """None hands back to the Agent."""
        with self._changed:
            self._require_episode(episode)
            self._page_s, self._steps = self._now(), Steps(command)

    def correct_count(self, episode: str, done: int) -> None:
        with self._changed:
            count = self._require_episode(episode).count
            if count is None:
                raise TwoamError("This Agent keeps no count.")
            if done > count.total:
                raise TwoamError(f"The task has only {count.total} repetitions.")
            self._corrected_count, self._corrected_s = done, self._now()

    def _follow_steps(self, status: Status) -> None:
        """Only ticks on which the policy drove the arm count: a grip that lasts through a hold has lifted nothing."""
        last, driven = self._status, ("moving", "still")
        if last is not None and status.state is not None and status.mode in driven:
            self._steps.follow(checked_state(status.state), status.frame - last.frame if last.mode in driven else 0)

    @property
    def _live(self) -> bool:
        return self._status is not None and self._now() - self._status_s <= RUNTIME_GONE_S

    def _require_episode(self, episode: str) -> Status:
        if (status := self._require_runtime()).episode != episode:
            raise TwoamError("A new episode has begun, so that was not sent.")
        return status

    def _require_runtime(self) -> Status:
        if self._status is None or not self._live:
            raise TwoamError("The runtime is not answering, so that was not sent.")
        return self._status


def _keeps(press: Press) -> bool:
    """Whether it is still good however late it comes, because it can start no motion."""
    return press == "hold" or isinstance(press, Mark | NextTask)
