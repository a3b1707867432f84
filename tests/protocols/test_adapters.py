"""Each peer's client against its adapter. All are sent one scene in LIBERO's conventions."""

import asyncio
import http.client
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from support.gr00t import MSGPACK_NUMPY, NPY, call_gr00t
from support.serving import PATIENCE_S, Witness, random_observation, serving
from twoam import Command
from twoam.embodiment import Numbers
from twoam.libero import BINARY_DELTAS
from twoam.wire import keys as key_files
from twoam.wire.eviction import MAX_CLIENTS, SENIOR_CLIENTS
from twoam.wire.frames import MAX_MESSAGE_BYTES

openpi_client = pytest.importorskip("openpi_client.websocket_client_policy")
vla_eval = pytest.importorskip("vla_eval.connection")
pytestmark = pytest.mark.filterwarnings("ignore:connect.. must be used:DeprecationWarning")

UPRIGHT = random_observation()
AGENT, WRIST = (np.ascontiguousarray(view[::-1][::-1, ::-1]) for view in (UPRIGHT.agent_view, UPRIGHT.wrist_view))
"""robosuite renders upside down, and the clients turn that half a turn."""
ROTATION = np.array([3.2, 0.1, -0.3])
STATE = np.array([-0.2, 0.1, 1.2, *ROTATION, 0.03, -0.03])
AXES = ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
OPENPI_REQUEST = {"observation/image": AGENT, "observation/wrist_image": WRIST, "observation/state": STATE}
VLA_EVAL_REQUEST = {"images": {"agentview": AGENT, "wrist": WRIST}, "states": STATE, "task_description": "pick it up"}


def ask_openpi(address, token=None, **hints):
    client = openpi_client.WebsocketClientPolicy(address, api_key=token)
    reply = client.infer(OPENPI_REQUEST | hints | {"prompt": "pick it up"})
    assert reply["policy_timing"]["infer_ms"] == 1.5
    return reply["actions"]


def ask_vla_eval(address, token=None, **hints):
    async def run():
        url = address.replace("//", f"//twoam:{token}@") if token else address
        async with vla_eval.Connection(url, max_retries=1) as connection:
            await connection.start_episode({})
            return np.array([(await connection.act(VLA_EVAL_REQUEST | hints))["actions"] for _ in range(16)])

    return asyncio.run(run())


def gr00t_observation(batch=1):
    def batched(array):
        return np.stack([array[None]] * batch)

    return {
        "video": {"image": batched(AGENT), "wrist_image": batched(WRIST)},
        "state": dict(zip(AXES, map(batched, np.split(STATE.astype(np.float32), range(1, 7))), strict=True)),
        "language": {"annotation.human.action.task_description": [["pick it up"]] * batch},
    }


def ask_gr00t(address, token=None, codec=MSGPACK_NUMPY, **hints):
    data = {"observation": gr00t_observation(), "options": hints or None}
    action, _ = call_gr00t(address, {"endpoint": "get_action", "data": data, "api_token": token}, codec)
    actions = np.concatenate([action[name][0] for name in AXES], axis=1)
    actions[:, 6] = -np.sign(2 * actions[:, 6] - 1)  # As its LIBERO environment does.
    return actions


CLIENTS = pytest.mark.parametrize(
    ("protocol", "ask"),
    [
        ("openpi", ask_openpi),
        ("vla-eval", ask_vla_eval),
        ("gr00t", ask_gr00t),
        ("gr00t", lambda *arguments, **hints: ask_gr00t(*arguments, codec=NPY, **hints)),
    ],
    ids=["openpi", "vla-eval", "gr00t-msgpack-numpy", "gr00t-npy"],
)
WEBSOCKETS = pytest.mark.parametrize("protocol", ["openpi", "vla-eval"])


@CLIENTS
@pytest.mark.parametrize("space", [{}, {"action": BINARY_DELTAS, "simulator_only": True}], ids=["absolute", "delta"])
def test_images_state_hints_and_actions_are_converted_at_the_edge(protocol, ask, space):
    policy = Witness(**space)
    with serving(policy, protocol) as address:
        actions = ask(address, grasp=[100, 650], place=np.array([700.0, 20.0]))
    ((observation, command, *_),) = policy.calls
    np.testing.assert_array_equal(observation.agent_view, UPRIGHT.agent_view)
    np.testing.assert_array_equal(observation.wrist_view, UPRIGHT.wrist_view)
    np.testing.assert_allclose(observation.state[[0, 1, 2, 7]], [0.46, 0.1, 0.288, 0.25], atol=1e-6)
    assert Rotation.from_quat(observation.state[3:7]).approx_equal(Rotation.from_rotvec(ROTATION), 1e-6)
    assert command == Command("pick it up", grasp=(900, 650), place=(300, 20))
    np.testing.assert_allclose(actions[0, :6], [0.2, 0, -0.4, 0, 0, 0], atol=1e-5)
    assert actions[:, 6].tolist() == [-1] * 2 + [1] * 14


@CLIENTS
def test_a_bad_request_is_explained_and_serving_goes_on(protocol, ask):
    with serving(Witness(), protocol) as address:
        with pytest.raises(RuntimeError, match="out of range"):
            ask(address, grasp=[1500, 2])
        assert ask(address).shape == (16, 7)


