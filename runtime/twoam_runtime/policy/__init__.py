"""One interface to the Action Model, wherever it runs."""

from pathlib import Path
from typing import Any

from twoam.embodiment import vectors
from twoam.errors import InputError
from twoam.messages import Array, Chunk, Command, Observation
from twoam.spec import Contract
from twoam_runtime.policy.backend import Backend


class Policy:
    """Turns an observation and a command into a chunk of actions, and keeps nothing between calls."""

    contract: Contract
    description: str
    """The engine, device and precision, in words."""
    bundle_hash: str

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.contract, self.description, self.bundle_hash = backend.contract, backend.description, backend.bundle_hash

    @staticmethod
    def load(bundle: str | Path, engine: str = "auto", threads: int | None = None) -> "Policy":
        """Run a bundle in this process. It is verified and warm when this returns."""
        from twoam_runtime.policy.local import LocalPolicy

        return Policy(LocalPolicy(bundle, engine, threads))

    @staticmethod
    def connect(address: str, **options: Any) -> "Policy":
        """Use the policy that `twoam-serve` offers at `address`, or an openpi server's at `openpi://HOST:PORT`.

        The options are those of `RemotePolicy` and `OpenpiPolicy`.
        """
        if address.strip().lower().startswith("openpi"):
            from twoam_runtime.policy.openpi import OpenpiPolicy

            return Policy(OpenpiPolicy(address, **options))
        from twoam_runtime.policy.remote import RemotePolicy

        return Policy(RemotePolicy(address, **options))

    def predict(
        self, observation: Observation, command: Command | str, noise: Array | None = None, pinned: Array | None = None
    ) -> Chunk:
        """The observation and the actions are as `contract` describes them. Text is a command with no points.

        `noise` is drawn afresh unless given. `pinned` is up to `contract.max_pinned` actions to start with.
        """
        command = command if isinstance(command, Command) else Command(command)
        return self._backend.predict(self._checked(observation), command, noise, pinned)

    def see(self, observation: Observation) -> None:
        """Process the views before the command is known. A `predict` on the same views is then faster, and equal."""
        self._backend.see(self._checked(observation))

    def dropped(self) -> bool:
        """True once, if the connection to a remote policy broke after its last answer. It never waits."""
        return self._backend.dropped()

    def close(self) -> None:
        self._backend.close()

    def __enter__(self) -> "Policy":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, observation: Observation) -> Observation:
        """With just the contract's cameras, in its order and under its names."""
        contract, state = self.contract, observation.state
        if len(state) != contract.state_dim:
            parts = vectors.in_words(contract.state)
            raise InputError(f"the state has {len(state)} numbers, and this policy takes {contract.state_dim}: {parts}")
        if tuple(observation.images) == contract.cameras:
            return observation
        return Observation(images=contract.select(observation.images), state=state)
