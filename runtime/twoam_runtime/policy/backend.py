"""What a `Policy` hands its calls to."""

from typing import Protocol

from twoam.messages import Array, Chunk, Command, Observation
from twoam.spec import Contract

TIMEOUT_S = 20.0
"""Of a call to a server: enough for a 4B bundle to load, or to give a chunk on a small CPU."""


class Backend(Protocol):
    """A model in this process, or the client of a server. `Policy` documents each member, and checks observations."""

    contract: Contract
    description: str
    bundle_hash: str

    def predict(
        self, observation: Observation, command: Command, noise: Array | None, pinned: Array | None
    ) -> Chunk: ...

    def see(self, observation: Observation) -> None: ...

    def dropped(self) -> bool:
        return False

    def close(self) -> None: ...
