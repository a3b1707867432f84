"""vla-eval's protocol: a greeting, then episodes in which each observation gets one action."""

import time
from collections import deque
from importlib.metadata import version
from pathlib import Path
from typing import Any

from twoam.errors import InputError
from twoam.messages import Array, Command
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import libero, packing
from twoam_runtime.serve.websocket import Answer, WebsocketServer

PROTOCOL_VERSION = 1


def _specs(**parts: tuple[int, str]) -> dict[str, Any]:
    return {name: {"name": name, "dims": dims, "format": form} for name, (dims, form) in parts.items()}


_HELLO = {
    "harness_version": f"twoam {version('twoam')}",
    "protocol_version": PROTOCOL_VERSION,
    "model_server": "twoam",
    "capabilities": {},
    # The harness passes these to its benchmark, and warns if the benchmark's conventions are not the ones below.
    "observation_params": {"send_wrist_image": True, "send_state": True},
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
        libero.check_fit(policy.contract)
        self._policy = policy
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
                return _reply("hello", _hello(payload), seq)
            if kind not in ("episode_start", "episode_end", "error"):
                raise InputError(f"unknown message type {kind!r}")
            self._plan.clear()
            return Answer()
        except Exception as error:
            self._plan.clear()
            return _reply("error", {"error": explain(error)}, seq)

    def _act(self, payload: Any) -> Array:
        images = packing.field(payload, "images")
        state = packing.array(payload, "states")
        command = libero.mirror(libero.read_command(payload.get("task_description"), payload))
        if command != self._command or not self._plan:
            views = packing.array(images, "agentview"), packing.array(images, "wrist")
            chunk = self._policy.predict(libero.read_observation(*views, state), command)
            self._plan, self._command = deque(chunk.actions), command
        return libero.write_actions(self._plan.popleft()[None], libero.read_state(state), self._policy.contract)[0]


def _hello(payload: Any) -> dict[str, Any]:
    if (theirs := packing.field(payload, "protocol_version")) != PROTOCOL_VERSION:
        raise InputError(f"the client speaks version {theirs!r} of vla-eval's protocol, and twoam {PROTOCOL_VERSION}")
    return _HELLO


def _reply(kind: str, payload: dict[str, Any], seq: int) -> Answer:
    message = {"type": kind, "payload": payload, "seq": seq, "timestamp": time.time()}
    return Answer(packing.pack(message, packing.vla_eval_array))


def bind(address: str, keys: str | Path | None) -> WebsocketServer:
    return WebsocketServer(address, keys, Conversation, health=("/health", '{"status": "ok"}\n'))
