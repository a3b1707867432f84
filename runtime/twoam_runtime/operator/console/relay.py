"""What passes between the runtime and the operator's page."""

import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import asdict

from twoam.errors import TwoamError
from twoam.grip import Grip
from twoam.images import jpeg
from twoam.messages import Command, check_image, checked_state
from twoam.operator import Button, OperatorInput, Status

RUNTIME_GONE_S = 1.5
PAGE_GONE_S = 3.0
PRESS_LIFE_S = 1.0
MAX_PRESSES = 16
LIFT_M = 0.08
MAX_VIEW_SIDE = 960


class Relay:
    """Shared by the runtime's thread and the page's threads."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._changed = threading.Condition()
        self._status: Status | None = None
        self._serial = 0
        self._status_s = self._page_s = now()
        self._presses: list[tuple[Button, float]] = []
        self._steps: tuple[Command, ...] = ()
        self._grip = Grip()

    def exchange(self, status: Status) -> OperatorInput:
        """The runtime's side."""
        for name, view in status.views.items():
            check_image(name, view)
        with self._changed:
            now = self._now()
            # A press that had to wait would move the arm when nobody expects it.
            buttons = [button for button, at in self._presses if button == "hold" or now - at <= PRESS_LIFE_S]
            self._presses.clear()
            if self._status is not None and status.episode != self._status.episode:
                self._steps = ()
            unattended = self._steps and now - self._page_s > PAGE_GONE_S
            if unattended or (self._status is None and status.overruled):
                # The tab closed or this process restarted. The Agent was overruled for a reason, so it does not resume.
                self._steps = ()
                buttons.append("hold")
            if len(self._steps) > 1 and status.state is not None:
                self._grip = self._grip.after(checked_state(status.state), status.frame)
                if self._grip.lifted(LIFT_M):
                    self._steps = self._steps[1:]
            self._status, self._status_s, self._serial = status, now, self._serial + 1
            self._changed.notify_all()
            return OperatorInput(tuple(buttons), self._steps[0] if self._steps else None)

    def snapshot(self, after: int, wait_s: float) -> bytes:
        """The page's JSON, once there is a status other than number `after` or `wait_s` has passed."""
        with self._changed:
            self._changed.wait_for(lambda: self._serial != after, wait_s)
            self._page_s = self._now()
            status = self._status
            page: dict[str, Any] = {"serial": self._serial, "live": self._live, "steps": self._steps}
        if status is not None and page["serial"] != after:
            pictures = [(name, jpeg(view, min(MAX_VIEW_SIDE, max(view.shape)))) for name, view in status.views.items()]
            page["status"] = asdict(status) | {
                "views": pictures,
                "state": None if status.state is None else status.state.tolist(),
            }
        return msgspec.json.encode(page)

    def press(self, button: Button) -> None:
        with self._changed:
            if button != "hold":
                self._require_runtime()
            self._presses = [*self._presses[1 - MAX_PRESSES :], (button, self._now())]
            if button in ("reset", "home"):
                self._steps = ()

    def overrule(self, episode: str, command: Command | None) -> None:
        """None hands back to the Agent."""
        with self._changed:
            if self._require_runtime().episode != episode:
                raise TwoamError("A new episode has begun, so that was not sent.")
            self._page_s, self._grip = self._now(), Grip()
            if command is None:
                self._steps = ()
            elif command.grasp and command.place and not (command.subtask or command.move):
                # The policy has no memory, so something must know when the pick is over.
                self._steps = (Command(grasp=command.grasp), Command(place=command.place))
            else:
                self._steps = (command,)

    @property
    def _live(self) -> bool:
        return self._status is not None and self._now() - self._status_s <= RUNTIME_GONE_S

    def _require_runtime(self) -> Status:
        if self._status is None or not self._live:
            raise TwoamError("The runtime is not answering, so that was not sent.")
        return self._status
