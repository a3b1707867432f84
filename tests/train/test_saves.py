"""What each save leaves and reports: earlier checkpoints, and the error on held-out episodes."""

import shutil

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.demos import CAMERA, POSES, demonstration, joint_demonstration, write_lerobot
from support.toml import inline
from twoam.embodiment import Gripper, Joints, Pose
from twoam.kinematics import Chain
from twoam_model.checkpoint import Checkpoint
from twoam_model.sources import open_checkpoint
from twoam_train.holdout import action_errors
from twoam_train.objective import Objective

STEADY = "train.decay_fraction=0"
JOINTS = [{"kind": "joints", "count": 7}, {"kind": "gripper"}]


def assert_same(file, other):
    torch.testing.assert_close(Checkpoint.load(file).weights, Checkpoint.load(other).weights, atol=0, rtol=0)


def kept(run):
    return sorted(file.stem for file in run.glob("earlier/*"))


def curve(run, name):
    return [point.value for point in EventAccumulator(str(run / "logs")).Reload().Scalars(name)]


def held_out(root, episode, **data_set):
    """Two equal episodes, so that it does not matter which is held out."""
    write_lerobot(root, storage="image", episodes=[episode, episode])
    return f"data={inline({'sets': [{'path': str(root), 'camera': CAMERA, **data_set}], 'holdout': 0.5})}"


def test_the_newest_earlier_saves_are_kept_under_their_steps(train, tmp_path):
    run, short = tmp_path / "run", tmp_path / "short"
    assert train(run, STEADY, "train.steps=5", "train.save_every=1") == 0
    assert kept(run) == ["step-000000002", "step-000000003", "step-000000004"]
    assert train(short, STEADY, "train.steps=3") == 0 and not kept(short)
    assert_same(run / "earlier/step-000000003.pt", short / "model.pt")
    assert open_checkpoint(str(run)).weights  # The folder still names one checkpoint.

    # A finished run's model is kept when it is extended, and a file that the user has renamed is never removed.
    (run / "earlier/step-000000002.pt").rename(run / "earlier/step-000000002-best.pt")
    finished = (run / "model.pt").read_bytes()
    assert train(run, STEADY, "train.steps=6", "train.keep=1") == 0
    assert kept(run) == ["step-000000002-best", "step-000000005"]
    assert (run / "earlier/step-000000005.pt").read_bytes() == finished


def test_the_disk_must_have_room_for_the_checkpoints_that_will_be_kept(train, tmp_path, monkeypatch, capsys):
    assert train(tmp_path / "sized") == 0
    save_bytes = sum(file.stat().st_size for file in (tmp_path / "sized").rglob("*.pt"))
    model_bytes, usage = (tmp_path / "sized/model.pt").stat().st_size, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2 * save_bytes + model_bytes))
    capsys.readouterr()
    assert train(tmp_path / "run", "train.save_every=1") == 1
    said = capsys.readouterr().err
    assert "lower train.keep" in said and "step 1/" not in said
    assert train(tmp_path / "run", "train.save_every=1", "train.keep=1") == 0


def test_measuring_changes_no_weight_and_is_of_the_weights_that_are_saved(train, tmp_path):
    settings = (held_out(tmp_path / "set", demonstration(0), **POSES), "train.ema=0.9", "train.batch=2")
    assert train(tmp_path / "often", *settings, "train.save_every=2") == 0
    assert train(tmp_path / "once", *settings) == 0
    assert_same(tmp_path / "often/model.pt", tmp_path / "once/model.pt")
    start = f"model.start={tmp_path}/once/model.pt"
    assert train(tmp_path / "still", *settings, start, "train.ema=0", "train.lr=0", "train.steps=1") == 0
    assert curve(tmp_path / "still", "holdout_position_mm") == curve(tmp_path / "once", "holdout_position_mm")


def test_a_joint_policy_that_is_one_degree_off_at_the_base_is_told_so_in_millimetres(train, tmp_path, monkeypatch):
    demo = joint_demonstration(0)
    demo["action"][:, :7] = demo["state"][:, :7] = demo["state"][0, :7]  # The hand stays 0.5 m from the first axis.
    described = {"rate_hz": 20, "state": JOINTS, "action": JOINTS}
    data = held_out(tmp_path / "set", demo, format="lerobot", embodiment=described, kinematics="franka")
    offset = torch.eye(8)[0] * np.radians(1) / 0.005  # That is the least scale of a joint, which a still one has.
    monkeypatch.setattr(Objective, "predict", lambda _, batch: batch.actions + offset)
    assert train(tmp_path / "run", data, "train.steps=1", "train.batch=2") == 0
    wanted = {"position_mm": 500 * np.radians(1), "rotation_deg": 1, "joint_deg": 1, "gripper_flips": 0}
    assert {name: curve(tmp_path / "run", f"holdout_{name}")[0] for name in wanted} == pytest.approx(wanted, rel=1e-3)


def test_errors_are_in_standard_units_whatever_the_policys_own():
    parts = (
        Pose(arm="a", unit="cm", rotation="rotvec"),
        Gripper(arm="a", open=9),
        Joints(arm="b", count=1, unit="deg"),
    )
    a, b = np.array([[[0.0, 0, 0, 0, 0, 0, 9, 0]]]), np.array([[[3.0, 4, 0, 0, 0, 0, 1, 60]]])
    assert action_errors(a, b, parts, {})["position_mm"] == pytest.approx([50])
    lever = Chain(((0, 0, 0, 0),), tool=(0.2, 0, 0, 0, 0, 0, 1))
    errors = action_errors(a, b, parts, {"b": lever})
    assert errors["position_mm"] == pytest.approx([50, 200]) and errors["gripper_flips"].all()
