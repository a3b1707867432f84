"""What both ends of a link set on their ZeroMQ socket."""

import zmq

from twoam.wire.address import Address
from twoam.wire.frames import MAX_FRAME_BYTES

QUEUED_MESSAGES = 8
"""What ZeroMQ holds for one peer. With fewer, its threads signal each other about room on every message."""
HANDSHAKE_MS = 5000
LINGER_MS = 100
"""Another thread does the writing, so without this a message sent just before closing would be lost."""


def configure(socket: "zmq.Socket[bytes]", address: Address) -> None:
    socket.linger = LINGER_MS
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.rcvhwm = socket.sndhwm = QUEUED_MESSAGES
    socket.handshake_ivl = HANDSHAKE_MS
    socket.ipv6 = address.is_ipv6
