"""Whose request a server takes next."""

import time
from collections.abc import Callable
from typing import NamedTuple

from twoam.wire import frames
from twoam.wire.eviction import MAX_CLIENTS

MAX_WASTED_PER_S = 100
"""Messages of one client that were malformed, or replaced by its next before their turn."""


class Peer(NamedTuple):
    routing_id: bytes
    connection: int
    """Its file descriptor."""


class Request(NamedTuple):
    peer: Peer
    envelope: list[bytes]
    body: memoryview
    arrived_s: float


class RequestQueue:
    """Each client has one place, which its newest request takes. Clients take turns, and urgent ones go first.

    `disconnect` is called with the connection of a client that wastes too many messages.
    """

    def __init__(self, disconnect: Callable[[int], None]) -> None:
        self._disconnect = disconnect
        self._requests: dict[Peer, Request] = {}
        self._wasted: dict[Peer, int] = {}
        self._wasted_since_s = 0.0

    def __len__(self) -> int:
        return len(self._requests)

    def put(self, request: Request) -> None:
        if request.peer in self._requests:
            self.count_wasted(request.peer)
        elif len(self._requests) >= MAX_CLIENTS:  # Clients that ask and leave would otherwise pile up.
            del self._requests[self._first(urgent=False)]
        self._requests[request.peer] = request

    def pop(self) -> Request:
        return self._requests.pop(self._first(urgent=True))

    def count_wasted(self, peer: Peer) -> None:
        if (now_s := time.monotonic()) - self._wasted_since_s >= 1:
            self._wasted, self._wasted_since_s = {}, now_s
        self._wasted[peer] = self._wasted.get(peer, 0) + 1
        if self._wasted[peer] > MAX_WASTED_PER_S:
            self._disconnect(peer.connection)

    def _first(self, urgent: bool) -> Peer:
        """Who has waited longest among those of this kind, or else among all."""
        for peer, request in self._requests.items():
            if frames.is_urgent(request.body) == urgent:
                return peer
        return next(iter(self._requests))
