"""Where the loop's slow calls run, so that a tick never waits for one."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol

from twoam.errors import InputError, TwoamError
from twoam.wire import Unreachable
from twoam_runtime.clock import Clock
from twoam_runtime.control.signals import Failure

Job = Callable[[], Any]


class Outcome(NamedTuple):
    value: Any
    failure: Failure | None
    elapsed_ms: float


class Worker(Protocol):
    """Runs jobs in order. Only the outcome of the last one is kept."""

    @property
    def busy(self) -> bool:
        """A job's outcome has yet to be taken."""

    def submit(self, job: Job) -> None: ...

    def take(self, wait_s: float = 0.0) -> Outcome | None:
        """The outcome, once. An exception other than `TwoamError` is a bug, and is raised here."""


def _attempt(job: Job, around: Callable[[], AbstractContextManager[object]] = nullcontext) -> Outcome:
    started = time.perf_counter()
    try:
        with around():
            value, failure = job(), None
    except Unreachable as error:
        value, failure = None, Failure("unreachable", str(error))
    except TwoamError as error:
        value, failure = None, Failure("refused" if isinstance(error, InputError) else "broken", str(error))
    return Outcome(value, failure, (time.perf_counter() - started) * 1000)


class ThreadWorker:
    """Its thread is a daemon, unlike an executor's: a VLM that never answers must not keep the process alive."""

    def __init__(self, name: str, around: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        self._around = around
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Outcome]] | None] = queue.SimpleQueue()
        self._last: Future[Outcome] | None = None
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    @property
    def busy(self) -> bool:
        return self._last is not None

    def submit(self, job: Job) -> None:
        self._last = Future()
        self._jobs.put((job, self._last))

    def take(self, wait_s: float = 0.0) -> Outcome | None:
        last = self._last
        if last is None or not (last.done() or (wait_s and wait([last], wait_s).done)):
            return None
        self._last = None
        return last.result()

    def close(self, last_job: Job | None = None) -> None:
        """`last_job` closes what the jobs used, on their thread and after them."""
        if last_job is not None:
            self.submit(last_job)
        self._jobs.put(None)
        self._thread.join(0.2)

    def _work(self) -> None:
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(_attempt(job, self._around))
            except BaseException as error:
                future.set_exception(error)


class InlineWorker:
    """Runs a job at once, and holds its outcome back for `delay_s` of the clock's time. Runs repeat exactly."""

    def __init__(self, clock: Clock, delay_s: float | Callable[[], float] = 0.0) -> None:
        self._clock, self._delay_s = clock, delay_s
        self._outcome: Outcome | None = None
        self._ready_s = 0.0

    @property
    def busy(self) -> bool:
        return self._outcome is not None

    def submit(self, job: Job) -> None:
        start_s, outcome = max(self._clock.now(), self._ready_s), _attempt(job)
        delay_s = self._delay_s() if callable(self._delay_s) else self._delay_s
        self._outcome = outcome._replace(elapsed_ms=outcome.elapsed_ms + delay_s * 1000)
        self._ready_s = round(start_s + delay_s, 9)

    def take(self, wait_s: float = 0.0) -> Outcome | None:
        if self._clock.now() < self._ready_s:
            return None
        outcome, self._outcome = self._outcome, None
        return outcome
