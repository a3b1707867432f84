"""Policy.connect("openpi://…"), against twoam-serve and against a server that uses openpi's own codec."""

import threading

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.serving import PATIENCE_S, Witness, random_observation, serving
from support.stranger import stranger
from twoam import Command, Observation, embodiment
from twoam.errors import InputError
from twoam.libero import HAND
from twoam.wire import RemoteError, Unreachable, VersionError
from twoam.wire import keys as key_files
from twoam_runtime import Policy

image_tools = pytest.importorskip("openpi_client.image_tools")

SCENE = random_observation()
COMMAND = Command("pick up the {x} bowl", grasp=(100, 650), move=(500, 500))
LIBERO = {"action_space": "libero_delta", "image_size": [12, 20]}


def chunk_of(value):
    actions = np.full((12, 7), value, float)
    actions[:, 6] = np.linspace(-1, 1, 12)
    return {"actions": actions, "policy_timing": {"infer_ms": 70}}


def test_a_libero_policy_gets_its_own_conventions_and_the_declared_wording():
    heard = []
    declaration = LIBERO | {"hints": {"grasp": "at x={x}, y={y}"}, "point_range": 200, "separator": ", "}
    with (
        stranger(lambda r: heard.append(r) or chunk_of(0.5)) as url,
        Policy.connect(url, declaration=declaration) as policy,
    ):
        chunk = policy.predict(SCENE, COMMAND)
        with pytest.raises(InputError, match="no wording"):
            policy.predict(SCENE, Command(place=(1, 2)))
    (request,) = heard
    assert request.pop("prompt") == "pick up the {x} bowl, at x=180, y=130"
    np.testing.assert_array_equal(request.pop("observation/image"), np.fliplr(SCENE.agent_view))
    np.testing.assert_array_equal(request.pop("observation/wrist_image"), np.fliplr(SCENE.wrist_view))
    np.testing.assert_allclose(
        request.pop("observation/state"), [-0.26, -0.1, 1.212, np.pi, 0, 0, 0.03, -0.03], atol=1e-6
    )
    assert not request
    assert (policy.contract.horizon, policy.contract.takes_hints, chunk.infer_ms) == (10, True, 70)
    assert chunk.actions.tolist() == [[0.5] * 6 + [is_open] for is_open in [1] * 6 + [0] * 4]


def test_the_states_rotation_vector_does_not_jump_where_the_hand_points_down():
    for angle in np.linspace(2.5, 3.8, 14):
        rotation = angle * np.array([0.96, 0.28, 0])
        for sign in (1, -1):
            state = np.array([0, 0, 0, *sign * Rotation.from_rotvec(rotation).as_quat(), 0])
            np.testing.assert_allclose(HAND.encode(state[:7])[3:6], rotation, atol=1e-9)


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        (None, "does not say what its actions mean"),
        ({"action_space": "joints"}, "action_space"),
        ({}, "either embodiment"),
        (LIBERO | {"embodiment": "libero"}, "either embodiment"),
        ({"embodiment": "driod"}, "Did you mean `droid`"),
        ({"embodiment": "droid", "executed": 11}, "11 actions cannot be executed of a chunk of 10"),
        ({"embodiment": "droid", "image_key": "observation/joint_position"}, "the same key"),
        (LIBERO | {"hint": {}}, "Did you mean `hints`"),
        (LIBERO | {"hints": {"grasp": "at {X}"}}, "hints"),
    ],
)
def test_nothing_is_guessed_about_a_strangers_policy(declaration, cause):
    with stranger(None) as url, pytest.raises(InputError, match=cause):
        Policy.connect(url, declaration=declaration)


def test_an_error_is_reported_a_late_reply_is_dropped_and_the_next_call_works():
    late = threading.Event()

    def infer(request):
        if request["prompt"] == "slow":
            late.wait(PATIENCE_S)
        return (
            "Traceback:\n  frames\nKeyError: 'state'\n"
            if request["prompt"] == "fail"
            else chunk_of(len(request["prompt"]))
        )

    with stranger(infer) as url, Policy.connect(url, declaration=LIBERO, timeout_s=2) as policy:
        assert not policy.contract.takes_hints
        with pytest.raises(RemoteError, match=r"failed: KeyError: 'state'$"):
            policy.predict(SCENE, Command("fail"))
        with pytest.raises(Unreachable, match="did not answer"):
            policy.predict(SCENE, Command("slow"))
        late.set()
        assert policy.predict(SCENE, Command("go")).actions[0, 0] == 2


