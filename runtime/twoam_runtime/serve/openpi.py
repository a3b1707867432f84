"""The server of openpi's protocol."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

from twoam.errors import InputError
from twoam.spec import Contract
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import openpi, packing
from twoam_runtime.protocols.client import flatten, read_command
from twoam_runtime.serve.adapter import Adapters
from twoam_runtime.serve.websocket import Answer, WebsocketServer


class Conversation:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._adapters = policy, _adapters(policy.contract)

    def greeting(self) -> bytes:
        policy = self._policy
        return openpi.write_offer(openpi.Offer(policy.contract, policy.description, policy.bundle_hash))

    def answer(self, frame: bytes | str) -> Answer:
        try:
            return Answer(packing.pack(self._infer(packing.unpack(frame)), packing.openpi_array))
        except Exception as error:
            return Answer(openpi.REFUSAL * isinstance(error, InputError) + explain(error), then_close=True)

    def _infer(self, message: dict[Any, Any]) -> dict[str, Any]:
        began = time.perf_counter()
        request, conventions = flatten(message, [openpi.IMAGES], "/"), message.get("conventions")
        if not isinstance(conventions, str | None) or conventions not in self._adapters:
            raise InputError(f"`conventions` must be one of: {', '.join(filter(None, self._adapters))}")
        adapter, read = self._adapters[conventions].choose(request), functools.partial(packing.array, request)
        noise, pinned = (packing.optional_array(request, key) for key in ("noise", "pinned"))
        if pinned is not None and not adapter.verbatim:
            raise InputError('`pinned` actions are the policy\'s own, so they need "conventions": "twoam"')
        command = adapter.command(read_command(request.get("prompt"), request))
        chunk = self._policy.predict(adapter.observation(request, read), command, noise, pinned)
        return {
            "actions": adapter.actions(chunk.actions, read),
            "noise": chunk.noise,
            "policy_timing": {"infer_ms": chunk.infer_ms},
            "server_timing": {"infer_ms": 1e3 * (time.perf_counter() - began)},
        }


def _adapters(contract: Contract) -> dict[str | None, Adapters]:
    """By the request's `conventions`."""
    own = [openpi.plain_client(contract), openpi.aloha_client(contract)]
    droid = openpi.DROID.embodiment
    if not contract.drives_robots and (contract.cameras, contract.state_dim) == (droid.cameras, droid.state_dim):
        own.append(dataclasses.replace(openpi.DROID, embodiment=contract))  # Its keys alone, with nothing converted.
    by_place = dict(zip(openpi.LIBERO.cameras, contract.cameras, strict=False))
    borrowed = [dataclasses.replace(own[0], cameras=by_place)] if len(by_place) == len(contract.cameras) else []
    return {
        None: Adapters(contract, [*openpi.CLIENTS.values()], own),
        "twoam": Adapters(contract, [], own + borrowed),
        **{name: Adapters(contract, [client], []) for name, client in openpi.CLIENTS.items()},
    }


def bind(address: str, keys: str | Path | None) -> WebsocketServer:
    return WebsocketServer(address, keys, Conversation, health=("/healthz", "OK\n"))
