"""Whole runs of policies that are not twoam's own two views and eight numbers."""

import numpy as np
import pytest
from mcap.reader import make_reader

from support import vla
from support.rig import Rig, Scripted
from support.runs import broken_limits, only_recording
from twoam import Command, embodiment
from twoam.embodiment import Gripper, Joints, Pose
from twoam.embodiment.body import Body
from twoam.spec import Contract
from twoam_export.cli import main as export
from twoam_runtime import Policy
from twoam_runtime.cli.replay import main as replay_command
from twoam_runtime.cli.run import main as run
from twoam_runtime.recording import Recording
from twoam_runtime.recording.replay import replay
from twoam_runtime.robots import cameras_of, ideal
from twoam_runtime.robots.fit import fit


def test_the_policy_gets_its_own_vectors_and_mirrored_views_and_the_agent_upright_ones():
    libero = embodiment.load("libero")
    policy = Scripted(lambda _: np.tile([0, 0.04, 0, 0, 0, 0, 1], (16, 1)))
    policy.contract = Contract.of(libero, image_size=(8, 8))
    rig = Rig(policy)
    rig.override = Command("go", grasp=(100, 200))
    rig.run(3)
    (observation, command, _), view = policy.requests[0], rig.agent.views[0]
    np.testing.assert_array_equal(observation.images["image"], view.image[:, ::-1])
    np.testing.assert_allclose(observation.state, [-0.16, -0.45, 1.212, np.pi, 0, 0, 0.04, -0.04], atol=1e-6)
    assert command.grasp == (900, 200) and rig.records[0].outputs.command.grasp == (100, 200)
    np.testing.assert_allclose(rig.arm.sent[-1] - rig.arm.sent[-2], 0.002 * np.eye(8)[1], atol=1e-7)


def test_each_arm_gets_its_own_numbers_whatever_order_the_robot_has():
    left, right = ((Joints(count=2, arm=arm), Gripper(arm=arm)) for arm in ("left", "right"))
    policy = Scripted(lambda _: np.tile([0.001, 0.002, 1, 0.003, 0.004, 0], (16, 1)), state=left, action=left + right)
    rig = Rig(policy, body=Body(state=right + left, target=right[::-1] + left))
    rig.arm.state = np.zeros(6)
    rig.run(3)
    np.testing.assert_allclose(rig.arm.sent[-1], [0, 0.003, 0.004, 0.001, 0.002, 1], atol=1e-7)


@pytest.mark.parametrize("name", ["libero", "droid", "so101"])
def test_the_ideal_arm_takes_on_any_embodiment(name):
    contract, arm = Contract.of(embodiment.load(name), image_size=(8, 8)), ideal.open_robot({}, lambda: 0.0)
    fit(arm, contract)
    images = {camera: source.latest().image for camera, source in cameras_of(arm).items()}
    assert contract.observe(images, arm.read().state, arm.info.body.state).state.shape == (contract.state_dim,)
    assert (Pose() in arm.info.body.target) == (name == "libero") and arm.info.rate_hz == contract.rate_hz


BIMANUAL = """
cameras = ["top", "left_wrist", "right_wrist"]
rate_hz = 25
hints = { grasp = "grasp it at {x} {y}" }
state = [
  { arm = "left", kind = "pose", rotation = "rpy" },
  { arm = "left", kind = "gripper" },
  { arm = "right", kind = "joints", count = 6, unit = "deg" },
  { arm = "right", kind = "gripper" },
]
action = [
  { arm = "left", kind = "pose", mode = "velocity", rotation = "rotvec", scale = [0.1, 0.5] },
  { arm = "left", kind = "gripper", open = -1, closed = 1, binary = true },
  { arm = "right", kind = "joints", count = 6, unit = "deg" },
  { arm = "right", kind = "gripper", open = -1, closed = 1, binary = true },
]
"""


def test_a_bimanual_three_camera_bundle_is_steered_on_the_ideal_arm_and_replays_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cameras = ("right_wrist", "top", "left_wrist")
    slots = ("camera1", "camera2", "camera3")
    saved = vla.lerobot(tmp_path / "saved", "smolvla", cameras=cameras, slots=slots, state_dim=14, action_dim=14)
    (tmp_path / "bimanual.toml").write_text(BIMANUAL)
    assert export([*saved.options, "--embodiment=bimanual.toml", "--engine=onnxruntime", "--device=cpu"]) == 0
    patient = [f"--set=limits.{key}=60" for key in ("tick_gap_s", "chunk_age_s")]  # The machine may be busy.
    arguments = "--robot=ideal --bundle=model.twoam --say=lift --grasp=412,655 --armed --seconds=3 --no-console"
    assert run([*arguments.split(), *patient]) == 0

    recording = Recording(only_recording(tmp_path))
    rules, asked = recording.header.rules, next(recording.predictions())
    expected = saved.actions(asked.observation, "lift grasp it at 412 655", asked.chunk.noise)
    np.testing.assert_allclose(asked.chunk.actions, expected, atol=1e-4)
    targets = np.array([t for entry in recording.entries("none") if (t := entry.record.outputs.target) is not None])
    assert rules.period_s == 0.04 and broken_limits(targets[:, :8], rules.limits, 0.04) == []
    assert np.ptp(targets[:, :3], axis=0).max() > 1e-3 and np.ptp(targets[:, 8:14], axis=0).max() > 1e-3

    with Policy.load("model.twoam") as policy:
        result = replay(recording.entries("exact"), rules, policy)
    assert result.chunks.actions >= 12 and not (result.other_decisions or result.skipped_chunks)
    assert result.targets.max_abs == result.chunks.max_abs == 0
    assert replay_command(["--html=report.html", "--video=run.mp4"]) == 0
    with recording.path.open("rb") as file:
        topics = {channel.topic for channel in make_reader(file).get_summary().channels.values()}
    assert topics >= {"/pose/left", "/chunk/left", *(f"/policy/{name}" for name in cameras)}
