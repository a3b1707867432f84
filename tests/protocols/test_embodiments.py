"""Peers' clients for each robot, against policies of that embodiment, of another, and of none."""

import asyncio

import numpy as np
import pytest
from msgspec.structs import asdict

from support.gr00t import call_gr00t
from support.serving import Witness, serving
from twoam import Chunk, Command, embodiment
from twoam.embodiment import Gripper, Joints, Numbers

openpi_client = pytest.importorskip("openpi_client.websocket_client_policy")
vla_eval = pytest.importorskip("vla_eval.connection")
pytestmark = pytest.mark.filterwarnings("ignore:connect.. must be used:DeprecationWarning")

VIEWS = np.random.default_rng(0).integers(0, 256, (3, 12, 20, 3), np.uint8)
STATE = np.random.default_rng(1).normal(size=14).astype(np.float32)
LIBERO, DROID, SO101 = (asdict(embodiment.load(name)) for name in ("libero", "droid", "so101"))
ARMS = tuple(part for arm in ("left", "right") for part in (Joints(count=6, arm=arm), Gripper(arm=arm)))
ALOHA = {"cameras": ("cam_high", "cam_left_wrist", "cam_right_wrist"), "rate_hz": 50, "state": ARMS, "action": ARMS}
LIBERO_REQUEST = {"observation/image": VIEWS[0], "observation/wrist_image": VIEWS[1], "observation/state": STATE[:8]}
DROID_REQUEST = {
    "observation/exterior_image_1_left": VIEWS[0],
    "observation/wrist_image_left": VIEWS[1],
    "observation/joint_position": STATE[:7].astype(float),
    "observation/gripper_position": STATE[7:8].astype(float),
}


class Fixed(Witness):
    """Always the same random chunk."""

    def __init__(self, **contract):
        super().__init__(**contract)
        shape = self.contract.horizon, self.contract.action_dim
        self.actions = np.random.default_rng(2).normal(size=shape).astype(np.float32)

    def predict(self, observation, command, noise=None, pinned=None):
        self.calls.append((observation, command))
        return Chunk(self.actions, 1.0)

    def assert_saw_what_was_sent(self):
        observation, command = self.calls[-1]
        np.testing.assert_equal(observation.images, dict(zip(self.contract.cameras, VIEWS, strict=False)))
        np.testing.assert_array_equal(observation.state, STATE[: self.contract.state_dim])
        assert command == Command("go", grasp=(100, 650))


def undescribed(*cameras):
    return {"cameras": cameras, "state": (Numbers(count=8),), "action": (Numbers(count=8),)}


def ask_openpi(policy, request):
    with serving(policy, "openpi") as address:
        client = openpi_client.WebsocketClientPolicy(address)
        return client.infer(request | {"prompt": "go", "grasp": [100, 650]})["actions"]


def ask_gr00t(address, video, state, text_key="annotation.human.task_description"):
    video, state = ({key: value[None, None] for key, value in group.items()} for group in (video, state))
    data = {
        "observation": {"video": video, "state": state, "language": {text_key: [["go"]]}},
        "options": {"grasp": [100, 650]},
    }
    return {key: values[0] for key, values in call_gr00t(address, {"data": data})[0].items()}


def gr00t_keys(address):
    config = call_gr00t(address, {"endpoint": "get_modality_config"})
    return {group: entry["as_json"]["modality_keys"] for group, entry in config.items()}


@pytest.mark.parametrize(
    ("contract", "sent", "steps"),
    [
        (LIBERO | {"executed": 5}, LIBERO_REQUEST, 16),
        (DROID | {"horizon": 15, "executed": 8}, DROID_REQUEST, 10),
        (DROID, DROID_REQUEST | {"observation/gripper_position": STATE[7]}, 10),
        (undescribed(*DROID["cameras"]), DROID_REQUEST, 10),
        (undescribed("image", "wrist_image"), LIBERO_REQUEST, 16),
        (undescribed("top"), {"observation/top": VIEWS[0], "observation/state": STATE[:8]}, 16),
        ({"cameras": ("image", "wrist_image")}, LIBERO_REQUEST, 16),
        ({}, LIBERO_REQUEST | {"conventions": "twoam"}, 16),
        (
            SO101,
            {"observation/front": VIEWS[0], "observation/wrist_view": VIEWS[1], "observation/state": STATE[:6]},
            16,
        ),
        (ALOHA, {"images": dict(zip(ALOHA["cameras"], np.moveaxis(VIEWS, 3, 1), strict=True)), "state": STATE}, 16),
    ],
    ids="libero droid scalar-gripper raw-droid raw-libero raw real-arm-with-liberos-keys twoam so101 aloha".split(),  # noqa: SIM905
)
def test_openpi_passes_a_bundles_own_vectors_and_pixels_verbatim(contract, sent, steps):
    actions = ask_openpi(policy := Fixed(**contract), sent)
    policy.assert_saw_what_was_sent()
    np.testing.assert_array_equal(actions, policy.actions[:steps])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rate_hz": 30}, "30 Hz, and DROID clients run at 15"),
        ({"simulator_only": True}, "drive hardware"),
        ({"action": (Joints(count=7), Gripper())}, r"take 7 joints \(velocity\).*observation/state"),
        ({"action": (Joints(count=7, mode="velocity"), Gripper())}, "take 7 joints"),
        ({"state": embodiment.POSE_AND_GRIPPER}, "state has a pose"),
        ({"cameras": (*DROID["cameras"], "third")}, "needs the camera `third`"),
    ],
)
def test_a_droid_client_is_refused_a_policy_that_would_move_it_wrongly(changes, cause):
    with pytest.raises(RuntimeError, match=cause):
        ask_openpi(policy := Fixed(**DROID | changes), DROID_REQUEST)
    assert not policy.calls


