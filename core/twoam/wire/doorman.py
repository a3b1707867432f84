"""The limits that ZeroMQ cannot keep by itself.

It accepts any number of connections, and buffers a message of any number of frames before the program sees the first.
So a thread watches the connections underneath it, and hangs up on those that break a limit.
"""

import os
import socket
import struct
import sys
import threading
from contextlib import ExitStack, suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

from twoam.wire.connection import Connection, make_room
from twoam.wire.frames import MAX_FRAME_BYTES
from twoam.wire.listener import MAX_CLIENTS
from twoam.wire.monitor import watch

MAX_UNREAD_BYTES = MAX_FRAME_BYTES + (1 << 20)
PATROL_MS = 20

_BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's struct tcp_info.


class _Connection(Connection):
    """Its socket is a duplicate, so that it cannot come to mean another file when ZeroMQ closes its own."""

    read_bytes = 0
    """What had arrived when the program last took a message."""

    def received_bytes(self) -> int:
        if sys.platform != "linux" or self.stream.family == socket.AF_UNIX:
            return 0
        info = self.stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
        return _BYTES_RECEIVED.unpack(info.ljust(_BYTES_RECEIVED.size, b"\0"))[0]


class Doorman:
    """Start it before `listener` binds. Connections are named by their file descriptor, `frame.get(zmq.SRCFD)`."""

    def __init__(self, listener: "zmq.Socket[bytes]") -> None:
        self._listener = listener
        self._events = watch(listener, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED)
        self._connections: dict[int, _Connection] = {}
        # The serving thread writes these and the patrol takes from them, each in single steps that need no lock.
        self._heard: dict[int, float] = {}
        self._unwanted: set[int] = set()
        self._thread = threading.Thread(target=self._patrol, name="doorman", daemon=True)
        self._thread.start()

    def heard(self, connection: int, now_s: float) -> None:
        self._heard[connection] = now_s

    def dismiss(self, connection: int) -> None:
        self._unwanted.add(connection)

    def close(self) -> None:
        self._listener.monitor(None, 0)
        self._thread.join()

    def _patrol(self) -> None:
        with self._events:
            while True:
                # Read first: the report of a connection is always on its way before its messages are.
                unwanted = self._unwanted.copy()
                if not self._follow_events():
                    break
                self._inspect(unwanted & self._unwanted)
                self._unwanted -= unwanted
        for number in list(self._connections):
            self._forget(number)

    def _follow_events(self) -> bool:
        """False when it is time to close."""
        for count in range(MAX_CLIENTS):
            if not self._events.poll(0 if count else PATROL_MS):
                break
            event = recv_monitor_message(self._events)
            number = int(event["value"])
            if event["event"] == zmq.EVENT_MONITOR_STOPPED:
                return False
            if event["event"] == zmq.EVENT_DISCONNECTED:
                self._forget(number)
            elif (duplicate := _duplicate(number, event["endpoint"].decode())) is not None:
                self._connections[number] = _Connection(duplicate)
        return True

    def _inspect(self, unwanted: set[int]) -> None:
        for number, connection in self._connections.items():
            received = connection.received_bytes()
            if heard_s := self._heard.pop(number, 0):
                connection.read_bytes, connection.heard_s = received, heard_s
            if number in unwanted or received - connection.read_bytes > MAX_UNREAD_BYTES:
                connection.hang_up()
        make_room(self._connections.values())
        for number in [number for number, connection in self._connections.items() if not connection.open]:
            self._forget(number)

    def _forget(self, number: int) -> None:
        self._heard.pop(number, None)
        self._unwanted.discard(number)
        if connection := self._connections.pop(number, None):
            connection.stream.close()


def _duplicate(descriptor: int, endpoint: str) -> socket.socket | None:
    """None if the connection to `endpoint` has closed since, and its descriptor is free or means something else."""
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, copy := os.dup(descriptor))
        duplicate = socket.socket(fileno=copy)
        stack.pop_all()
        name = duplicate.getsockname()
        if duplicate.type == socket.SOCK_STREAM and endpoint.endswith(
            f":{name[1]}" if isinstance(name, tuple) else f"//{name}"
        ):
            return duplicate
        duplicate.close()
    return None