@CLIENTS
def test_with_keys_only_the_token_gets_in(protocol, ask, tmp_path):
    key_files.create(tmp_path / "keys")
    policy = Witness()
    with serving(policy, protocol, keys=tmp_path / "keys") as address:
        for wrong in (None, "x" * 43):
            with pytest.raises((InvalidStatus, ConnectionError, RuntimeError), match=r"401|unreachable|Unauthorized"):
                ask(address, wrong)
        assert not policy.calls
        assert ask(address, (tmp_path / "keys" / "token").read_text().strip()).shape == (16, 7)


@CLIENTS
@pytest.mark.parametrize(("contract", "cause"), [({"action": (Numbers(count=8),)}, "raw"), ({"rate_hz": 30}, "30 Hz")])
def test_a_policy_that_cannot_act_as_libero_expects_refuses_its_client(protocol, ask, contract, cause):
    with serving(policy := Witness(**contract), protocol) as address, pytest.raises(RuntimeError, match=cause):
        ask(address)
    assert not policy.calls


@pytest.mark.parametrize(("protocol", "path"), [("openpi", "/healthz"), ("vla-eval", "/health")])
def test_the_health_check_answers_and_a_web_page_is_refused(protocol, path):
    with serving(Witness(), protocol) as address:
        probe = http.client.HTTPConnection(address.removeprefix("ws://"), timeout=PATIENCE_S)
        probe.request("GET", path)
        assert probe.getresponse().status == 200
        for origin in ("https://example.invalid", "null", address.replace("ws", "http")):
            with pytest.raises(InvalidStatus, match="403"), connect(address, origin=origin):
                pass


@contextmanager
def hangs_up(address):
    with connect(address) as websocket, pytest.raises(ConnectionClosed):
        yield websocket
        while True:
            assert b"twoam" in websocket.recv(PATIENCE_S)  # Nothing but openpi's metadata.


@WEBSOCKETS
def test_websockets_keep_the_limits_on_size_fragments_and_clients(protocol):
    with serving(Witness(), protocol) as address, ExitStack() as stack:
        with hangs_up(address) as websocket:
            websocket.send(bytes(MAX_MESSAGE_BYTES + 1))
        with hangs_up(address) as websocket:
            websocket.send([b""] * 2000)
        for _ in range(SENIOR_CLIENTS):
            stack.enter_context(connect(address, close_timeout=0))
        with hangs_up(address):
            for _ in range(MAX_CLIENTS - SENIOR_CLIENTS):
                stack.enter_context(connect(address, close_timeout=0))
        assert {"openpi": ask_openpi, "vla-eval": ask_vla_eval}[protocol](address).shape == (16, 7)


def test_openpi_names_a_missing_key():
    with (
        serving(Witness(), "openpi") as address,
        pytest.raises(RuntimeError, match=r"`observation/image` is missing.*cam_high"),
    ):
        openpi_client.WebsocketClientPolicy(address).infer({"cam_high": AGENT})


def test_vla_eval_plans_again_when_the_chunk_ends_or_the_command_or_episode_changes():
    async def run(address):
        async with vla_eval.Connection(address) as connection:
            counts = []
            for hints in [{}] * 3 + [{"move": [1, 2]}] * 2:
                await connection.act(VLA_EVAL_REQUEST | hints)
                counts.append(len(policy.calls))
                if len(counts) == 4:
                    await connection.start_episode({})
            assert counts == [1, 1, 2, 3, 4]
            # The target stays where it was planned, so the step towards it shrinks as the arm gets there.
            nearer = VLA_EVAL_REQUEST | hints | {"states": STATE + np.eye(8)[0] * 0.01}
            np.testing.assert_allclose((await connection.act(nearer))["actions"][:3], [0, 0, -0.4], atol=1e-5)
            await connection.send(vla_eval.MessageType.HELLO, {"protocol_version": 2})
            assert "version 2" in (await connection.recv(timeout=PATIENCE_S)).payload["error"]

    with serving(policy := Witness(horizon=2), "vla-eval") as address:
        asyncio.run(run(address))


def test_gr00t_takes_batches_in_its_simulators_flat_form_and_cannot_be_killed():
    nested = gr00t_observation(batch=3)
    flat = {f"{group}.{name}": value for group in ("video", "state") for name, value in nested[group].items()}
    flat["annotation.human.action.task_description"] = ("one", "two", "three")
    with serving(policy := Witness(), "gr00t") as address:
        with pytest.raises(RuntimeError, match="not served"):
            call_gr00t(address, {"endpoint": "kill"})
        assert call_gr00t(address, {"endpoint": "ping"})["status"] == "ok"
        assert call_gr00t(address, {"endpoint": "reset", "data": {"options": None}}) == {}
        config = call_gr00t(address, {"endpoint": "get_modality_config"})["action"]
        assert config["__ModalityConfig__"] and config["__ModalityConfig_class__"]
        assert config["as_json"] == {"delta_indices": list(range(16)), "modality_keys": AXES}
        action, _ = call_gr00t(address, {"endpoint": "get_action", "data": {"observation": flat}})
        flat["video.image"] = np.array([None])
        with pytest.raises(RuntimeError, match="object"):
            call_gr00t(address, {"endpoint": "get_action", "data": {"observation": flat}})
    assert {key: value.shape for key, value in action.items()} == {f"action.{name}": (3, 16, 1) for name in AXES}
    assert [call[1].subtask for call in policy.calls] == ["one", "two", "three"]
