"""A client's socket: a ZeroMQ DEALER, with CURVE if it has keys."""

import math
import os
from contextlib import ExitStack
from typing import NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from twoam.errors import InputError
from twoam.wire.address import Address
from twoam.wire.monitor import watch
from twoam.wire.socket_options import configure

RECONNECT_MS = 25

# Plain integers: arithmetic on pyzmq's enums costs more than a system call.
_POLLIN, _POLLOUT, _DONTWAIT = int(zmq.POLLIN), int(zmq.POLLOUT), int(zmq.DONTWAIT)
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class ClientKeys(NamedTuple):
    public: bytes
    secret: bytes
    server: bytes


class Disconnected(Exception):
    def __init__(self, refused: bool) -> None:
        self.refused = refused
        """The server's keys or protocol are not the client's."""


class Dealer:
    """Connects to a server, and again whenever the connection breaks."""

    def __init__(self, address: Address, keys: ClientKeys | None) -> None:
        self._pid = os.getpid()
        self._sent: zmq.Frame | None = None
        self._spare: zmq.Frame | None = None
        """The buffer of an answered request, which ZeroMQ has therefore finished reading."""
        try:
            self._open(address, keys)
        except zmq.ZMQError as error:
            raise InputError(f"cannot connect to {address}: {error.strerror}") from None

    @property
    def inherited(self) -> bool:
        """It is the parent's of this forked process. ZeroMQ's threads stayed behind, so it is only fit to close."""
        return self._pid != os.getpid()

    def allocate(self, size: int) -> zmq.Frame:
        """Memory that ZeroMQ owns. Lending it Python's would wake a collector thread on every request."""
        spare, self._spare = self._spare, None
        return spare if spare is not None and len(spare) == size else zmq.Frame(bytes(size), copy=True)

    def send(self, frame: zmq.Frame) -> bool:
        """It never waits. False with no connection: nothing queues for an absent server, to be run stale later."""
        try:
            self._socket.send(frame, _DONTWAIT, copy=False)
        except zmq.Again:
            return False
        self._sent = frame
        return True

    def receive(self, wait_s: float, sending: bool) -> memoryview | None:
        """A reply, or None after at most `wait_s`. While `sending`, it returns when `send` is worth another try.

        Raises `Disconnected` when a connection has ended.
        """
        watched = [(self._socket, _POLLOUT if sending else _POLLIN), (self._events, _POLLIN)]
        ready = zmq.zmq_poll(watched, math.ceil(1000 * wait_s))
        if ready and ready[0][0] is self._events:
            raise Disconnected(bool(recv_monitor_message(self._events)["event"] & _REFUSED))
        if sending or not ready:
            return None
        frame = self._socket.recv(_DONTWAIT, copy=False)
        if frame.more:  # A reply is one frame. Closing the socket is the quick way to discard the rest.
            raise Disconnected(refused=False)
        return frame.buffer

    def answered(self) -> None:
        """The last request that was sent has its reply."""
        self._spare, self._sent = self._sent, None

    def close(self) -> None:
        """In this order, because a report that nobody can receive blocks ZeroMQ's I/O thread.

        pyzmq's `close` leaves an inherited socket to the parent, but its `monitor` does not.
        """
        if not (self.inherited or self._socket.closed):
            self._socket.monitor(None, 0)
        self._socket.close()
        self._events.close(0)

    def _open(self, address: Address, keys: ClientKeys | None) -> None:
        with ExitStack() as stack:
            socket: zmq.Socket[bytes] = stack.enter_context(zmq.Context.instance().socket(zmq.DEALER))
            configure(socket, address)
            socket.immediate = True
            socket.reconnect_ivl = RECONNECT_MS
            socket.connect_timeout = 2000  # After a partition, start afresh rather than wait out TCP's back-off.
            if keys:
                socket.curve_publickey, socket.curve_secretkey, socket.curve_serverkey = keys
            self._socket, self._events = socket, watch(socket, _REFUSED | zmq.EVENT_DISCONNECTED)
            stack.callback(self.close)
            socket.connect(str(address))
            stack.pop_all()
