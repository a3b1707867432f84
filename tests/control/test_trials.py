"""Trials through the real loop, and as a recording gives them back."""

from contextlib import closing
from pathlib import Path

import pytest

from support.rig import Rig, recording_to
from twoam.trials import Mark, NextTask
from twoam_runtime.recording import Recording
from twoam_runtime.recording.replay import replay


def test_each_trial_keeps_its_task_its_verdict_and_its_own_episode(tmp_path):
    rig = Rig(start_held=True)
    with closing(recording_to(tmp_path / "a.mcap", rig)):
        rig.run(3)
        rig.run(10, press=["start"])
        rig.run(5, press=[NextTask("stack")])  # It is for the next trial, and not for this one.
        assert [out.mode for out in rig.run(2, press=[Mark("failure")])] == ["held"] * 2
        rig.run(press=[Mark("success"), Mark(note="slipped, then recovered")])
        rig.run(6, press=["resume"])
        rig.run(8, press=["start"])
        rig.run(8, press=[Mark("discarded", "bumped"), NextTask("pour"), "start"])
        rig.run(3, press=["reset"])

    recording = Recording(tmp_path / "a.mcap")
    assert [(t.number, t.instruction, t.outcome, t.note) for t in recording.trials()] == [
        (1, "task", "success", "slipped, then recovered"),
        (2, "stack", "discarded", "bumped"),
        (3, "pour", "unmarked", ""),
    ]
    assert recording.trials()[0].duration_s == pytest.approx(14 * 0.05)
    entries = list(recording.entries("none"))
    assert [entry.trial for entry in entries] == [None] * 3 + [1] * 15 + [None] * 9 + [2] * 8 + [3] * 8 + [None] * 3
    assert [e.driver for e in entries] == ["policy" if e.record.outputs.mode == "moving" else None for e in entries]
    told = {(view.episode, view.instruction) for view in rig.agent.views}
    assert told == {("run-1", "task"), ("run-2", "stack"), ("run-3", "pour")}
    assert replay(entries, recording.header.rules).is_within(0)


def test_arming_begins_a_trial_so_a_run_can_be_marked_without_a_start():
    rig = Rig(start_held=True)
    assert rig.run(press=[Mark("success")])[0].trial is None
    rig.run(5, press=["resume"])
    assert rig.run(press=[Mark("success")])[0].trial.outcome == "success"
    assert rig.events("notice") == ["there is no trial to mark yet"]


def test_start_neither_clears_a_fault_nor_drops_a_running_trial():
    rig = Rig()
    rig.run(3)
    assert rig.run(press=["start"])[0].trial.number == 1
    rig.arm.fault = "reflex"
    rig.run(press=[Mark("failure")])
    out = rig.run(2, press=["start"])[-1]
    assert (out.mode, out.trial.number) == ("fault", 1) and "recover" not in rig.arm.calls


def test_a_late_mark_is_not_filed_under_the_next_trial():
    rig = Rig()
    rig.run(2)
    rig.run(3, press=["reset"])
    (out,) = rig.run(press=[Mark("success", number=1)])
    assert (out.trial.number, out.trial.outcome, out.mode) == (2, "unmarked", "held")


@pytest.mark.parametrize("name", ["version_1", "version_1_deltas"])
def test_each_episode_of_version_1_is_an_unmarked_trial_of_the_policy(name):
    recording = Recording(Path(__file__).parents[1] / "recording" / f"{name}.mcap")
    outputs = [entry.record.outputs for entry in recording.entries("none")]
    trials = recording.trials()
    assert len(trials) == len({out.episode for out in outputs})
    assert {(trial.instruction, trial.outcome) for trial in trials} == {(recording.header.instruction, "unmarked")}
    assert sum(t.ticks["policy"] for t in trials) == sum(out.mode == "moving" and not out.paused for out in outputs) > 0
