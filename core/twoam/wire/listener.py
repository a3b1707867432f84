"""What every bound socket does: it hands out requests in a fair order, and hangs up on clients that waste its time."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from twoam.wire import frames
from twoam.wire.address import Address

MAX_CLIENTS = 64
MAX_WASTED_PER_S = 100
"""Messages of one client that were malformed, or replaced by its next before their turn."""
MAX_ENVELOPE_FRAMES, MAX_ENVELOPE_FRAME_BYTES = 2, 4
"""A REQ socket puts an empty frame before the body, and may put a request number before that."""
STOP_CHECK_S = 0.1


class Peer(ABC):
    """One client. Peers that are equal share a place in the queue."""

    @abstractmethod
    def send(self, envelope: list[bytes], body: bytes | bytearray) -> None:
        """It never waits: the replies of a client that has left or does not read are dropped."""

    @abstractmethod
    def hang_up(self) -> None: ...


class Request(NamedTuple):
    peer: Peer
    envelope: list[bytes]
    body: memoryview
    arrived_s: float


class Listener(ABC):
    """Iterate over it for requests. Each client has one place in the queue, which its newest request takes.

    Clients take turns, and urgent ones go first.
    """

    address: Address
    """With the real port, where 0 was asked for."""

    def __init__(self) -> None:
        self._queue: dict[Peer, Request] = {}
        self._lock = threading.RLock()
        self._wasted: dict[Peer, int] = {}
        self._wasted_since_s = 0.0
        self._stopped = False

    def __iter__(self) -> Iterator[Request]:
        while not self._stopped:
            self._await_requests()
            with self._lock:
                request = self._queue.pop(self._first(urgent=True)) if self._queue else None
            if request:
                yield request

    def reply(self, request: Request, body: bytes | bytearray, refused: bool = False) -> None:
        request.peer.send(request.envelope, body)
        if refused:
            self._count_wasted(request.peer)

    def stop(self) -> None:
        self._stopped = True

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _await_requests(self) -> None:
        """Return when all that has arrived is in the queue. If that leaves it empty, wait up to STOP_CHECK_S."""

    def _enqueue(self, peer: Peer, envelope: list[bytes], body: memoryview) -> None:
        with self._lock:
            if peer in self._queue:
                self._count_wasted(peer)
            elif len(self._queue) >= MAX_CLIENTS:  # Clients that ask and leave would otherwise pile up.
                del self._queue[self._first(urgent=False)]
            self._queue[peer] = Request(peer, envelope, body, time.monotonic())

    def _count_wasted(self, peer: Peer) -> None:
        with self._lock:
            if (now_s := time.monotonic()) - self._wasted_since_s >= 1:
                self._wasted, self._wasted_since_s = {}, now_s
            count = self._wasted[peer] = self._wasted.get(peer, 0) + 1
        if count > MAX_WASTED_PER_S:
            peer.hang_up()

    def _first(self, urgent: bool) -> Peer:
        """Who has waited longest among those of this kind, or else among all."""
        for peer, request in self._queue.items():
            if frames.is_urgent(request.body) == urgent:
                return peer
        return next(iter(self._queue))
