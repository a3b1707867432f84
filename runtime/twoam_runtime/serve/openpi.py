"""The server of openpi's protocol."""

import time
from pathlib import Path
from typing import Any

import msgspec

from twoam.errors import InputError
from twoam.messages import Observation
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import libero, packing
from twoam_runtime.protocols.openpi import IMAGE, REFUSAL, STATE, WRIST_IMAGE, Offer
from twoam_runtime.serve.websocket import Answer, WebsocketServer


class Conversation:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def greeting(self) -> bytes:
        offer = Offer(self._policy.contract, self._policy.description, self._policy.bundle_hash)
        return msgspec.msgpack.encode({"twoam": offer})

    def answer(self, frame: bytes | str) -> Answer:
        try:
            return Answer(packing.pack(self._infer(packing.unpack(frame)), packing.openpi_array))
        except Exception as error:
            return Answer(REFUSAL * isinstance(error, InputError) + explain(error), then_close=True)

    def _infer(self, request: dict[Any, Any]) -> dict[str, Any]:
        began = time.perf_counter()
        policy, conventions = self._policy, request.get("conventions", "libero")
        inputs = [packing.array(request, key) for key in (IMAGE, WRIST_IMAGE, STATE)]
        command = libero.read_command(request.get("prompt"), request)
        noise = packing.optional_array(request, "noise")
        if conventions == "twoam":
            chunk = policy.predict(Observation(*inputs), command, noise, packing.optional_array(request, "pinned"))
            actions = chunk.actions
        elif conventions == "libero":
            libero.check_fit(policy.contract)
            observation = libero.read_observation(*inputs)
            chunk = policy.predict(observation, libero.mirror(command), noise)
            actions = libero.write_actions(chunk.actions, observation.state, policy.contract)
        else:
            raise InputError("`conventions` must be libero or twoam")
        return {
            "actions": actions,
            "noise": chunk.noise,
            "policy_timing": {"infer_ms": chunk.infer_ms},
            "server_timing": {"infer_ms": 1e3 * (time.perf_counter() - began)},
        }


def bind(address: str, keys: str | Path | None) -> WebsocketServer:
    return WebsocketServer(address, keys, Conversation, health=("/healthz", "OK\n"))
