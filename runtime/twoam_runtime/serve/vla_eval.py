"""vla-eval's protocol: a greeting, then episodes in which each observation gets one action."""

import functools
import time
from collections import deque
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from twoam.errors import InputError
from twoam.libero import FINGERS, HAND, LIBERO
from twoam.messages import Array, Command
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import packing
from twoam_runtime.protocols.client import Client, flatten, own_cameras, own_state, read_command
from twoam_runtime.serve.adapter import Adapters
from twoam_runtime.serve.websocket import Answer, WebsocketServer

PROTOCOL_VERSION = 1
LIBERO_CLIENT = Client(
    "LIBERO",
    # Unlike robosuite, it sends the shortest rotation vector, and its LIBERO-Mem benchmark cannot be told otherwise.
    replace(LIBERO, state=(replace(HAND, rotation="rotvec"), FINGERS)),
    {"images/agentview": "image", "images/wrist": "wrist_image"},
    {"states": 8},
)
_STATE_KEYS = ("states", "state", "joint_state")
"""Its benchmarks differ."""


def _specs(**parts: tuple[int, str]) -> dict[str, Any]:
    return {name: {"name": name, "dims": dims, "format": form} for name, (dims, form) in parts.items()}


_HELLO = {
    "harness_version": f"twoam {version('twoam')}",
    "protocol_version": PROTOCOL_VERSION,
    "model_server": "twoam",
    "capabilities": {},
    "observation_params": {"send_wrist_image": True, "send_state": True},  # The harness passes these to its benchmark.
}
_LIBERO_SPECS = {  # The harness warns if its benchmark has other conventions.
    "action_spec": _specs(position=(3, "delta_xyz"), rotation=(3, "axis_angle"), gripper=(1, "binary_close_positive")),
    "observation_spec": _specs(
        agentview=(0, "rgb_hwc_uint8"),
        wrist=(0, "rgb_hwc_uint8"),
        state=(8, "eef_pos3_axisangle3_gripper2"),
        language=(0, "language"),
    ),
}


class Conversation:
    """The client takes one action a step, so the rest of a chunk waits here."""

    def __init__(self, policy: Policy) -> None:
        self._policy, contract = policy, policy.contract
        cameras = own_cameras(contract, "images/")
        own = [Client("its own", contract, cameras, own_state(contract, key)) for key in _STATE_KEYS]
        self._adapters = Adapters(contract, [LIBERO_CLIENT], own)
        self._adapter = self._adapters.preferred
        self._plan: deque[Array] = deque()
        self._command: Command | None = None

    def greeting(self) -> None:
        """The client speaks first."""

    def answer(self, frame: bytes | str) -> Answer:
        seq = 0
        try:
            message = packing.unpack(frame)
            seq = number if isinstance(number := message.get("seq"), int) else 0
            kind, payload = packing.field(message, "type"), packing.field(message, "payload")
            if kind == "observation":
                return _reply("action", {"actions": self._act(payload)}, seq)
            if kind == "hello":
                specs = _LIBERO_SPECS if self._adapters.preferred.client is LIBERO_CLIENT else {}
                return _reply("hello", _hello(payload) | specs, seq)
            if kind not in ("episode_start", "episode_end", "error"):
                raise InputError(f"unknown message type {kind!r}")
            self._plan.clear()
            return Answer()
        except Exception as error:
            self._plan.clear()
            return _reply("error", {"error": explain(error)}, seq)

    def _act(self, payload: Any) -> Array:
        if not isinstance(payload, dict):
            raise InputError(f"an observation must be a map, not {type(payload).__name__}")
        request = flatten(payload, ["images"], "/")
        read = functools.partial(packing.array, request)
        command = read_command(request.get("task_description"), request)
        if command != self._command or not self._plan:
            adapter = self._adapter = self._adapters.choose(request)
            chunk = self._policy.predict(adapter.observation(request, read), adapter.command(command))
            self._plan, self._command = deque(chunk.actions[: self._policy.contract.executed]), command
        return self._adapter.actions(self._plan.popleft()[None], read)[0]


def _hello(payload: Any) -> dict[str, Any]:
    if (theirs := packing.field(payload, "protocol_version")) != PROTOCOL_VERSION:
        raise InputError(f"the client speaks version {theirs!r} of vla-eval's protocol, and twoam {PROTOCOL_VERSION}")
    return _HELLO


def _reply(kind: str, payload: dict[str, Any], seq: int) -> Answer:
    message = {"type": kind, "payload": payload, "seq": seq, "timestamp": time.time()}
    return Answer(packing.pack(message, packing.vla_eval_array))


def bind(address: str, keys: str | Path | None) -> WebsocketServer:
    return WebsocketServer(address, keys, Conversation, health=("/health", '{"status": "ok"}\n'))
