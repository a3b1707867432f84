"""What a client needs of its socket."""

from abc import ABC, abstractmethod
from typing import Any

REDIAL_S = 0.025
HANDSHAKE_S = 5


class Broken(Exception):
    def __init__(self, refused: bool) -> None:
        self.refused = refused
        """The server's keys or protocol are not the client's."""


class Dialler(ABC):
    """Connects to a server, and again whenever the connection breaks."""

    @abstractmethod
    def allocate(self, size: int) -> Any:
        """A buffer for the next request."""

    @abstractmethod
    def send(self, frame: Any) -> bool:
        """It never waits. False with no connection: nothing queues for an absent server, to be run stale later."""

    @abstractmethod
    def receive(self, wait_s: float, sending: bool) -> memoryview | None:
        """A reply, or None after at most `wait_s`. While `sending`, it returns when `send` is worth another try.

        Raises `Broken`, once for each connection.
        """

    @abstractmethod
    def answered(self) -> None:
        """The last request that was sent has its reply."""

    @abstractmethod
    def close(self) -> None: ...
