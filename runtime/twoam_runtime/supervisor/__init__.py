"""Child processes that are restarted when they die or stop answering, and that never outlive the run."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from twoam.errors import TwoamError
from twoam.wire import Unreachable

READY = "ready on"
"""A child prints this once it is warm and listening."""
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 5.0
RESTART_S = 60.0
"""A restart may take this much longer than the first start before it counts as frozen."""
STOP_S = 2.0
_LAUNCHER = str(Path(__file__).with_name("die_with_parent.py"))


class Child:
    """Runs `python -m MODULE ARGUMENTS...` from a thread of its own, which also passes on what it prints."""

    def __init__(
        self, name: str, arguments: Sequence[str], log: Callable[[str], None], env: Mapping[str, str] | None = None
    ) -> None:
        self.name, self._log = name, log
        self.outage: str | None = f"{name} is starting"
        """Why it cannot answer now."""
        launcher = [sys.executable, "-I", "-S", _LAUNCHER, str(os.getpid())]
        self._command = [*launcher, sys.executable, "-u", "-m", *arguments]
        self._env = {**os.environ, **(env or {})}
        self._process: subprocess.Popen[str] | None = None
        self._start_s: float | None = None
        self._killed_for: str | None = None
        self._settled, self._closing, self._lock = threading.Event(), threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._supervise, name=name, daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> None:
        """A child that fails its first start has been given something wrong, so that is an error, not an outage."""
        started = time.monotonic()
        while not self._settled.wait(10):
            self._log(f"{self.name} is still starting ({time.monotonic() - started:.0f} s)")
        if self._start_s is None:
            raise TwoamError(self.outage)

    @contextmanager
    def expected_to_answer(self) -> Iterator[None]:
        """Wraps a request. A process that is alive and lets it time out is frozen, and is replaced."""
        process = self._process if self.outage is None else None
        try:
            yield
        except Unreachable:
            if process is not None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)  # One that is dying closes its sockets first.
                self._kill(process, "stopped answering")
            raise

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self._process is not None:
                self._process.send_signal(number)
            self._thread.join(STOP_S)

    def _kill(self, process: subprocess.Popen[str], cause: str) -> None:
        if process.poll() is None:
            self._killed_for, self.outage = cause, f"{self.name} {cause}"
            process.kill()

    def _supervise(self) -> None:
        pause_s = FIRST_PAUSE_S
        while True:
            try:
                was_ready, cause = self._run_once()
            except OSError as error:
                was_ready, cause = False, f"could not be started: {error}"
            if self._start_s is None:
                self.outage = f"{self.name} {cause}"
                self._settled.set()
                return
            self.outage = f"{self.name} {cause}, and is restarting"
            pause_s = FIRST_PAUSE_S if was_ready else min(2 * pause_s, LONGEST_PAUSE_S)
            if self._closing.is_set():
                return
            self._log(self.outage)
            self._closing.wait(pause_s)

    def _run_once(self) -> tuple[bool, str]:
        """Whether it became ready, and how it ended."""
        with self._lock:
            if self._closing.is_set():
                return False, "was stopped"
            self._killed_for, started = None, time.monotonic()
            self._process = process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
        deadline = threading.Timer((self._start_s or 0) + RESTART_S, self._kill, (process, "froze while starting"))
        if self._start_s is not None:
            deadline.daemon = True
            deadline.start()
        ready, error = False, None
        with process:
            for line in process.stdout or ():
                if READY in line and not ready:
                    deadline.cancel()
                    ready, self.outage = True, None
                    self._start_s = self._start_s or time.monotonic() - started
                    self._settled.set()
                elif line.startswith("error: "):
                    error = line.removeprefix("error: ").strip()
                elif line.strip():
                    self._log(line.rstrip())
            deadline.cancel()
            self.outage = self.outage or f"{self.name} has exited"
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # Whatever it started goes with it.
        return ready, self._killed_for or (f"failed: {error}" if error else _ending(process.returncode))


def _ending(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
