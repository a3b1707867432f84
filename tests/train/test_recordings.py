import numpy as np
import pytest

from support.demos import OVERHEAD
from support.rig import Rig, Says
from twoam import Command
from twoam.errors import InputError
from twoam_runtime.control.rules import Pacing
from twoam_runtime.recording import Header
from twoam_runtime.recording.recorder import Recorder
from twoam_runtime.recording.writer import RecordingWriter
from twoam_train import demonstrations
from twoam_train.config import load_config
from twoam_train.data import recordings
from twoam_train.sources import open_data

PICK = Command("pick up the cup", grasp=(100, 200))


def record(path, script, shadow=False, calibration=None, simulated=False, **rig_options):
    """Run the real loop and recorder. `script(rig)` drives the run."""
    rig = Rig(agent=Says(PICK), gain=0.5, **rig_options)
    header = Header(rules=rig.rules, started_ns=0, shadow=shadow, calibration=calibration, simulated=simulated)
    recorder = Recorder(RecordingWriter(path, header), view_hz=0)
    rig.watchers.append(recorder)
    script(rig)
    recorder.close()
    return rig


def two_episodes(rig):
    rig.run(30)
    rig.run(30, press=["reset"])


def test_a_policy_that_only_a_simulator_taught_is_for_simulators(tmp_path):
    def is_for_simulators():
        sets = f"data={{sets=[{{format='recording', path='{tmp_path}'}}]}}"
        return load_config("starter", [sets]).final_contract().simulator_only

    record(tmp_path / "a.mcap", lambda rig: rig.run(5), simulated=True)
    assert is_for_simulators()
    record(tmp_path / "b.mcap", lambda rig: rig.run(5))
    assert not is_for_simulators()


@pytest.mark.parametrize("lockstep", [False, True])
def test_a_recording_teaches_what_the_policy_saw_was_told_and_did(read, tmp_path, lockstep):
    rig = record(tmp_path / "run.mcap", lambda rig: rig.run(60), pacing=Pacing(lockstep=lockstep))
    (found,) = read(tmp_path, format="recording")
    moving = [r.outputs.target for r in rig.records if r.outputs.mode == "moving" and not r.outputs.paused]
    assert found.actions == pytest.approx(np.array(moving)) and len(moving) > 40
    assert len(found.steps) >= 3
    for step in found.steps:
        agent_view, wrist_view = found.read(step)
        (seen,) = (seen for seen, *_ in rig.policy.requests if (seen.agent_view == agent_view).all())
        assert (seen.wrist_view == wrist_view).all() and seen.state == pytest.approx(found.state[step])
        assert (found.labels.subtasks[step], tuple(found.labels.grasp[step])) == (PICK.subtask, PICK.grasp)


def test_a_recordings_own_calibration_places_the_hand(read, tmp_path):
    record(tmp_path / "run.mcap", lambda rig: rig.run(120), calibration=OVERHEAD)
    (found,) = read(tmp_path, format="recording")
    y, z = found.state[-1, 1:3]
    assert found.labels.hand[-1] == pytest.approx([500, 500 - 1000 * y / (1 - z)]) and y > -0.35


def test_frames_are_decoded_once_while_there_is_room_and_give_the_same_samples(tmp_path, monkeypatch):
    record(tmp_path / "run.mcap", two_episodes)
    config = load_config("small", [f"data.sets.0.path={tmp_path}", "data.holdout=0"])
    decoded, read_views = [], recordings.read_views
    monkeypatch.setattr(recordings, "read_views", lambda *place: decoded.append(place) or read_views(*place))

    def draw():
        source = open_data(config.data, config.final_contract()).train
        decoded.clear()
        return source.draw(np.random.default_rng(0), 50).views

    kept = draw()
    assert len(decoded) == len(set(decoded)) < 50
    monkeypatch.setattr(demonstrations, "KEPT_BYTES", 0)
    assert np.array_equal(draw(), kept) and len(decoded) == 50


def test_holds_split_an_episode_and_what_led_to_a_fault_is_left_out(read, tmp_path, capsys):
    def script(rig):
        rig.run(30)
        rig.run(5, press=["hold"])
        rig.run(30, press=["resume"])
        rig.run(30, press=["reset"])
        rig.arm.fault = "reflex"
        rig.run(2)

    record(tmp_path / "run.mcap", script)
    assert [found.name for found in read(tmp_path / "run.mcap", format="recording")] == ["run/1", "run/1"]
    assert "steps of episode run/2, which end in a fault" in capsys.readouterr().err


def test_a_cut_recording_names_its_last_episode(read, tmp_path):
    record(path := tmp_path / "run.mcap", two_episodes)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"episode run/2: .* is truncated.*twoam-replay .*run.mcap --repair"):
        read(path, format="recording")
    assert [found.name for found in read(path, format="recording", skip=["run/2"])] == ["run/1"]


def test_a_shadow_run_is_no_demonstration(read, tmp_path):
    record(tmp_path / "run.mcap", two_episodes, shadow=True)
    with pytest.raises(InputError, match="shadow run"):
        read(tmp_path, format="recording")


def test_a_skip_must_match_an_episode_or_a_whole_file(read, tmp_path):
    record(tmp_path / "run.mcap", two_episodes)
    (tmp_path / "broken.mcap").write_bytes(b"not a recording")
    assert [found.name for found in read(tmp_path, format="recording", skip=["bro*", "run/1"])] == ["run/2"]
    for entry in ("run/3", "run.mcap/2", "run"):
        with pytest.raises(InputError, match=f"`{entry}` matches no episode"):
            read(tmp_path, format="recording", skip=["broken/*", entry])
