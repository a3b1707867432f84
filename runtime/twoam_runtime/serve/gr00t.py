"""Isaac-GR00T's protocol: named endpoints behind a ZeroMQ REQ socket, with the keys of its LIBERO embodiment."""

import hmac
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from twoam.errors import InputError
from twoam.messages import Array
from twoam.wire import keys as key_files
from twoam.wire.address import Address
from twoam.wire.router import Router
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import libero, packing

MAX_BATCH = 32
VIEWS = ("image", "wrist_image")
AXES = ("x", "y", "z", "roll", "pitch", "yaw", "gripper")
"""Despite the names, the three angles are a rotation vector."""
LANGUAGE = "annotation.human.action.task_description"


class Gr00tServer:
    def __init__(self, address: str, keys: str | Path | None) -> None:
        parsed = Address.parse(address, "tcp")
        folder = key_files.require(parsed, keys)
        self._token = key_files.token(folder) if folder else None
        self._router = Router(_resolved(parsed))
        self.address, self.stop, self.close = str(self._router.address), self._router.stop, self._router.close

    def serve(self, policy: Policy, ready: Callable[[], None] = lambda: None) -> None:
        libero.check_fit(policy.contract)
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
        keys = {"video": VIEWS, "state": AXES, "action": AXES, "language": [LANGUAGE]}
        steps = {"action": list(range(policy.contract.horizon))}
        markers = {"__ModalityConfig_class__": True, "__ModalityConfig__": True}  # N1.6's, and its successors'.
        configs = {name: {"delta_indices": steps.get(name, [0]), "modality_keys": keys[name]} for name in keys}
        return packing.pack({name: {**markers, "as_json": config} for name, config in configs.items()})
    if endpoint == "ping":
        return packing.pack({"status": "ok", "message": "Server is running"})
    if endpoint == "reset":
        return packing.pack({})  # The policy keeps nothing.
    raise InputError(f"the endpoint {endpoint!r} is not served. Use get_action, get_modality_config, ping or reset")


def _get_action(policy: Policy, observation: Any, options: Any) -> bytes:
    if not isinstance(observation, dict) or not isinstance(options, dict | None):
        raise InputError("`observation` and `options` must be maps")
    # GR00T's policies take {video: {image}}. Its simulators send {video.image}, and expect {action.x} back.
    nested = "video" in observation
    flat = _flatten(observation) if nested else observation
    views = [_latest(flat, f"video.{name}", rank=5) for name in VIEWS]
    axes = [_latest(flat, f"state.{name}", rank=3) for name in AXES]
    texts = packing.field(flat, LANGUAGE)
    if not isinstance(texts, list) or any(len(part) != len(texts) for part in views + axes):
        raise InputError("the views, the state and the list of descriptions must have one batch size")
    chunks = []
    for agent_view, wrist_view, state, text in zip(*views, np.concatenate(axes, axis=1), texts, strict=True):
        seen = libero.read_observation(agent_view, wrist_view, state)
        command = libero.read_command(text[-1] if text and isinstance(text, list) else text, options or {})
        chunk = policy.predict(seen, libero.mirror(command))
        chunks.append(libero.write_actions(chunk.actions, seen.state, policy.contract))
    actions = np.stack(chunks)
    actions[..., -1] = actions[..., -1] < 0  # GR00T's gripper is 1 when open and 0 when closed.
    action = {name if nested else f"action.{name}": actions[..., [axis]] for axis, name in enumerate(AXES)}
    sent_npy = "as_npy" in flat["video.image"]
    return packing.pack([action, {}], packing.npy_array if sent_npy else packing.msgpack_numpy_array)


def _flatten(observation: dict[Any, Any]) -> dict[str, Any]:
    flat = {LANGUAGE: packing.field(packing.field(observation, "language"), LANGUAGE)}
    for group, names in (("video", VIEWS), ("state", AXES)):
        flat |= {f"{group}.{name}": packing.field(packing.field(observation, group), name) for name in names}
    return flat


def _latest(observation: dict[Any, Any], key: str, rank: int) -> Array:
    """The last time step of an array [batch, time, …]."""
    values = packing.array(observation, key)
    if values.ndim != rank or not values.size or len(values) > MAX_BATCH:
        raise InputError(f"`{key}` needs {rank} dimensions (batch ≤ {MAX_BATCH}, time, …), not {values.shape}")
    return values[:, -1]
