"""The server of openpi's protocol."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from twoam.errors import InputError
from twoam.messages import Array, Chunk
from twoam.spec import Contract
from twoam.wire.server import explain
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import openpi, packing
from twoam_runtime.protocols.client import flatten, read_command
from twoam_runtime.serve.adapter import Adapter, Adapters
from twoam_runtime.serve.episode import Episode, ServedAgent, read_instruction
from twoam_runtime.serve.websocket import Answer, WebsocketServer

Table = dict[Any, Any]


class Conversation:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._adapters = policy, _adapters(policy.contract)

    def greeting(self) -> bytes:
        return openpi.write_offer(self._offer())

    def answer(self, frame: bytes | str) -> Answer:
        try:
            return Answer(packing.pack(self._infer(packing.unpack(frame)), packing.openpi_array))
        except Exception as error:
            return Answer(openpi.REFUSAL * isinstance(error, InputError) + explain(error), then_close=True)

    def _offer(self) -> openpi.Offer:
        return openpi.Offer(self._policy.contract, self._policy.description, self._policy.bundle_hash)

    def _infer(self, message: Table) -> Table:
        began = time.perf_counter()
        request, conventions = flatten(message, [openpi.IMAGES], "/"), message.get("conventions")
        if conventions is None and _is_the_papers(request):
            conventions = "2am"
        if not isinstance(conventions, str | None) or conventions not in self._adapters:
            raise InputError(f"`conventions` must be one of: {', '.join(filter(None, self._adapters))}")
        adapter = self._adapters[conventions].choose(request)
        noise, pinned = (packing.optional_array(request, key) for key in ("noise", "pinned"))
        reply = self._act(adapter, request, noise, pinned)
        return reply | {"server_timing": {"infer_ms": 1e3 * (time.perf_counter() - began)}}

    def _act(self, adapter: Adapter, request: Table, noise: Array | None, pinned: Array | None) -> Table:
        if pinned is not None and not adapter.verbatim:
            raise InputError('`pinned` actions are the policy\'s own, so they need "conventions": "twoam"')
        command = adapter.command(read_command(request.get("prompt"), request))
        read = functools.partial(packing.array, request)
        chunk = self._policy.predict(adapter.observation(request, read), command, noise, pinned)
        return {"actions": adapter.actions(chunk.actions, read), **_about(chunk)}


class AgentConversation(Conversation):
    """The prompt is the whole task. No message marks an episode, so one lasts until a request shows another."""

    def __init__(self, agent: ServedAgent, policy: Policy) -> None:
        super().__init__(policy)
        self._agent = agent
        self._episode: Episode | None = None
        self._mark: object = None

    def _offer(self) -> openpi.Offer:
        """With no hash, as the bundle alone no longer decides the actions."""
        contract = replace(self._policy.contract, takes_hints=False, max_pinned=0)
        return openpi.Offer(contract, f"{self._policy.description}, under the {self._agent.name} Agent", "")

    def _act(self, adapter: Adapter, request: Table, noise: Array | None, pinned: Array | None) -> Table:
        if pinned is not None:
            raise InputError("a server with an Agent takes no `pinned` actions")
        instruction, read = read_instruction(request.get("prompt"), request), functools.partial(packing.array, request)
        episode, mark = self._episode, request.get("episode")
        if (
            episode is None
            or (episode.adapter, episode.instruction, self._mark) != (adapter, instruction, mark)
            or (mark is None and episode.arm.was_reset(read))
        ):
            episode = self._episode = Episode(self._agent, self._policy, adapter, instruction)
            self._mark = mark
        episode.measure(read, episode.executed)
        chunk = episode.plan(request, read, noise)
        actions = episode.actions(chunk.actions if chunk else None, read, self._policy.contract.horizon)
        return {"actions": actions, "agent": episode.status, **(_about(chunk) if chunk else {})}


def _about(chunk: Chunk) -> Table:
    return {"noise": chunk.noise, "policy_timing": {"infer_ms": chunk.infer_ms}}


def _is_the_papers(request: Table) -> bool:
    """That evaluator has LIBERO's keys, a longer state, and a second key for it."""
    state = packing.optional_array(request, "observation/state") if "observation.state" in request else None
    return state is not None and state.size == openpi.PAPER.embodiment.state_dim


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
        "2am": Adapters(contract, [openpi.PAPER], own),
    }


def bind(address: str, keys: str | Path | None, agent: ServedAgent | None = None) -> WebsocketServer:
    conversation = functools.partial(AgentConversation, agent) if agent else Conversation
    return WebsocketServer(address, keys, conversation, ("/healthz", "OK\n"), side_by_side=bool(agent))
