"""What a terminal shows of a run: events, a status line and the closing table."""

import threading
import time
from collections import deque
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from twoam_runtime.control.metrics import Metrics

REFRESH_S = 0.1
PLAIN_STATUS_S = 10.0
"""How often the status is printed into a file or a pipe, where a line cannot be redrawn."""


def printable(text: str) -> str:
    """A model's words must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


class Display:
    """Prints from its own thread, because a terminal can block for as long as it likes."""

    def __init__(self) -> None:
        self.status: Callable[[], str] | None = None
        self._lines: deque[str] = deque(maxlen=1000)
        self._console = Console(stderr=True)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="display", daemon=True)
        self._thread.start()

    def log(self, line: str) -> None:
        self._lines.append(line)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(2)

    def _work(self) -> None:
        console, plain_s, last = self._console, time.monotonic(), False
        with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            while not last:
                last = self._closing.wait(REFRESH_S)
                while self._lines:
                    line = printable(self._lines.popleft())
                    console.print(Text(line, "bold red" if line.startswith("fault") else ""), soft_wrap=True)
                status = self.status
                if status is None:
                    plain_s = time.monotonic()
                elif console.is_terminal:
                    live.update(Text(printable(status()), "reverse", no_wrap=True, overflow="ellipsis"), refresh=True)
                elif time.monotonic() - plain_s > PLAIN_STATUS_S:
                    plain_s = time.monotonic()
                    self.log(status())


def print_metrics(metrics: Metrics) -> None:
    table = Table("latency in ms", box=None, pad_edge=False)
    for heading in ("count", "p50", "p95", "p99", "max"):
        table.add_column(heading, justify="right")
    for name, count, values in metrics.latency_rows():
        table.add_row(name, str(count), *(f"{value:.2f}" for value in values))
    Console().print(table)
    print(metrics.counts())
