"""An accepted socket, and which of too many to give up."""

import socket
import struct
from collections.abc import Iterable
from contextlib import suppress

from twoam.wire.listener import MAX_CLIENTS


class Connection:
    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        self.heard_s = 0.0
        """When its last message came. 0 until the first, which a peer without a key never gets to."""
        self.open = True

    def hang_up(self) -> None:
        self.open = False
        with suppress(OSError):  # The peer may have left first.
            self.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.stream.shutdown(socket.SHUT_RDWR)


def make_room(oldest_first: Iterable[Connection]) -> None:
    """Hang up on the idlest. Refusing newcomers instead would let idle connections lock a restarted robot out."""
    connections = [connection for connection in oldest_first if connection.open]
    for connection in sorted(connections[:-1], key=lambda each: each.heard_s)[: max(0, len(connections) - MAX_CLIENTS)]:
        connection.hang_up()
