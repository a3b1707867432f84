"""What stands between a peer's client and a policy. It converts part by part, and only what differs."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from twoam.embodiment import Embodiment, Gripper, Part, vectors
from twoam.errors import InputError
from twoam.libero import DELTA
from twoam.messages import Array, Command, Observation
from twoam.spec import Contract
from twoam_runtime.protocols import libero_controller
from twoam_runtime.protocols.client import Client


class Adapter:
    def __init__(self, client: Client, contract: Contract) -> None:
        self.client, self._theirs, self._ours = client, client.embodiment, contract
        self._mirrors = self._theirs.mirrored != contract.mirrored
        self._cameras = {
            ours: theirs
            for ours in contract.cameras
            for theirs in self._theirs.cameras
            if _names(contract, ours) & _names(self._theirs, theirs)
        }
        self.verbatim = (self._theirs.state, self._theirs.action) == (contract.state, contract.action)
        """The client's vectors are the policy's own."""
        self.misfit = self._misfit()
        """Why this client cannot use this policy, if it cannot."""

    def keys(self, sent: Collection[str] = ()) -> list[str]:
        """What a request must hold. A camera that the policy does not look through may be left out."""
        cameras = self._theirs.cameras if self.misfit else self._cameras.values()
        return [*(self.client.key_of(camera, sent) for camera in cameras), *self.client.state]

    def observation(self, sent: Collection[str], read: Callable[[str], Array]) -> Observation:
        """`read` gives the array under one of the keys that were `sent`."""
        keys = {ours: self.client.key_of(theirs, sent) for ours, theirs in self._cameras.items()}
        images = {camera: self.client.read_image(key, read(key)) for camera, key in keys.items()}
        images = {camera: image[:, ::-1] if self._mirrors else image for camera, image in images.items()}
        state = self.client.read_state(read)
        pieces = (self._measure(state, part) for part in self._ours.state)
        return Observation(images=images, state=state if self.verbatim else vectors.join([state[:0], *pieces]))

    def command(self, command: Command) -> Command:
        mirrored = self._ours if self._ours.mirrored else self._theirs
        return mirrored.orient(command) if self._mirrors else command

    def actions(self, actions: Array, read: Callable[[str], Array]) -> Array:
        """The policy's actions [steps, width] for a client that plays them from the state that `read` gives."""
        actions = actions[: self.client.steps]
        if self.verbatim:
            return actions
        state = self.client.read_state(read)
        return vectors.join([self._act(part, actions, state) for part in self._theirs.action]).astype(np.float32)

    def _measure(self, state: Array, part: Part) -> Array:
        parts = self._theirs.state
        if part in parts:
            return state[dict(vectors.spans(parts))[part]]
        standard = vectors.convert(state, parts, vectors.standard((part,)))
        return part.encode(standard.clip(0, 1) if isinstance(part, Gripper) else standard)

    def _act(self, part: Part, actions: Array, state: Array) -> Array:
        given, span = next(found for found in vectors.spans(self._ours.action) if found[0].standard == part.standard)
        values = actions[:, span]
        if given.mode == "absolute":
            targets = given.decode(values)
        elif given == part:
            return values
        else:
            start = self._measure(state, part.standard)
            targets = vectors.targets(values, (given,), start, 1 / self._ours.rate_hz)  # type: ignore[arg-type]
        if part == DELTA:
            return libero_controller.inputs_for(targets, self._measure(state, part.standard))
        return part.encode(targets)

    def _misfit(self) -> str | None:
        theirs, ours, words = self._theirs, self._ours, vectors.in_words
        clients = f"{self.client.name} clients"
        if not (self.verbatim or ours.drives_robots):
            return (
                f"this bundle's actions are raw, so they cannot be given to {clients}. "
                "Export it with the --embodiment, or for StarVLA the --conventions, that it was trained with"
            )
        if not math.isclose(ours.rate_hz, theirs.rate_hz):
            return f"this policy acts at {ours.rate_hz:g} Hz, and {clients} run at {theirs.rate_hz:g} Hz"
        if ours.simulator_only and not theirs.simulator_only:
            return f"this policy's actions suit a simulator's controller, and {clients} drive hardware"
        fitting = sum(_gives(given, wanted) for given in ours.action for wanted in theirs.action)
        if not fitting == len(ours.action) == len(theirs.action):
            return f"this policy gives {words(ours.action)}, and {clients} take {words(theirs.action)}"
        if unmeasured := [part for part in ours.state if vectors.source(theirs.state, part) is None]:
            return f"this policy's state has {words(unmeasured)}, and {clients} send {words(theirs.state)}"
        if unseen := [camera for camera in ours.cameras if camera not in self._cameras]:
            return f"this policy needs the camera `{unseen[0]}`, and {clients} have {', '.join(theirs.cameras)}"
        return None


class Adapters:
    """A policy's adapters in one protocol. The keys of a request say which client sent it."""

    def __init__(self, contract: Contract, known: Sequence[Client], own: Sequence[Client]) -> None:
        """`own` are the protocol's ways to send the policy's own vectors, under its own cameras' names."""
        peers, direct = ([Adapter(client, contract) for client in clients] for clients in (known, own))
        # LIBERO's keys are often borrowed for a real arm, whose images and state must not be converted as LIBERO's.
        borrowed = [
            peer
            for peer in peers
            if peer.client.embodiment.simulator_only > contract.simulator_only
            and any(adapter.keys() == peer.keys() for adapter in direct)
        ]
        self._all = sorted([*peers, *direct], key=lambda adapter: (bool(adapter.misfit), adapter in borrowed))
        self._direct = direct
        self.preferred = self._all[0]
        """What a client that asks is told to send."""

    def choose(self, sent: Collection[str]) -> Adapter:
        def missing(adapter: Adapter) -> list[str]:
            return [key for key in adapter.keys(sent) if key not in sent]

        nearest = min(self._all, key=lambda adapter: len(missing(adapter)) / len(adapter.keys()))
        if lacking := missing(nearest):
            came = ", ".join(map(str, sent))[:300] or "none"
            wanted = ", ".join((self.preferred if nearest.misfit else nearest).keys())
            raise InputError(f"`{lacking[0]}` is missing. Send {wanted}. The keys that came are: {came}")
        if nearest.misfit:
            own = "".join(f". For its own vectors, send {', '.join(adapter.keys())}" for adapter in self._direct[:1])
            raise InputError(nearest.misfit + own)
        return nearest


def _names(embodiment: Embodiment, camera: str) -> set[str]:
    return {camera, *(alias for alias, meant in embodiment.aliases.items() if meant == camera)}


def _gives(given: Part, wanted: Part) -> bool:
    """A delta gives nothing else: where it leads depends on how the robot has followed the ones before."""
    is_path = given.mode != "delta" and given.standard == wanted.standard
    return given == wanted or (is_path and (wanted.mode == "absolute" or wanted == DELTA))
