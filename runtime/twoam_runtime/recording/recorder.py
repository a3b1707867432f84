"""Takes ticks from the control thread to a slow sink, such as a disk, without ever making the arm wait."""

import math
import threading
import time
from collections import deque
from typing import Protocol

from twoam.errors import TwoamError
from twoam.trials import Trial
from twoam_runtime.control.tick import Tick
from twoam_runtime.recording.format import Entry, Step
from twoam_runtime.recording.timeline import state_of

FLUSH_S = 0.09
MAX_WAITING_STEPS = 2000
MAX_WAITING_VIEWS = 48
CLOSE_S = 15.0


class Sink(Protocol):
    def write(self, entry: Entry) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class Recorder:
    """A watcher of the loop. When the sink falls behind, views are dropped first and whole steps last."""

    def __init__(self, sink: Sink, view_hz: float) -> None:
        self.dropped_steps = self.dropped_views = 0
        self.stopped: str | None = None
        """Why recording has ended early."""
        self.saved_marks: deque[Trial] = deque()
        """Marks that have been flushed, in order, for whoever confirms them to take."""
        self._sink = sink
        self._view_period_s = 1 / view_hz if view_hz else math.inf
        self._next_view_s = -math.inf if view_hz else math.inf
        self._state = ""
        self._waiting: deque[Entry] = deque()
        self._lost = self._views_in = self._views_out = 0  # Each is written by one thread only.
        self._wake, self._woken_s, self._closing = threading.Event(), 0.0, False
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    def __call__(self, tick: Tick) -> None:
        if self.stopped is not None:
            return
        if len(self._waiting) >= MAX_WAITING_STEPS and not tick.record.outputs.marked:
            self._lost += 1
            self.dropped_steps += 1
            return
        inputs, views = tick.record.inputs, None
        is_due = inputs.now_s >= self._next_view_s and None not in inputs.frames_s
        if is_due:
            self._next_view_s = inputs.now_s + 0.9 * self._view_period_s  # Ticks jitter.
        before, self._state = self._state, state_of(tick.record)
        stops = self._state not in (before, "moving", "paused") and None not in inputs.frames_s
        is_taught = tick.record.outputs.driver not in (None, "policy")  # Each such tick is a sample to train on.
        if is_due or stops or is_taught or tick.record.outputs.ask_policy is not None:
            if self._views_in - self._views_out < MAX_WAITING_VIEWS:
                views = tuple(tick.views.all().values())
                self._views_in += 1
            else:
                self.dropped_views += 1
        self._waiting.append(Entry(Step(tick.record, self._lost, tick.before if self._lost else None), views))
        self._lost = 0
        if (now_s := time.monotonic()) - self._woken_s > FLUSH_S:  # Work that starts after a tick ends before the next.
            self._woken_s = now_s
            self._wake.set()

    @property
    def trouble(self) -> str | None:
        if self.stopped is not None:
            return f"stopped: {self.stopped}"
        if self.dropped_steps or self.dropped_views:
            return f"dropped {self.dropped_steps} steps and {self.dropped_views} views"
        return None

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(CLOSE_S)
        if self._thread.is_alive():
            self.stopped = f"the disk took over {CLOSE_S:g} s to finish"

    def _work(self) -> None:
        try:
            try:
                while not self._closing:
                    self._wake.wait(2 * FLUSH_S)
                    self._wake.clear()
                    self._drain()
                self._drain()
            finally:
                self._sink.close()
        except Exception as error:  # Whatever befalls a recording, the arm carries on and the user is told.
            self.stopped = str(error) if isinstance(error, TwoamError | OSError) else repr(error)
            self._waiting.clear()

    def _drain(self) -> None:
        marks: list[Trial] = []
        for _ in range(len(self._waiting)):
            entry = self._waiting.popleft()
            self._sink.write(entry)
            self._views_out += entry.views is not None
            marks += entry.record.outputs.marked
        self._sink.flush()
        self.saved_marks += marks
