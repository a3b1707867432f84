"""A server's socket: a ZeroMQ ROUTER, with CURVE if it has keys."""

import errno
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from twoam.wire import frames, keys
from twoam.wire.address import Address
from twoam.wire.connection_limits import ConnectionLimits
from twoam.wire.eviction import MAX_CLIENTS, Activity
from twoam.wire.request_queue import Peer, Request, RequestQueue
from twoam.wire.socket_options import configure

MAX_ENVELOPE_FRAMES, MAX_ENVELOPE_FRAME_BYTES = 2, 4
"""A REQ socket puts an empty frame before the body, and may put a request number before that."""
MAX_DISCARDED_FRAMES = 100_000
STOP_CHECK_S = 0.1

_POLLIN, _MORE, _SRCFD = int(zmq.POLLIN), int(zmq.SNDMORE), int(zmq.SRCFD)
_DOMAIN = "twoam"


class Router:
    """Binds at once. Iterate over it for requests. With a `key_folder`, only the clients named in it get in."""

    def __init__(self, address: Address, key_folder: Path | None = None) -> None:
        self._key_folder = key_folder
        self._open(address)
        self._stopped = False

    def __iter__(self) -> Iterator[Request]:
        while not self._stopped:
            # ZeroMQ deals from the clients in turn, so this many reach every one, however hard another floods.
            for _ in range(2 * MAX_CLIENTS):
                if not zmq.zmq_poll([(self._socket, _POLLIN)], 0 if self._queue else int(1000 * STOP_CHECK_S)):
                    break
                self._receive()
            if self._queue:
                yield self._queue.pop()

    def reply(self, request: Request, body: bytes | bytearray, refused: bool = False) -> None:
        """It never waits: the replies of a client that has left or does not read are dropped."""
        for part in (request.peer.routing_id, *request.envelope):
            self._socket.send(part, _MORE)
        self._socket.send(body)
        if refused:
            self._queue.count_wasted(request.peer)

    def stop(self) -> None:
        self._stopped = True

    def close(self) -> None:
        self._stack.close()

    def _open(self, address: Address) -> None:
        key_folder = self._key_folder
        with ExitStack() as stack:
            context = stack.enter_context(zmq.Context())
            if key_folder:
                keys.check_clients(key_folder)
                authenticator = ThreadAuthenticator(context)
                authenticator.start()
                stack.callback(authenticator.stop)
                authenticator.configure_curve(_DOMAIN, key_folder)
            self._socket = router = stack.enter_context(context.socket(zmq.ROUTER))
            configure(router, address)
            if key_folder:
                router.curve_publickey, router.curve_secretkey = keys.key_pair(key_folder / "server.key_secret")
                router.curve_server = True
            # With a domain set, ZeroMQ refuses its first protocol, which has no greeting: a web page could forge it.
            router.zap_domain = _DOMAIN.encode()
            self._limits = ConnectionLimits(router)
            stack.callback(self._limits.close)
            self.address = _bind(router, address)
            """With the real port, where 0 was asked for."""
            self._stack = stack.pop_all()
        self._queue = RequestQueue(self._limits.disconnect)

    def _receive(self) -> None:
        routing_id, frame = self._socket.recv(), self._socket.recv(copy=False)
        peer, now_s = Peer(routing_id, _connection_of(frame)), time.monotonic()
        envelope: list[bytes] = []
        while frame.more and len(envelope) < MAX_ENVELOPE_FRAMES and len(frame) <= MAX_ENVELOPE_FRAME_BYTES:
            envelope.append(frame.bytes)
            frame = self._socket.recv(copy=False)
        if frame.more:
            self._limits.disconnect(peer.connection)
            self._discard_rest_of_message()
        else:
            body = frame.buffer
            self._limits.heard(peer.connection, Activity(now_s, frames.is_urgent(body)))
            self._queue.put(Request(peer, envelope, body, now_s))

    def _discard_rest_of_message(self) -> None:
        if all(self._socket.recv(copy=False).more for _ in range(MAX_DISCARDED_FRAMES)):
            # Reading millions would take many seconds. Closing frees them at once, and the other clients reconnect.
            logging.getLogger(__name__).warning("%s drops its clients to discard a flood of frames", self.address)
            self.close()
            self._open(self.address)


def _bind(router: "zmq.Socket[bytes]", address: Address) -> Address:
    if address.scheme == "ipc" and _is_taken(address):  # ZeroMQ would delete whatever is there.
        raise address.bind_error(os.strerror(errno.EADDRINUSE))
    try:
        router.bind(str(address))
    except zmq.ZMQError as error:
        raise address.bind_error(zmq.strerror(error.errno or 0)) from None
    return Address.parse(router.get_string(zmq.LAST_ENDPOINT), address.scheme)


def _is_taken(ipc: Address) -> bool:
    """Anything at the path counts, but for the socket of a server that has ended."""
    if not os.path.lexists(ipc.host):
        return False
    family, path = ipc.for_socket()
    with socket.socket(family) as probe:
        probe.setblocking(False)  # A frozen server's backlog may be full.
        return not Path(ipc.host).is_socket() or probe.connect_ex(path) != errno.ECONNREFUSED


def _connection_of(frame: zmq.Frame) -> int:
    try:
        return int(frame.get(_SRCFD))
    except zmq.ZMQError:  # ZeroMQ does not record it for a peer that was gone by the time it asked.
        return -1
