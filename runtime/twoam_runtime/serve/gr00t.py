"""Isaac-GR00T's protocol: named endpoints behind a ZeroMQ REQ socket."""

import dataclasses
import hmac
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from twoam import embodiment
from twoam.embodiment import Gripper, Joints, Parts
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS, LIBERO
from twoam.messages import Array
from twoam.spec import Contract
from twoam.wire import keys as key_files
from twoam.wire.address import Address
from twoam.wire.router import Router
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import packing
from twoam_runtime.protocols.client import Client, Widths, cut, flatten, own_cameras, read_command
from twoam_runtime.serve.adapter import Adapters

MAX_BATCH = 32
_TEXT = "annotation.human.task_description"
_AXES = dict.fromkeys(["x", "y", "z", "roll", "pitch", "yaw"], 1)
"""Despite the names, the three angles are a rotation vector."""
_DROID, _SO101 = {"joint_position": 7, "gripper_position": 1}, {"single_arm": 5, "gripper": 1}


def _client(name: str, robot: embodiment.Embodiment, state: Widths, action: Widths, text: str = _TEXT) -> Client:
    cameras = {f"video.{camera}": camera for camera in robot.cameras}
    return Client(name, robot, cameras, {f"state.{key}": width for key, width in state.items()}, action, text)


CLIENTS = (
    _client(
        "LIBERO",
        replace(LIBERO, action=BINARY_DELTAS),
        _AXES | {"gripper": 2},
        _AXES | {"gripper": 1},
        "annotation.human.action.task_description",
    ),
    _client("DROID", replace(embodiment.load("droid"), action=(Joints(count=7), Gripper(binary=True))), _DROID, _DROID),
    _client("SO-101", embodiment.load("so101"), _SO101, _SO101),
)


class Gr00tServer:
    def __init__(self, address: str, keys: str | Path | None) -> None:
        parsed = Address.parse(address, "tcp")
        folder = key_files.require(parsed, keys)
        self._token = key_files.token(folder) if folder else None
        self._router = Router(_resolved(parsed))
        self.address, self.stop, self.close = str(self._router.address), self._router.stop, self._router.close

    def serve(self, policy: Policy, ready: Callable[[], None] = lambda: None) -> None:
        ready()
        for request in self._router:
            self._router.reply(request, *answer(policy, request.body, self._token))


bind = Gr00tServer


def _resolved(address: Address) -> Address:
    """ZeroMQ binds to no host name."""
    try:
        return address if address.is_ipv6 else address._replace(host=socket.gethostbyname(address.host))
    except OSError as error:
        raise address.bind_error(str(error.strerror)) from None


def answer(policy: Policy, frame: bytes | memoryview, token: str | None = None) -> tuple[bytes, bool]:
    """The reply, and whether it is an error."""
    try:
        request = packing.unpack(frame)
        if token and not hmac.compare_digest(str(request.get("api_token")).encode(), token.encode()):
            raise InputError("Unauthorized: pass the token from the server's key folder as api_token")
        return _call(policy, request.get("endpoint", "get_action"), request.get("data")), False
    except Exception as error:
        return packing.pack({"error": explain(error)}), True


def _call(policy: Policy, endpoint: object, data: Any) -> bytes:
    if endpoint == "get_action":
        return _get_action(policy, packing.field(data, "observation"), data.get("options"))
    if endpoint == "get_modality_config":
        adapter = _adapters(policy.contract).preferred
        keys: dict[str, list[str]] = {"video": [], "state": [], "action": [*adapter.client.action]}
        for group, _, name in (key.partition(".") for key in [*adapter.keys(), f"language.{adapter.client.text}"]):
            keys.setdefault(group, []).append(name)
        steps = {"action": list(range(policy.contract.horizon))}
        markers = {"__ModalityConfig_class__": True, "__ModalityConfig__": True}  # N1.6's, and its successors'.
        configs = {name: {"delta_indices": steps.get(name, [0]), "modality_keys": keys[name]} for name in keys}
        return packing.pack({name: {**markers, "as_json": config} for name, config in configs.items()})
    if endpoint == "ping":
        return packing.pack({"status": "ok", "message": "Server is running"})
    if endpoint == "reset":
        return packing.pack({})  # The policy keeps nothing.
    raise InputError(f"the endpoint {endpoint!r} is not served. Use get_action, get_modality_config, ping or reset")


def _adapters(contract: Contract) -> Adapters:
    own = _client("its own", contract, _by_part(contract.state), _by_part(contract.action))
    return Adapters(contract, CLIENTS, [dataclasses.replace(own, cameras=own_cameras(contract, "video."))])


def _by_part(parts: Parts) -> Widths:
    """Keys such as `pose` and `left_joints`. A second part of the same kind is `pose_2`."""
    kinds = ["_".join(filter(None, (part.arm, type(part).__name__.lower()))) for part in parts]
    counts = (kinds[:index].count(kind) for index, kind in enumerate(kinds))
    names = (f"{kind}_{count + 1}" if count else kind for kind, count in zip(kinds, counts, strict=True))
    return {name: part.width for name, part in zip(names, parts, strict=True)}


def _get_action(policy: Policy, observation: Any, options: Any) -> bytes:
    if not isinstance(observation, dict) or not isinstance(options, dict | None):
        raise InputError("`observation` and `options` must be maps")
    # GR00T's policies take {video: {image}}. Its simulators send {video.image}, and expect {action.x} back.
    nested = "video" in observation
    flat = flatten(observation, ("video", "state", "language"), ".")
    adapter = _adapters(policy.contract).choose(flat)
    client, keys = adapter.client, adapter.keys(flat)
    batches = {key: _latest(flat, key, rank=5 if key in client.cameras else 3) for key in keys}
    texts = packing.field(flat, f"language.{client.text}" if nested else client.text)
    if not isinstance(texts, list) or any(len(batch) != len(texts) for batch in batches.values()):
        raise InputError("the views, the state and the list of descriptions must have one batch size")
    chunks = []
    for index, text in enumerate(texts):
        sample = {key: batch[index] for key, batch in batches.items()}
        command = read_command(text[-1] if text and isinstance(text, list) else text, options or {})
        chunk = policy.predict(adapter.observation(sample, sample.__getitem__), adapter.command(command))
        chunks.append(adapter.actions(chunk.actions, sample.__getitem__))
    action = {key if nested else f"action.{key}": part for key, part in cut(np.stack(chunks), client.action).items()}
    sent_npy = "as_npy" in flat[keys[0]]
    return packing.pack([action, {}], packing.npy_array if sent_npy else packing.msgpack_numpy_array)


def _latest(observation: dict[Any, Any], key: str, rank: int) -> Array:
    """The last time step of an array [batch, time, …]."""
    values = packing.array(observation, key)
    if values.ndim != rank or not values.size or len(values) > MAX_BATCH:
        raise InputError(f"`{key}` needs {rank} dimensions (batch ≤ {MAX_BATCH}, time, …), not {values.shape}")
    return values[:, -1]
