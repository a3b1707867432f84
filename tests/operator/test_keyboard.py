import os

import pytest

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
