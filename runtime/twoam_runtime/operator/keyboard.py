"""The operator's keys."""

import os
import select
import sys
import termios
import tty
from collections.abc import Callable
from typing import Any, get_args

from twoam.operator import Button

KEYS = {"g": "resume", " ": "hold", "c": "clear", "r": "reset", "h": "home", "q": "quit"}
KEY_HELP = "keys: g go, space hold, c clear a fault, r reset, h home, q quit"
MAX_LINE_BYTES = 40


class Keys:
    """Single keys from a terminal. From a pipe only whole lines count, so stray text can never arm a robot."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self.quit = False
        self._log, self._refused = log, ""
        self._fd: int | None = None
        self._saved: Any = None
        self._line = b""
        try:
            fd = sys.stdin.fileno()
            if os.isatty(fd):
                if os.tcgetpgrp(fd) != os.getpgrp():
                    return  # A background job that read the terminal would be suspended.
                self._saved = termios.tcgetattr(fd)
                tty.setcbreak(fd)  # This also discards what was typed during start-up.
            self._fd = fd
        except (OSError, ValueError, AttributeError):
            pass  # There is no standard input.

    @property
    def is_terminal(self) -> bool:
        return self._saved is not None

    def pressed(self) -> tuple[Button, ...]:
        if self._fd is None or not select.select([self._fd], [], [], 0)[0]:
            return ()
        data = os.read(self._fd, 256)
        if not data and not self.is_terminal:
            self._fd = None
            if self._line:
                self._log("notice: the input ended in the middle of a line, which was ignored. End it with a newline")
        if self.is_terminal:
            words = [b" " if b" " in data else data]  # Several bytes at once are a paste or an escape sequence.
        else:
            *words, rest = (self._line + data).split(b"\n")
            self._line = rest[:MAX_LINE_BYTES]
        texts = [word.rstrip(b"\r").decode(errors="replace") for word in words]
        names: list[Any] = [KEYS.get(text, text) for text in texts]
        for name in filter(None, names):
            self._refuse_if_unknown(name)
        self.quit |= "quit" in names
        return tuple(name for name in names if name in get_args(Button))

    def close(self) -> None:
        if self._fd is not None and self.is_terminal:
            termios.tcsetattr(self._fd, termios.TCSAFLUSH, self._saved)

    def _refuse_if_unknown(self, name: str) -> None:
        if name in KEYS.values():
            self._refused = ""
        elif name != self._refused:  # A key that is held down repeats.
            self._refused, words = name, ", ".join(KEYS.values())
            unknown = f"notice: `{name[:MAX_LINE_BYTES]}` is not a command. Write one of these on a line: {words}"
            self._log(KEY_HELP if self.is_terminal else unknown)
