"""A client's socket with keys: a ZeroMQ DEALER with CURVE."""

import math

import zmq
from zmq.utils.monitor import recv_monitor_message

from twoam.wire.address import Address
from twoam.wire.curve_options import configure
from twoam.wire.dialler import REDIAL_S, Broken, Dialler
from twoam.wire.monitor import watch

# Plain integers: arithmetic on pyzmq's enums costs more than a system call.
_POLLIN, _POLLOUT, _DONTWAIT = int(zmq.POLLIN), int(zmq.POLLOUT), int(zmq.DONTWAIT)
_REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL


class CurveDialler(Dialler):
    def __init__(self, address: Address, key_pair: tuple[bytes, bytes], server_key: bytes) -> None:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        configure(socket, address, key_pair)
        socket.immediate = True
        socket.reconnect_ivl = int(1000 * REDIAL_S)
        socket.connect_timeout = 2000  # After a partition, start afresh rather than wait out TCP's back-off.
        socket.curve_serverkey = server_key
        self._socket, self._events = socket, watch(socket, _REFUSED | zmq.EVENT_DISCONNECTED)
        self._sent: zmq.Frame | None = None
        self._spare: zmq.Frame | None = None
        """The buffer of an answered request, which ZeroMQ has therefore finished reading."""
        try:
            socket.connect(str(address))
        except zmq.ZMQError as error:
            self.close()
            raise OSError(error.strerror) from None

    def allocate(self, size: int) -> zmq.Frame:
        """Memory that ZeroMQ owns. Lending it Python's would wake a collector thread on every request."""
        spare, self._spare = self._spare, None
        return spare if spare is not None and len(spare) == size else zmq.Frame(bytes(size), copy=True)

    def send(self, frame: zmq.Frame) -> bool:
        try:
            self._socket.send(frame, _DONTWAIT, copy=False)
        except zmq.Again:
            return False
        self._sent = frame
        return True

    def receive(self, wait_s: float, sending: bool) -> memoryview | None:
        watched = [(self._socket, _POLLOUT if sending else _POLLIN), (self._events, _POLLIN)]
        ready = zmq.zmq_poll(watched, math.ceil(1000 * wait_s))
        if ready and ready[0][0] is self._events:
            raise Broken(bool(recv_monitor_message(self._events)["event"] & _REFUSED))
        return self._socket.recv(_DONTWAIT, copy=False).buffer if ready and not sending else None

    def answered(self) -> None:
        self._spare, self._sent = self._sent, None

    def close(self) -> None:
        """In this order, because a report that nobody can receive blocks ZeroMQ's I/O thread."""
        if not self._socket.closed:
            self._socket.monitor(None, 0)
        self._socket.close()
        self._events.close(0)
