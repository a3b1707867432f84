"""The operator's keys."""

import os
import select
import sys
import termios
import tty
from collections.abc import Callable
from typing import Any, get_args

from twoam.errors import InputError
from twoam.messages import MAX_TEXT_CHARS
from twoam.operator import Button, Press
from twoam.trials import Mark, NextTask

KEYS = {"g": "resume", " ": "hold", "c": "clear", "r": "reset", "h": "home", "q": "quit"}
KEYS |= {"n": "start", "s": "success", "f": "failure", "x": "discard", "t": "task", "m": "note"}
KEYS |= {"o": "open", "p": "close", "b": "hand_back"}
KEY_HELP = (
    "keys: g go, space hold, c clear a fault, r reset, h home, q quit; o open, p close, b hand back; "
    "t next task, n start a trial, s success, f failure, x discard, m note"
)
SHOWN_CHARS = 40
MAX_LINE_BYTES = 4 * MAX_TEXT_CHARS + SHOWN_CHARS
"""A line that is cut to this is still too long, so it is refused and never taken in part."""
_WITH_TEXT: dict[str, Callable[[str], Press]] = {
    "task": NextTask,
    "note": lambda text: Mark(note=text),
    "success": lambda text: Mark("success", text or None),
    "failure": lambda text: Mark("failure", text or None),
    "discard": lambda text: Mark("discarded", text or None),
}
_TYPED = ("task", "note")
_ESCAPE, _ERASE = b"\x1b", (b"\x7f", b"\b")


class Keys:
    """Single keys from a terminal. From a pipe only whole lines count, so stray text can never arm a robot."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self.quit = False
        self._log, self._refused = log, ""
        self._fd: int | None = None
        self._saved: Any = None
        self._line = b""
        self._typing: str | None = None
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

    @property
    def prompt(self) -> str | None:
        """The task or the note that is being typed."""
        return self._typing and f"{self._typing} (Enter keeps it, Esc drops it): {_text(self._line)[-SHOWN_CHARS:]}"

    def pressed(self) -> tuple[Press, ...]:
        if self._fd is None or not select.select([self._fd], [], [], 0)[0]:
            return ()
        data = os.read(self._fd, MAX_LINE_BYTES)
        lines = self._type(data) if self._typing else self._key(data) if self.is_terminal else self._piped(data)
        return tuple(press for line in lines if line and (press := self._parse(line)) is not None)

    def close(self) -> None:
        if self._fd is not None and self.is_terminal:
            termios.tcsetattr(self._fd, termios.TCSAFLUSH, self._saved)

    def _key(self, data: bytes) -> list[str]:
        key = " " if b" " in data else _text(data)  # Several bytes at once are a paste or an escape sequence.
        if KEYS.get(key) in _TYPED:
            self._typing = KEYS[key]
            return ["hold"]  # The space bar is about to be a letter, so it could not stop the arm.
        return [KEYS.get(key, "?")]

    def _type(self, data: bytes) -> list[str]:
        if data == _ESCAPE:
            self._typing, self._line = None, b""
            return ["hold"]
        if data in _ERASE:
            self._line = _text(self._line)[:-1].encode()
        elif not data.startswith(_ESCAPE):
            typed, enter, _ = data.replace(b"\r", b"\n").partition(b"\n")
            self._line = (self._line + typed)[:MAX_LINE_BYTES]
            if enter:
                line, self._typing, self._line = f"{self._typing} {_text(self._line)}", None, b""
                return [line]
        return []

    def _piped(self, data: bytes) -> list[str]:
        if not data:
            self._fd = None
            if self._line:
                self._log("notice: the input ended in the middle of a line, which was ignored. End it with a newline")
        *lines, rest = (self._line + data).split(b"\n")
        self._line = rest[:MAX_LINE_BYTES]
        return [KEYS.get(text, text) for text in (_text(line.rstrip(b"\r")) for line in lines)]

    def _parse(self, line: str) -> Press | None:
        word, _, text = line.partition(" ")
        if word not in _WITH_TEXT and line not in KEYS.values():
            self._refuse(line)
            return None
        self._refused = ""
        self.quit |= line == "quit"
        try:
            buttons = (button for button in get_args(Button) if button == line)
            return _WITH_TEXT[word](text.strip()) if word in _WITH_TEXT else next(buttons, None)
        except InputError as error:
            self._log(f"notice: {error}")
            return None

    def _refuse(self, line: str) -> None:
        if line != self._refused:  # A key that is held down repeats.
            self._refused, words = line, ", ".join(KEYS.values())
            unknown = f"notice: `{line[:SHOWN_CHARS]}` is not a command. Write one of these on a line: {words}"
            self._log(KEY_HELP if self.is_terminal else unknown)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
