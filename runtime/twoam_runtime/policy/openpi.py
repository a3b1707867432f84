"""A policy that an openpi server runs, such as π0.5."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from twoam import images
from twoam.config import convert
from twoam.embodiment import Embodiment, vectors
from twoam.errors import InputError
from twoam.messages import Array, Chunk, Command, Observation, checked_floats
from twoam.spec import Contract, Letterbox
from twoam.wire import keys as key_files
from twoam.wire.address import Address
from twoam.wire.errors import blaming
from twoam_runtime.policy.backend import TIMEOUT_S, Backend
from twoam_runtime.policy.openpi_declaration import Declaration
from twoam_runtime.policy.openpi_link import OpenpiLink
from twoam_runtime.policy.remote import floats
from twoam_runtime.protocols import openpi, packing
from twoam_runtime.protocols.client import Client, cut


class OpenpiPolicy(Backend):
    """`declaration` is a `Declaration` as a table. twoam-serve describes itself, and needs none.

    `keys` is a folder whose `token` is sent as the API key. `urgent` has no effect, as the protocol has no priorities.
    """

    def __init__(
        self,
        address: str,
        *,
        declaration: Mapping[str, Any] | None = None,
        keys: str | Path | None = None,
        timeout_s: float = TIMEOUT_S,
        urgent: bool = False,
    ) -> None:
        declared = None if declaration is None else convert(dict(declaration), Declaration, "[policy.openpi]")
        resolved = None if declared is None else declared.resolve()
        token = None if keys is None else key_files.token(Path(keys).expanduser())
        self._link = link = OpenpiLink(Address.parse(address, "openpi"), token, timeout_s)
        self._declared, self._offer = declared, link.offer
        try:
            self.contract, self._client, self._conventions = _agree(resolved, link.offer, address)
        except InputError:
            self.close()
            raise
        self.bundle_hash = link.offer.bundle_hash if link.offer else ""
        self.description = f"{link.offer.description if link.offer else _stranger(link.metadata)}, at {link.address}"

    def predict(
        self, observation: Observation, command: Command, noise: Array | None = None, pinned: Array | None = None
    ) -> Chunk:
        if pinned is not None and not self.contract.max_pinned:
            raise InputError("this openpi policy takes no pinned actions")
        if noise is not None and self._offer is None:
            raise InputError("an openpi server draws its own noise")
        theirs = self._client.embodiment
        if theirs.mirrored != self.contract.mirrored:  # With `libero_delta`, the caller speaks twoam's conventions.
            observation = theirs.observe(observation.images, observation.state, self.contract.state)
            command = theirs.orient(command)
        request: dict[str, Any] = {"prompt": command.subtask, **command.points}
        if self._offer is None or (self._declared and self.contract.hints.has_hints):
            request = {"prompt": self.contract.hints.text(command)}
        if self._offer is not None:
            request |= {"conventions": self._conventions, "noise": floats("noise", noise)}
            request["pinned"] = floats("pinned", pinned)
        reply = self._link.ask(request | self._inputs(observation))
        with blaming(self._link.address):
            return self._read_chunk(reply)

    def see(self, observation: Observation) -> None:
        """The protocol has no such request."""

    def dropped(self) -> bool:
        return self._link.dropped()

    def close(self) -> None:
        self._link.close()

    def _inputs(self, observation: Observation) -> dict[str, Any]:
        client = self._client
        views = client.embodiment.select(observation.images)
        inputs: dict[str, Any] = {client.key_of(name): self._resized(view) for name, view in views.items()}
        if client.channels_first:
            group = f"{openpi.IMAGES}/"
            inputs = {openpi.IMAGES: {key.removeprefix(group): view.transpose(2, 0, 1) for key, view in inputs.items()}}
        return inputs | cut(observation.state, client.state)

    def _resized(self, view: Array) -> Array:
        declared = self._declared
        if declared is None:
            return view
        if declared.action_space:
            return images.resize(view, declared.image_size)
        return images.letterboxed(view, Letterbox(antialias=True), declared.image_size, "uint8")

    def _read_chunk(self, reply: dict[Any, Any]) -> Chunk:
        horizon, width = self.contract.horizon, self.contract.action_dim
        actions = packing.array(reply, "actions")
        if actions.ndim != 2 or len(actions) < horizon or actions.shape[1] != width:
            raise InputError(
                f"its actions have shape {actions.shape}, and at least {horizon} of {width} numbers were expected. "
                "Check horizon, and embodiment or action_space, under [policy.openpi]"
            )
        actions = checked_floats("its chunk", actions[:horizon].copy(), (horizon, width))
        actions = vectors.convert(actions, self._client.embodiment.action, self.contract.action).astype(actions.dtype)
        return Chunk(actions, _infer_ms(reply), packing.optional_array(reply, "noise") if self._offer else None)


def _agree(
    declared: tuple[Contract, Client] | None, offer: openpi.Offer | None, address: str
) -> tuple[Contract, Client, str | None]:
    """The contract, what the server is sent, and the name that twoam-serve has for those conventions."""
    if offer is None:
        if declared is None:
            raise InputError(
                f"{address} does not say what its actions mean. Declare it in the file that --config names, "
                'as in: [policy.openpi] embodiment = "libero"'
            )
        return *declared, None
    served = offer.contract
    if declared is None:
        return served, openpi.plain_client(served), "twoam"
    contract, client = declared
    contract = replace(  # What twoam-serve knows, no declaration overrules.
        contract,
        noise_width=served.noise_width,
        rate_hz=served.rate_hz,
        frame=served.frame,
        weights=served.weights,
        simulator_only=contract.simulator_only or served.simulator_only,
        takes_hints=contract.takes_hints or served.takes_hints,
    )
    theirs = client.embodiment
    if _vectors(theirs) == _vectors(served):
        return contract, openpi.plain_client(theirs), "twoam"
    for name, known in openpi.CLIENTS.items():
        if _vectors(theirs) == _vectors(known.embodiment):
            return contract, known, name
    raise InputError(
        f"[policy.openpi] declares {vectors.in_words(theirs.action)}, but the policy at {address} has "
        f"{vectors.in_words(served.action)}, or another state. twoam-serve needs no declaration: leave it out"
    )


def _vectors(robot: Embodiment) -> object:
    return robot.state, robot.action, robot.mirrored


def _stranger(metadata: dict[Any, Any]) -> str:
    """Its metadata, often empty, is all that can tell one such server from another."""
    digest = hashlib.sha256(repr(metadata).encode()).hexdigest()[:8]
    return "an openpi policy" + f" with metadata {digest}" * bool(metadata)


def _infer_ms(reply: dict[Any, Any]) -> float:
    for key in ("policy_timing", "server_timing"):
        if isinstance(timing := reply.get(key), dict) and isinstance(timing.get("infer_ms"), int | float):
            return float(timing["infer_ms"])
    return 0.0