def test_gr00ts_so101_client_gets_its_own_units_from_any():
    video, state = {"front": VIEWS[0], "wrist": VIEWS[1]}, {"single_arm": STATE[:5], "gripper": np.array([75.0])}
    standard = (Joints(count=5), Gripper())
    with serving(policy := Fixed(rate_hz=30, state=standard, action=standard), "gr00t") as address:
        action = ask_gr00t(address, video, state)
    np.testing.assert_allclose(policy.calls[0][0].state, [*np.radians(STATE[:5]), 0.25], rtol=1e-6)
    np.testing.assert_allclose(action["single_arm"], np.degrees(policy.actions[:, :5]), rtol=1e-6)
    np.testing.assert_allclose(action["gripper"], 100 - 100 * policy.actions[:, 5:], atol=1e-4)

    with serving(policy := Fixed(**SO101), "gr00t") as address:
        action = ask_gr00t(address, video, state | {"gripper": STATE[5:6]})
    policy.assert_saw_what_was_sent()
    np.testing.assert_equal(action, {"single_arm": policy.actions[:, :5], "gripper": policy.actions[:, 5:]})


def test_gr00ts_droid_client_gets_positions_from_velocities():
    with serving(policy := Fixed(**DROID), "gr00t") as address:
        keys = gr00t_keys(address)
        state = {"joint_position": STATE[:7], "gripper_position": STATE[7:8]}
        assert keys["state"] == [*state]
        action = ask_gr00t(address, dict(zip(keys["video"], VIEWS, strict=False)), state, *keys["language"])
    policy.assert_saw_what_was_sent()
    path = STATE[:7] + policy.actions[:, :7].clip(-1, 1).cumsum(axis=0) / 15
    np.testing.assert_allclose(action["joint_position"], path, atol=1e-6)
    np.testing.assert_array_equal(action["gripper_position"], policy.actions[:, 7:] > 0.5)


def test_gr00t_names_any_other_policys_keys_after_its_parts():
    names = ["left_joints", "left_gripper", "right_joints", "right_gripper"]
    with serving(policy := Fixed(**ALOHA), "gr00t") as address:
        keys = gr00t_keys(address)
        state = dict(zip(names, np.split(STATE, [6, 7, 13]), strict=True))
        action = ask_gr00t(address, dict(zip(keys["video"], VIEWS, strict=True)), state, *keys["language"])
    assert keys["state"] == keys["action"] == names
    policy.assert_saw_what_was_sent()
    np.testing.assert_array_equal(np.hstack([action[name] for name in names]), policy.actions)


def play_vla_eval(policy, request, steps):
    async def run(address):
        async with vla_eval.Connection(address, max_retries=1) as connection:
            sent = request | {"task_description": "go", "grasp": [100, 650]}
            return connection.server_info, [(await connection.act(sent))["actions"] for _ in range(steps)]

    with serving(policy, "vla-eval") as address:
        return asyncio.run(run(address))


@pytest.mark.parametrize("state_key", ["states", "state", "joint_state"])
def test_vla_eval_plays_the_executed_actions_of_each_chunk(state_key):
    request = {"images": dict(zip(ALOHA["cameras"], VIEWS, strict=True)), state_key: STATE}
    hello, actions = play_vla_eval(policy := Fixed(**ALOHA, executed=3), request, 7)
    policy.assert_saw_what_was_sent()
    np.testing.assert_array_equal(actions, policy.actions[[0, 1, 2, 0, 1, 2, 0]])
    assert len(policy.calls) == 3 and "action_spec" not in hello


def test_vla_evals_shortest_rotation_vector_reaches_a_libero_policy_as_robosuites():
    from vla_eval.benchmarks.libero.benchmark import _quat_to_axisangle_robosuite
    from vla_eval.rotation import quat_to_axisangle

    quat = np.array([0.96, 0.2, 0, -0.1]) / np.linalg.norm([0.96, 0.2, 0.1])
    sent, trained_on = (
        [0.1, 0, 1, *form(quat), 0.03, -0.02] for form in (quat_to_axisangle, _quat_to_axisangle_robosuite)
    )
    request = {"images": {"agentview": VIEWS[0], "wrist": VIEWS[1]}, "states": np.array(sent)}
    _, (action,) = play_vla_eval(policy := Fixed(**LIBERO), request, 1)
    assert sent[3] < 0 < trained_on[3]
    np.testing.assert_allclose(policy.calls[0][0].state, trained_on, atol=1e-6)
    np.testing.assert_array_equal(policy.calls[0][0].images["image"], VIEWS[0])
    np.testing.assert_array_equal(action, [*policy.actions[0, :6], np.sign(policy.actions[0, 6])])
