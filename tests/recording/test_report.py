import re
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from support.rig import Rig, Says
from twoam import Command
from twoam.steering import Count
from twoam_runtime.cli.replay import main
from twoam_runtime.control.rules import Pacing
from twoam_runtime.recording import Header, stills
from twoam_runtime.recording.format import Entry, Step
from twoam_runtime.recording.recorder import Recorder
from twoam_runtime.recording.summary import Summary
from twoam_runtime.recording.writer import RecordingWriter
from twoam_runtime.run import loop


@pytest.fixture(params=[False, True], ids=["real time", "lockstep"])
def rig(request, monkeypatch):
    """The machine's time moves by a period a step, as it does while a lockstep world is paused."""
    rig = Rig(agent=Says(count=Count(3, 5)), pacing=Pacing(lockstep=request.param))
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: 0.05 * len(rig.records), sleep=float))
    return rig


def test_the_report_shows_each_stop_its_true_length_whose_command_it_was_and_the_result(rig, tmp_path):
    writer = RecordingWriter(tmp_path / "run.mcap", Header(rules=rig.rules, started_ns=0))
    with closing(Recorder(writer, view_hz=0)) as recorder:
        rig.watchers.append(recorder)
        rig.run(26)
        rig.run(60, press=["hold"])
        rig.override = Command("nudge it")
        rig.run(10, press=["resume"])
        rig.arm.fault, rig.cameras[1].frozen_s = "cartesian_reflex", rig.clock.now() - 2
        rig.run(21)
    assert main([str(tmp_path), f"--html={tmp_path}/report.html"]) == 0
    page = (tmp_path / "report.html").read_text()

    hold, fault = re.findall(r"<section>(.*?)</section>", page.partition("<h2>Views")[0], re.DOTALL)
    assert "Held</b> at 1.30 s, for 3.0 s" in hold and "the Agent's command: go" in hold
    assert "Fault</b> at 4.80 s, for 1.0 s" in fault and "the operator's command: nudge it" in fault
    for stop in (hold, fault):
        assert re.findall(r"<figcaption>(\w+)", stop) == ["agent_view", "wrist_view"] and "earlier" not in stop
    assert "stale by 2.0 s" in fault and "stale" not in hold
    assert '<rect class="held" fill="currentColor" x="1.300" width="3.000"' in page
    assert '<rect class="operator" fill="currentColor" x="4.300" width="0.500"' in page
    assert re.findall(r'%">(\d+) s<', page)[:6] == list("012345")
    assert "the Agent counted 3 of 5; it ended in a fault: the robot stopped: cartesian_reflex" in page


def summary_of(rig, **changes):
    summary = Summary(Header(rules=rig.rules, started_ns=0))
    for record in rig.records:
        summary.add(Entry(Step(replace(record, **changes))))
    return summary


def test_a_hold_has_its_length_where_the_machines_time_was_not_recorded(rig):
    rig.run(10), rig.run(60, press=["hold"]), rig.run(10, press=["resume"])
    assert summary_of(rig, wall_s=None).timeline.seconds_in["held"] == pytest.approx(3)


def test_a_long_wait_for_an_answer_is_a_stop_and_a_usual_one_is_not(rig):
    rig.run(30)
    rig.outages["policy"] = "the policy server is restarting"
    rig.run(50)
    (stop,) = summary_of(rig).stills.stops
    assert (stop.reason, stop.length_s) == ("the policy server is restarting", pytest.approx(2.45))


def test_each_episode_has_its_result_and_a_fault_outlasts_any_number_of_holds(rig):
    rig.arm.fault = "cartesian_reflex"
    rig.run(), rig.run(5, press=["reset"])
    for _ in range(40):
        rig.run(3, press=["hold"]), rig.run(3, press=["resume"])
    rig.agent.fields = {"done": True}
    rig.run(40), rig.run(2, press=["hold"])
    summary = summary_of(rig)
    assert summary.stills.stops[0].mode == "fault" and len(summary.stills.stops) <= stills.MAX_STOPS + 1
    assert summary.results() == {
        "episode 1": "it ended in a fault: the robot stopped: cartesian_reflex",
        "episode 2": "the Agent said that the task was done",
    }
