"""Joints, several arms and any number of cameras, from demonstrations to a robot."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.cameras import wait_until
from support.demos import CAMERA, CLOSE, POSES, RELEASE, demonstration, joint_demonstration, write_lerobot
from support.rig import Says
from support.toml import inline
from twoam import Observation
from twoam.embodiment import Gripper, Joints
from twoam.errors import InputError
from twoam_model.checkpoint import Checkpoint
from twoam_runtime import Policy
from twoam_runtime.clock import SimulatedClock
from twoam_runtime.control import Rules
from twoam_runtime.control.limits import Limits
from twoam_runtime.recording import Header, Recording
from twoam_runtime.recording.recorder import Recorder
from twoam_runtime.recording.writer import RecordingWriter
from twoam_runtime.robots import fit, ideal
from twoam_runtime.robots.franka.gripper import Gripper as Hand
from twoam_runtime.run.loop import Loop, Peers
from twoam_runtime.workers import InlineWorker
from twoam_train.config import load_config

JOINTS = [{"kind": "joints", "count": 7}, {"kind": "gripper"}]
POSE = [{"kind": "pose"}, {"kind": "gripper"}]
FRANKA = {"format": "lerobot", "embodiment": {"state": JOINTS, "action": JOINTS}, "kinematics": "franka"}
TWO_ARMS = [part | {"arm": arm} for arm in ("left", "right") for part in JOINTS]
THREE = {"top": "agent_view", "left": "wrist_view", "right": "wrist_view"}


def data(path, **data_set):
    return f"data={inline({'sets': [{'path': str(path), **data_set}]})}"


@pytest.fixture(scope="module")
def joints(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("joints"), episodes=[joint_demonstration(0)])


def test_a_frankas_joints_give_labels_and_poses(read, joints):
    demo, poses = joint_demonstration(0), demonstration(0)
    (found,) = read(joints, **FRANKA, camera=CAMERA)
    assert (found.state == demo["state"]).all() and (found.actions == demo["action"]).all()
    assert [(transfer.grasp, transfer.release) for transfer, _ in found.labels.transfers] == [(CLOSE, RELEASE)]
    assert found.labels.grasp[0] == pytest.approx([300, 300], abs=0.1)
    (found,) = read(joints, **FRANKA, contract={"action": POSE})
    for rows, wanted in ((found.state, poses["state"]), (found.actions, poses["action"])):
        assert rows[:, [0, 1, 2, 7]] == pytest.approx(wanted[:, [0, 1, 2, 7]], abs=1e-4)
        assert Rotation.from_quat(rows[:, 3:7]).approx_equal(Rotation.from_quat(wanted[:, 3:7]), 1e-3).all()
    with pytest.raises(InputError, match=r"the policy needs a pose.*Give the set its `kinematics`"):
        read(joints, **FRANKA | {"kinematics": None}, contract={"action": POSE})


def test_droids_velocities_become_absolute_joints_at_its_rate(read, tmp_path):
    demo = joint_demonstration(0)
    path = demo["state"][:1, :7] + 0.1 * (demo["state"][:, :7] - demo["state"][:1, :7])
    velocities = 15 * np.diff(path, axis=0, append=path[-1:])
    demo |= {"state": np.c_[path, demo["state"][:, 7]], "action": np.c_[velocities, demo["action"][:, 7]]}
    (found,) = read(write_lerobot(tmp_path, episodes=[demo], fps=15), format="lerobot", embodiment="droid")
    assert found.window(3, 16)[:, :7] == pytest.approx(path[4:20], abs=1e-6)


@pytest.fixture(scope="module")
def bimanual(train, exported, tmp_path_factory):
    """A bundle trained on two arms and three cameras at 25 Hz, calibrated on its own samples."""
    folder, demo = tmp_path_factory.mktemp("bimanual"), joint_demonstration(0)
    demo |= {key: np.hstack([demo[key], demo[key]]) for key in ("state", "action")}
    root = write_lerobot(folder / "set", episodes=[demo], fps=25, cameras=THREE)
    described = {"cameras": [*THREE], "rate_hz": 25, "state": TWO_ARMS, "action": TWO_ARMS}
    settings = data(root, format="lerobot", embodiment=described), "contract.takes_hints=false"
    assert train(folder, *settings) == 0 and train(folder / "samples.npz", *settings, job="--samples") == 0
    return exported("--ckpt", folder / "model.pt", "--engine", "torch", "--calibrate", folder / "samples.npz")


def test_a_joint_space_policy_runs_on_the_ideal_arm_and_its_recording_trains_again(bimanual, read, train, tmp_path):
    with closing(Policy.load(bimanual, threads=1)) as policy:
        contract = policy.contract
        assert contract.action == tuple(
            p for arm in ("left", "right") for p in (Joints(count=7, arm=arm), Gripper(arm=arm))
        )
        assert (contract.rate_hz, contract.aspect_ratios) == (25, dict.fromkeys(THREE, 64 / 48))
        recording = record_on_ideal_arm(policy, tmp_path / "run.mcap")
    moving = [e.record.outputs.target for e in recording.entries("none") if e.record.outputs.target is not None]
    assert np.shape(moving)[1] == 16 and np.ptp(moving, axis=0).min() > 0

    (found,) = read(recording.path, format="recording")
    assert found.actions == pytest.approx(np.array(moving)[-len(found.actions) :]) and len(found.actions) > 20
    three = found.read(found.steps[0])
    (found,) = read(recording.path, format="recording", contract={"cameras": ["top", "right"]})
    assert np.array_equal(found.read(found.steps[0]), [three[0], three[2]])
    assert train(tmp_path / "again", data(recording.path, format="recording"), "contract.takes_hints=false") == 0
    assert Checkpoint.load(tmp_path / "again/model.pt").spec.contract.embodiment == contract.embodiment
    for asked, refusal in (
        ({"cameras": ["top", "side"]}, "needs one camera called side"),
        ({"cameras": ["left", "top"]}, "points refer to the first camera"),
        ({"action": POSE}, "the policy needs a pose, and run/1 has 7 joints of the left arm"),
    ):
        with pytest.raises(InputError, match=refusal):
            read(recording.path, format="recording", contract=asked)


def record_on_ideal_arm(policy, path):
    clock = SimulatedClock()
    arm = ideal.open_robot({"image_size": [24, 32]}, clock.now)
    fit.fit(arm, policy.contract)
    limits = Limits(joint_speed_rad_s=1e3, joint_acceleration_rad_s2=1e5)  # A barely trained policy would crawl.
    rules = Rules(contract=policy.contract, limits=limits, body=arm.info.body, start_held=False)
    peers = Peers(policy, InlineWorker(clock, 0), Says(), InlineWorker(clock, 0))
    with closing(Recorder(RecordingWriter(path, Header(rules=rules, started_ns=0)), view_hz=0)) as recorder:
        Loop(rules, arm, arm.cameras, peers, clock, "task", watchers=[recorder]).run(lambda _: clock.now() > 1.5)
    return Recording(path)


def test_one_camera_is_enough_and_a_start_takes_on_joints(train, joints, tmp_path):
    one = data(joints, **FRANKA, cameras={"front": "observation.images.agent_view"}, camera=CAMERA)
    assert train(tmp_path, one, "model={start='starter'}", "contract={}", "train.steps=1", "train.batch=2") == 0
    trained = Checkpoint.load(tmp_path / "model.pt")
    contract = trained.spec.contract
    assert (contract.cameras, contract.state, contract.noise_width) == (("front",), (Joints(count=7), Gripper()), 8)
    assert (trained.config.expert.action_dim, trained.config.expert.state_dim) == (8, 8)


def test_cameras_of_mixed_shapes_record_no_aspect_ratio(train, tmp_path, capsys):
    narrow = demonstration(1) | {"wrist_view": demonstration(1)["wrist_view"][:, :, :48]}
    root = write_lerobot(tmp_path / "set", storage="image", episodes=[demonstration(0), narrow])
    assert train(tmp_path, data(root, **POSES, camera=CAMERA), "train.steps=1") == 0
    assert Checkpoint.load(tmp_path / "model.pt").spec.contract.aspect_ratios == {"agent_view": 64 / 48}
    assert "wrist_view is from 1.00 to 1.33 times as wide" in capsys.readouterr().err


def test_only_a_policy_that_saw_nothing_but_libero_is_kept_off_hardware():
    def simulator_only(*sets):
        return load_config("paper-4b", [f"data={inline({'sets': sets})}"]).final_contract().simulator_only

    simulated = [{"path": "a", "format": "libero-mem"}, {"path": "b", **POSES, "layout": "libero"}]
    assert simulator_only(*simulated) and not simulator_only(*simulated, {"path": "c", **POSES})


def test_a_policy_that_was_trained_on_widths_closes_the_frankas_hand_and_opens_it(train, exported, tmp_path):
    demo = {key: value[::6] for key, value in demonstration(0).items()} | {"task": "tidy up"}
    demo |= {key: np.c_[demo[key][:, :7], 0.08 - 0.03 * demo[key][:, 7]] for key in ("state", "action")}
    root = write_lerobot(tmp_path / "set", storage="image", episodes=[demo])
    settings = ("contract.takes_hints=false", "train.steps=80", "train.optimizer=muon")
    assert train(tmp_path, data(root, **POSES | {"gripper": [0.08, 0]}), *settings) == 0

    calls = []
    device = SimpleNamespace(state=SimpleNamespace(width=0.08, max_width=0.08, is_grasped=False))
    device.grasp, device.move = (lambda *_: calls.append("grasp")), (lambda *_: calls.append("open"))
    hand = Hand(device, 40)
    with closing(Policy.load(exported("--ckpt", tmp_path / "model.pt", "--engine", "torch"), threads=1)) as policy:
        pick, place = "pick up the object", "place the object on the target"
        for step, subtask, call in ((1, pick, "grasp"), (6, place, "open")):
            device.state.width = demo["state"][step, 7]
            state = [*demo["state"][step, :7], 1 - device.state.width / 0.08]
            observation = Observation(demo["agent_view"][step], demo["wrist_view"][step], state)
            target = policy.predict(observation, subtask, noise=np.zeros((4, 7), np.float32)).actions[-1, 7]
            assert target == pytest.approx(float(call == "grasp"), abs=0.25)
            hand.want(float(target))
            wait_until(lambda call=call: calls[-1:] == [call])
    del device.state  # This ends the thread that polls it.
