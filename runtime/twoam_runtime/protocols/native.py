"""The messages of twoam's own protocol."""

from twoam.messages import Array, Chunk, Command, Message, Observation
from twoam.spec import Contract

VERSION = 2
"""Of these messages. Version 1 had two fixed views."""


class Describe(Message, frozen=True, tag=True):
    version: int = 1


class Description(Message, frozen=True, tag=True):
    contract: Contract
    description: str
    bundle_hash: str
    policy_id: str
    """Requests repeat it, so that a server restarted with another policy cannot answer them unnoticed."""


class Predict(Message, frozen=True, tag=True):
    policy_id: str
    observation: Observation
    command: Command
    noise: Array | None = None
    pinned: Array | None = None


class Predicted(Message, frozen=True, tag=True):
    chunk: Chunk


class See(Message, frozen=True, tag=True):
    observation: Observation


class Seen(Message, frozen=True, tag=True):
    pass


Request = Describe | Predict | See
Reply = Description | Predicted | Seen


def mismatch(client: int, server: int) -> str:
    return f"the client's messages have version {client}, and the server's {server}. Install the same twoam on both"