def test_twoam_serve_needs_no_declaration_and_loses_nothing(tmp_path):
    key_files.create(keys := tmp_path / "keys")
    served, noise, pinned = Witness(max_pinned=4, weights="starter"), np.full((16, 7), 0.5), np.ones((2, 8))
    with serving(served, "openpi", keys=keys) as address:
        url = address.replace("ws", "openpi")
        with pytest.raises(Unreachable, match="refused the token"):
            Policy.connect(url)
        with Policy.connect(url, keys=keys) as policy:
            chunk = policy.predict(SCENE, COMMAND, noise, pinned)
        with Policy.connect(url, keys=keys, declaration=LIBERO) as declared:
            declared.predict(SCENE, COMMAND)
    assert policy.contract == served.contract and declared.contract.weights == "starter"
    for observation, command, *_ in served.calls:
        np.testing.assert_array_equal(observation.agent_view, SCENE.agent_view)
        np.testing.assert_allclose(observation.state, SCENE.state, atol=1e-6)
        assert command == COMMAND
    np.testing.assert_array_equal(served.calls[0][3], pinned)
    np.testing.assert_array_equal(chunk.noise, noise)
    np.testing.assert_array_equal(chunk.actions, served.predict(SCENE, COMMAND).actions)


def test_a_droid_server_gets_what_openpis_own_client_would_send():
    front, wrist = np.random.default_rng(0).integers(0, 256, (2, 180, 320, 3), np.uint8)
    heard, state, actions = [], np.arange(8, dtype=np.float32), np.random.default_rng(1).normal(size=(15, 8))
    declaration = {"embodiment": "DROID", "hints": {"grasp": "at ({x}, {y})"}}
    with (
        stranger(lambda request: heard.append(request) or {"actions": actions}) as url,
        Policy.connect(url, declaration=declaration) as policy,
    ):
        chunk = policy.predict(Observation(images={"wrist_view": wrist, "agent_view": front}, state=state), COMMAND)
    expected = {
        "observation/exterior_image_1_left": image_tools.resize_with_pad(front, 224, 224),
        "observation/wrist_image_left": image_tools.resize_with_pad(wrist, 224, 224),
        "observation/joint_position": state[:7],
        "observation/gripper_position": state[7:],
        "prompt": "pick up the {x} bowl at (100, 650)",
    }
    np.testing.assert_equal(heard, [expected])
    np.testing.assert_array_equal(chunk.actions, actions[:10].astype(np.float32))
    contract = policy.contract
    assert (contract.rate_hz, contract.executed, contract.action) == (15, 8, embodiment.load("droid").action)


@pytest.mark.parametrize("first", ["cam_high", "top"])
def test_a_file_declares_any_other_robot_and_alohas_cameras_bring_its_keys(first, tmp_path):
    parts = '[{kind = "joints", count = 6, arm = "left"}, {kind = "joints", count = 6, arm = "right"}]'
    (file := tmp_path / "two.toml").write_text(
        f'cameras = ["{first}", "b", "c"]\nrate_hz = 50\nstate = {parts}\naction = {parts}\n'
        'hints = {move = "to {x} {y}", point_range = 10}'
    )
    heard, views = (
        [],
        dict(zip([first, "b", "c"], np.random.default_rng(0).integers(0, 256, (3, 4, 6, 3), np.uint8), strict=True)),
    )
    declaration = {"embodiment": str(file), "image_size": [4, 6], "executed": 3}
    with (
        stranger(lambda request: heard.append(request) or {"actions": np.ones((50, 12))}) as url,
        Policy.connect(url, declaration=declaration) as policy,
    ):
        policy.predict(Observation(images=views, state=np.arange(12)), COMMAND)
    expected = {f"observation/{name}": value for name, value in (views | {"state": np.arange(12)}).items()}
    if first == "cam_high":
        expected = {"images": {name: np.moveaxis(view, 2, 0) for name, view in views.items()}, "state": np.arange(12)}
    np.testing.assert_equal(heard, [expected | {"prompt": "pick up the {x} bowl to 5 5"}])
    assert (policy.contract.rate_hz, policy.contract.executed) == (50, 3)


def test_a_declared_embodiment_must_be_one_that_twoam_serve_can_give():
    with serving(served := Witness(), "openpi") as address:
        url = address.replace("ws", "openpi")
        with pytest.raises(InputError, match="needs no declaration"):
            Policy.connect(url, declaration={"embodiment": "so101"})
        with Policy.connect(url, declaration={"embodiment": "libero", "image_size": [12, 20]}) as policy:
            chunk = policy.predict(policy.contract.observe(SCENE.images, SCENE.state, served.contract.state), "go")
    np.testing.assert_array_equal(served.calls[0][0].agent_view, SCENE.agent_view)
    np.testing.assert_allclose(chunk.actions[0], [0.2, 0, -0.4, 0, 0, 0, -1], atol=1e-5)


def test_a_server_of_another_release_is_named_as_such():
    offer = {"contract": {"image_size": [8, 8], "action_space": "absolute_pose"}, "description": "", "bundle_hash": ""}
    with stranger(None, {"twoam": offer}) as url, pytest.raises(VersionError, match="Install the same twoam on both"):
        Policy.connect(url)
