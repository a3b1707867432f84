"""What both ends of a link with keys set on their ZeroMQ socket."""

import zmq

from twoam.wire.address import Address
from twoam.wire.dialler import HANDSHAKE_S
from twoam.wire.frames import MAX_FRAME_BYTES, QUEUED_MESSAGES


def configure(socket: "zmq.Socket[bytes]", address: Address, key_pair: tuple[bytes, bytes]) -> None:
    socket.linger = 0
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.rcvhwm = socket.sndhwm = QUEUED_MESSAGES
    socket.handshake_ivl = 1000 * HANDSHAKE_S
    socket.ipv6 = address.is_ipv6
    socket.curve_publickey, socket.curve_secretkey = key_pair
