import os
import select

import pytest

from twoam.trials import Mark, NextTask
from twoam_runtime.operator.keyboard import Keys


@pytest.mark.parametrize(
    ("written", "buttons", "answers"),
    [
        (b"c\nclear\r\n\nresume\n", ("clear", "clear", "resume"), []),
        (b"go\ngo\nhold\nstop\n", ("hold",), ["`go` is not a command", "`stop` is not a command"]),
        (b"resume" * 100 + b"\n", (), ["one of these on a line: resume, hold, clear, reset, home, quit"]),
        (b"resume", (), ["End it with a newline"]),
    ],
)
def test_a_piped_line_is_obeyed_or_answered(written, buttons, answers, monkeypatch):
    ours, theirs = os.pipe()
    os.write(theirs, written)
    os.close(theirs)
    with os.fdopen(ours) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        keys = Keys((said := []).append)
        assert sum((keys.pressed() for _ in range(5)), ()) == buttons
    assert all(answer in line for answer, line in zip(answers, said, strict=True))


def test_a_piped_line_carries_a_task_or_a_note_and_one_that_is_too_long_is_refused_whole(monkeypatch):
    ours, theirs = os.pipe()
    os.write(theirs, f"task stack é\nn\nfailure it fell\ns\nopen now\ntask {'x' * 20_000}\n".encode())
    os.close(theirs)
    with os.fdopen(ours) as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        keys = Keys((said := []).append)
        pressed = sum((keys.pressed() for _ in range(5)), ())
    assert pressed == (NextTask("stack é"), "start", Mark("failure", "it fell"), Mark("success"))
    assert "`open now` is not a command" in said[0] and "the task is too long" in said[1]


def test_typing_in_a_terminal_holds_the_arm_first_and_its_letters_press_nothing(monkeypatch):
    ours, theirs = os.openpty()
    monkeypatch.setattr(os, "tcgetpgrp", lambda _: os.getpgrp())

    def typed(*strokes):
        pressed = ()
        for stroke in strokes:
            os.write(ours, stroke.encode())
            assert select.select([theirs], [], [], 10)[0]
            pressed += keys.pressed()
        return pressed

    with os.fdopen(theirs) as stdin, os.fdopen(ours):
        monkeypatch.setattr("sys.stdin", stdin)
        keys = Keys(lambda _: None)
        assert typed(*"tgo oné\x7f", "\x1b[A") == ("hold",) and keys.prompt.endswith(": go on")
        assert typed("\n", "open", "o") == (NextTask("go on"), "open")
        assert typed(*"mq\x1b") == ("hold", "hold") and not (keys.quit or keys.prompt)
