"""Which motion of a recording is trained on, and how it is labelled. The real loop and the real writer record it."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from support.demos import CAMERA
from support.rig import START, Rig, recording_to
from support.toml import inline
from twoam.errors import InputError
from twoam.trials import Mark, NextTask

RECORDING = {"format": "recording", "camera": CAMERA}


def trials(rig, *outcomes):
    for number, outcome in enumerate(outcomes, 1):
        rig.run(24, press=[NextTask(f"task {number}"), "start"])
        rig.run(2, press=[Mark(outcome) if outcome else "reset"])


def recorded(path, script, **options):
    rig = Rig(start_held=True, **options)
    with closing(recording_to(path, rig)):
        script(rig)
    return rig


def names(episodes):
    return [episode.name for episode in episodes]


def targets(rig, driver):
    return np.array([record.outputs.target for record in rig.records if record.outputs.driver == driver])


def carry(rig, pause=lambda: None):
    """Reach, grasp, lift, carry and release. Returns where the fingers closed and opened."""

    def move(ticks, **twist):
        rig.jog(**twist)
        rig.run(ticks)
        rig.let_go()
        rig.run(4)

    move(50, y=1.0)
    rig.run(22, press=["close"])
    closed = rig.arm.state[:3].copy()
    move(10, z=1.0)
    move(10, x=1.0)
    pause()
    move(20, x=1.0)
    move(10, z=-1.0)
    rig.run(22, press=["open"])
    return closed, rig.arm.state[:3].copy()


def overhead(xyz):
    """`CAMERA` is one metre above (0.5, 0)."""
    x, y, z = xyz
    return pytest.approx([500 + 1000 * (x - 0.5) / (1 - z), 500 - 1000 * y / (1 - z)], abs=2)


def test_successes_are_taken_under_their_own_tasks_and_the_rest_is_named(read, tmp_path, capsys):
    def script(rig):
        trials(rig, "success", "failure", "discarded", None, "failure")
        rig.run(press=[Mark("success")])  # The operator's last word counts.
        rig.run(24, press=["resume"])  # Motion after a verdict belongs to no trial.

    recorded(tmp_path / "run.mcap", script)
    found = read(tmp_path, **RECORDING)
    assert [(e.name, e.labels.instructions[0]) for e in found] == [("run/1", "task 1"), ("run/5", "task 5")]
    said = capsys.readouterr().err
    assert all(text in said for text in ("taken: 2 successful", "1 failed (run/2)", "1 discarded (run/3)"))
    assert '1 unmarked (run/4). To take them, set outcomes = ["success", "unmarked"]' in said
    assert names(read(tmp_path, **RECORDING, outcomes=["success", "unmarked"])) == ["run/1", "run/4", "run/5"]


def test_a_file_with_no_verdict_gives_all_that_was_not_discarded(read, tmp_path, capsys):
    recorded(tmp_path / "run.mcap", lambda rig: trials(rig, None, "discarded", None))
    assert names(read(tmp_path, **RECORDING)) == ["run/1", "run/3"]
    assert "taken: 2 unmarked" in capsys.readouterr().err


def test_a_kill_costs_no_marked_trial_and_needs_no_skip(read, tmp_path):
    for last in ([], [Mark("success")]):
        path = tmp_path / f"{len(last)}.mcap"
        recorded(path, lambda rig, last=last: (trials(rig, "success"), rig.run(24, ["start"]), rig.run(4, last)))
        path.write_bytes(path.read_bytes()[:-20])
    assert names(read(tmp_path, **RECORDING)) == ["0/1", "1/1", "1/2"]
    with pytest.raises(InputError, match=r"episode 0/2: .* is truncated"):
        read(tmp_path, **RECORDING, outcomes=["unmarked"])


@pytest.mark.parametrize(("outcome", "drivers"), [("success", 2), ("failure", 1), ("discarded", 0)])
def test_a_correction_counts_unless_discarded_and_what_it_corrected_never_does(read, tmp_path, outcome, drivers):
    def script(rig):
        rig.run(55, press=[NextTask("reach"), "start"])
        rig.jog(z=1.0)
        rig.run(10)
        rig.let_go()
        rig.run(5)
        rig.run(press=[Mark(outcome)])

    rig = recorded(tmp_path / "run.mcap", script)
    if not drivers:
        with pytest.raises(InputError, match="has no episodes"):
            read(tmp_path, **RECORDING)
        return
    found = read(tmp_path, **RECORDING)
    wanted = [targets(rig, "policy")[:-40], targets(rig, "correction")][-drivers:]
    assert [episode.actions for episode in found] == [pytest.approx(actions) for actions in wanted]


@pytest.mark.parametrize("held", [False, True])
def test_a_taught_carry_is_labelled_from_the_gripper_and_camera_even_if_a_hold_splits_it(read, tmp_path, held):
    places = []

    def script(rig):
        rig.run(2, press=[NextTask("clear the table"), "start"])
        places.extend(carry(rig, lambda: held and (rig.run(press=["hold"]), rig.run(press=["resume"]))))
        rig.run(press=[Mark("success")])

    rig = recorded(tmp_path / "run.mcap", script, has_policy=False, has_agent=False)
    found = read(tmp_path, **RECORDING, objects=[["cup", "tray"]])
    first, last = found[0].labels, found[-1].labels
    assert len(found) == 1 + held and np.vstack([e.actions for e in found]) == pytest.approx(targets(rig, "teaching"))
    assert (first.subtasks[0], first.instructions[0]) == ("pick up the cup", "clear the table")
    assert first.grasp[0] == overhead(places[0]) and [first.place[0], last.place[-1]] == [overhead(places[1])] * 2
    assert last.subtasks[0 if held else -1] == "place the cup on the tray" and np.isnan(last.grasp[-1]).all()
    assert all(len(episode.steps) == len(episode.state) for episode in found)


def test_a_taught_recording_trains_and_exports(train, tmp_path, capsys):
    def script(rig):
        rig.run(2, press=[NextTask("clear the table"), "start"])
        carry(rig)

    recorded(tmp_path / "run.mcap", script, has_policy=False, has_agent=False)
    data = f"data={inline({'sets': [{'path': str(tmp_path / 'run.mcap'), **RECORDING}]})}"
    assert train(tmp_path / "run", data, "train.steps=1") == 0
    assert train(tmp_path / "set", data, "lerobot.max_tokens=0", job="--lerobot") == 0
    assert "frames. The first task is `clear the table`" in capsys.readouterr().err


def test_a_guided_arms_action_is_where_it_went_next(read, tmp_path):
    def script(rig):
        rig.run(10, press=[NextTask("wipe"), "start"])
        for step in range(1, 6):
            rig.arm.state[0] = START[0] + 0.01 * step
            rig.run()
        rig.run(press=[Mark("success")])

    recorded(tmp_path / "run.mcap", script, has_policy=False, has_agent=False, guided=True)
    (found,) = read(tmp_path, **RECORDING)
    assert found.state[:, 0] - START[0] == pytest.approx([0, 0.01, 0.02, 0.03, 0.04, 0.05], abs=1e-6)
    assert found.actions[:, 0] - START[0] == pytest.approx([0.01, 0.02, 0.03, 0.04, 0.05, 0.05], abs=1e-6)


def test_a_version_1_recording_gives_what_it_gave_its_own_release(read):
    found = read(Path(__file__).parents[1] / "recording/version_1_deltas.mcap", format="recording")
    assert [(episode.name, len(episode.state), len(episode.steps)) for episode in found] == [
        ("version_1_deltas/1", 13, 1)
    ]
