import threading
from contextlib import closing
from types import SimpleNamespace

from support.cameras import wait_until
from support.rig import Rig
from twoam.trials import Mark
from twoam_runtime.operator.scoreboard import Scoreboard
from twoam_runtime.recording import recorder as recorder_module
from twoam_runtime.recording.recorder import Recorder


def test_a_mark_is_confirmed_only_once_flushed_and_is_not_dropped_for_a_slow_disk(monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_WAITING_STEPS", 3)
    disk_is_free, written = threading.Event(), []
    sink = SimpleNamespace(write=written.append, flush=lambda: disk_is_free.wait(30), close=tuple)
    with closing(Recorder(sink, 0)) as recorder:
        rig, board = Rig(watchers=[recorder]), Scoreboard(recorder)
        while not recorder.dropped_steps:
            rig.run()
        news = list(board.news(rig.run(press=[Mark("success", "neat")])[0]))
        rig.run(2, press=["start"])
        disk_is_free.set()
        assert (news, board.saving) == ([], "saving")
        wait_until(lambda: recorder.saved_marks)
        assert list(board.news(rig.run()[0])) == ["1, success, saved: neat"]
    assert [trial.note for entry in written for trial in entry.record.outputs.marked] == ["neat"]


def test_a_mark_with_no_recording_says_that_it_is_not_saved():
    rig, board = Rig(), Scoreboard(None)
    rig.run()
    (line,) = board.news(rig.run(press=[Mark("failure")])[0])
    assert "NOT saved" in line and board.score.startswith("0 of 1 succeeded")
