"""vla-eval's protocol: a greeting, then episodes in which each observation gets one action."""

import dataclasses
import functools
import re
import time
from collections import deque
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from twoam.errors import InputError
from twoam.libero import FINGERS, GRIP_SITE_RAD, HAND, LIBERO
from twoam.messages import Command
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import packing
from twoam_runtime.protocols.client import Client, flatten, own_cameras, own_state, read_command
from twoam_runtime.serve.adapter import Adapter, Adapters
from twoam_runtime.serve.episode import Episode, Reader, ServedAgent, read_instruction
from twoam_runtime.serve.websocket import Answer, WebsocketServer

PROTOCOL_VERSION = 1
LIBERO_CLIENT = Client(
    "LIBERO",
    # Unlike robosuite, it sends the shortest rotation vector, and its LIBERO-Mem benchmark cannot be told otherwise.
    replace(LIBERO, state=(replace(HAND, rotation="rotvec"), FINGERS)),
    {"images/agentview": "image", "images/wrist": "wrist_image"},
    {"states": 8},
)
_GOAL = replace(HAND, rotation="rotvec", tool_rad=GRIP_SITE_RAD)
ABSOLUTE_CLIENT = dataclasses.replace(
    LIBERO_CLIENT,
    name="absolute LIBERO",
    embodiment=replace(LIBERO_CLIENT.embodiment, action=(_GOAL, LIBERO.action[1])),
)
"""The same benchmark with its `absolute_action`."""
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
        self._absolute = Adapters(contract, [ABSOLUTE_CLIENT], [])
        self._adapter = self._adapters.preferred
        self._plan: deque[Any] = deque()
        """For each step, the policy's action as a chunk of one, or None where the arm is to stay."""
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
                if not isinstance(payload, dict):
                    raise InputError(f"an observation must be a map, not {type(payload).__name__}")
                request = flatten(payload, ["images"], "/")
                return _reply("action", self._act(request, functools.partial(packing.array, request)), seq)
            if kind == "hello":
                specs = _LIBERO_SPECS if self._adapters.preferred.client is LIBERO_CLIENT else {}
                return _reply("hello", _hello(payload) | specs, seq)
            if kind not in ("episode_start", "episode_end", "error"):
                raise InputError(f"unknown message type {kind!r}")
            self._begin(payload if kind == "episode_start" else None)
            return Answer()
        except Exception as error:
            self._plan.clear()
            return _reply("error", {"error": explain(error)}, seq)

    def _begin(self, payload: Any) -> None:
        """An episode begins, or with None, ends."""
        self._plan.clear()

    def _choose(self, request: dict[Any, Any]) -> Adapter:
        return (self._absolute if request.get("absolute_action") is True else self._adapters).choose(request)

    def _act(self, request: dict[Any, Any], read: Reader) -> dict[str, Any]:
        command = read_command(request.get("task_description"), request)
        if command != self._command or not self._plan:
            adapter = self._adapter = self._choose(request)
            chunk = self._policy.predict(adapter.observation(request, read), adapter.command(command))
            self._plan, self._command = deque(chunk.actions[: self._policy.contract.executed, None]), command
        return {"actions": self._adapter.actions(self._plan.popleft(), read)[0]}


class AgentConversation(Conversation):
    """The text is the whole task. Images are read only on the first step of a chunk."""

    def __init__(self, agent: ServedAgent, policy: Policy) -> None:
        super().__init__(policy)
        self._agent = agent
        self._begin(None)

    def _begin(self, payload: Any) -> None:
        super()._begin(payload)
        task = payload.get("task") if isinstance(payload, dict) else None
        self._has_begun = payload is not None
        self._is_numbered = isinstance(task, dict) and task.get("suite") == "libero_mem"
        self._episode: Episode | None = None

    def _act(self, request: dict[Any, Any], read: Reader) -> dict[str, Any]:
        if not self._has_begun:  # Its client reconnects by itself, and a new Agent would count from 0 in mid-task.
            raise InputError("no episode has begun on this connection, so the Agent has no memory. Send episode_start")
        episode, instruction = self._episode, read_instruction(request.get("task_description"), request)
        if self._is_numbered:  # LIBERO takes a task's text from its file's name, and these begin with a number.
            instruction = re.sub(r"^\d+ ", "", instruction)
        if episode is None or episode.instruction != instruction:
            episode = self._episode = Episode(self._agent, self._policy, self._choose(request), instruction)
            self._plan.clear()
        episode.measure(read, ticks=1)
        if not self._plan:
            chunk = episode.plan(request, read)
            self._plan = deque(chunk.actions[: episode.executed, None] if chunk else [None] * episode.executed)
        return {"actions": episode.actions(self._plan.popleft(), read, steps=1)[0], "agent": episode.status}


def _hello(payload: Any) -> dict[str, Any]:
    if (theirs := packing.field(payload, "protocol_version")) != PROTOCOL_VERSION:
        raise InputError(f"the client speaks version {theirs!r} of vla-eval's protocol, and twoam {PROTOCOL_VERSION}")
    return _HELLO


def _reply(kind: str, payload: dict[str, Any], seq: int) -> Answer:
    message = {"type": kind, "payload": payload, "seq": seq, "timestamp": time.time()}
    return Answer(packing.pack(message, packing.vla_eval_array))


def bind(address: str, keys: str | Path | None, agent: ServedAgent | None = None) -> WebsocketServer:
    conversation = functools.partial(AgentConversation, agent) if agent else Conversation
    return WebsocketServer(address, keys, conversation, ("/health", '{"status": "ok"}\n'), side_by_side=bool(agent))
