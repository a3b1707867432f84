"""The listener for clients with keys: a ZeroMQ ROUTER with CURVE."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from twoam.wire import keys
from twoam.wire.address import Address
from twoam.wire.curve_options import configure
from twoam.wire.doorman import Doorman
from twoam.wire.listener import MAX_CLIENTS, MAX_ENVELOPE_FRAME_BYTES, MAX_ENVELOPE_FRAMES, STOP_CHECK_S, Listener, Peer

_POLLIN, _MORE, _SRCFD = int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.SRCFD)
_DOMAIN = "twoam"


@dataclass(frozen=True)
class _Peer(Peer):
    router: "zmq.Socket[bytes]"
    doorman: Doorman
    name: bytes
    connection: int

    def send(self, envelope: list[bytes], body: bytes | bytearray) -> None:
        for part in (self.name, *envelope):
            self.router.send(part, _MORE)
        self.router.send(body)

    def hang_up(self) -> None:
        self.doorman.dismiss(self.connection)


class CurveListener(Listener):
    def __init__(self, address: Address, folder: Path) -> None:
        """Only the clients named in the key `folder` get in."""
        super().__init__()
        keys.check_clients(folder)
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            authenticator = ThreadAuthenticator(context)
            authenticator.start()
            stack.callback(authenticator.stop)
            authenticator.configure_curve(_DOMAIN, folder)
            self._socket = socket = stack.enter_context(context.socket(zmq.ROUTER))
            configure(socket, address, keys.key_pair(folder / "server.key_secret"))
            socket.curve_server = True
            # With a domain set, ZeroMQ refuses its first protocol, which has no greeting and no keys.
            socket.zap_domain = _DOMAIN.encode()
            self._doorman = Doorman(socket)
            stack.callback(self._doorman.close)
            try:
                socket.bind(str(address))
            except zmq.ZMQError as error:
                raise address.bind_error(zmq.strerror(error.errno or 0)) from None
            self.address = Address.parse(socket.get_string(zmq.LAST_ENDPOINT), address.scheme)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def _await_requests(self) -> None:
        # ZeroMQ deals from the clients in turn, so this many reach every one, however hard another floods.
        for _ in range(2 * MAX_CLIENTS):
            if not zmq.zmq_poll([(self._socket, _POLLIN)], 0 if self._queue else int(1000 * STOP_CHECK_S)):
                break
            self._take()

    def _take(self) -> None:
        name, frame = self._socket.recv(), self._socket.recv(copy=False)
        peer = _Peer(self._socket, self._doorman, name, _connection_of(frame))
        self._doorman.heard(peer.connection, time.monotonic())
        envelope: list[bytes] = []
        while frame.more and len(envelope) < MAX_ENVELOPE_FRAMES and len(frame) <= MAX_ENVELOPE_FRAME_BYTES:
            envelope.append(frame.bytes)
            frame = self._socket.recv(copy=False)
        if frame.more:
            peer.hang_up()
            while self._socket.recv(copy=False).more:
                pass
        else:
            self._enqueue(peer, envelope, frame.buffer)


def _connection_of(frame: zmq.Frame) -> int:
    try:
        return int(frame.get(_SRCFD))
    except zmq.ZMQError:  # ZeroMQ does not record it for a peer that was gone by the time it asked.
        return -1
