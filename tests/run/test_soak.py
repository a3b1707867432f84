from contextlib import closing

import pytest
from msgspec.structs import replace

from support.rig import Rig, Scripted, along_y, recording_to
from support.runs import audit
from support.soak import soak
from twoam_runtime.control.limiters.pose import PoseLimiter
from twoam_runtime.control.schedule import Schedule


def test_a_short_soak_finds_no_problem(tiny_bundle, tmp_path):
    figures, problems = soak(tiny_bundle, tmp_path, seconds=0, injuries=4, seed=3, strict_ticks=False)
    assert problems == []
    assert len(figures["injuries"]) == 4 and figures["restarts"] >= 2


@pytest.mark.parametrize("removed", [None, "speed limit", "stale chunk"])
def test_the_audit_sees_a_protection_removed(removed, tmp_path, monkeypatch):
    if removed == "speed limit":
        monkeypatch.setattr(PoseLimiter, "follow", lambda _, track, wanted, note: replace(track, target=wanted))
    if removed == "stale chunk":
        monkeypatch.setattr(Schedule, "cleared", lambda self: self)
    rig = Rig(Scripted(lambda state: along_y(state, 0.02)))
    with closing(recording_to(tmp_path / "run.mcap", rig)):
        rig.run(5)
        rig.outages["policy"] = "down"
        rig.run(5)
    problems = " ".join(audit(tmp_path / "run.mcap"))
    assert removed in problems if removed else not problems
