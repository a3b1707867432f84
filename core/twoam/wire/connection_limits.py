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

from twoam.wire.eviction import MAX_CLIENTS, Activity, surplus
from twoam.wire.frames import MAX_FRAME_BYTES
from twoam.wire.monitor import watch

MAX_UNREAD_BYTES = MAX_FRAME_BYTES + (1 << 20)
CHECK_INTERVAL_MS = 20

_BYTES_RECEIVED = struct.Struct("128xQ")  # In Linux's struct tcp_info.
# A Unix socket has no such count. But Linux lowers its peek offset by every byte that is read (socket(7)), and as
# ZeroMQ never peeks, the offset is free to serve as one.
_SO_PEEK_OFF, _PEEK_START = 42, 2**31 - 1


class _Connection:
    def __init__(self, stream: socket.socket) -> None:
        self.stream = stream
        """A duplicate, so that it cannot come to mean another file when ZeroMQ closes its own."""
        self.activity: Activity | None = None
        """None until its first message, which a peer without a key never gets to."""
        self._read_bytes = 0
        self._rewind_peek_offset()

    def unread_bytes(self) -> int:
        """What has arrived since the program last took a message."""
        return self._received_bytes() - self._read_bytes

    def mark_read(self) -> None:
        self._rewind_peek_offset()
        self._read_bytes = self._received_bytes()

    def hang_up(self) -> None:
        with suppress(OSError):  # The peer may have left first.
            self.stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.stream.shutdown(socket.SHUT_RDWR)

    def _rewind_peek_offset(self) -> None:
        if sys.platform == "linux" and self.stream.family == socket.AF_UNIX:
            with suppress(OSError):  # Sandboxes that imitate Linux may lack it.
                self.stream.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, _PEEK_START)

    def _received_bytes(self) -> int:
        """0 where the system keeps no count."""
        if sys.platform == "linux":
            with suppress(OSError):
                if self.stream.family == socket.AF_UNIX:
                    return _PEEK_START - self.stream.getsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF)
                info = self.stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED.size)
                return _BYTES_RECEIVED.unpack(info.ljust(_BYTES_RECEIVED.size, b"\0"))[0]
        return 0


class ConnectionLimits:
    """Start it before `router` binds. Connections are named by their file descriptor, `frame.get(zmq.SRCFD)`."""

    def __init__(self, router: "zmq.Socket[bytes]") -> None:
        self._router = router
        self._events = watch(router, zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED)
        self._connections: dict[int, _Connection] = {}
        # The serving thread writes these and the watching one takes from them, each in single steps that need no lock.
        self._heard: dict[int, Activity] = {}
        self._unwanted: set[int] = set()
        self._thread = threading.Thread(target=self._watch, name="connection-limits", daemon=True)
        self._thread.start()

    def heard(self, connection: int, activity: Activity) -> None:
        self._heard[connection] = activity

    def disconnect(self, connection: int) -> None:
        self._unwanted.add(connection)

    def close(self) -> None:
        self._router.monitor(None, 0)
        self._thread.join()

    def _watch(self) -> None:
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
            if not self._events.poll(0 if count else CHECK_INTERVAL_MS):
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
        for number, connection in list(self._connections.items()):
            if activity := self._heard.pop(number, None):
                connection.activity = activity
                connection.mark_read()
            if number in unwanted or connection.unread_bytes() > MAX_UNREAD_BYTES:
                self._hang_up(number)
        self._make_room()

    def _make_room(self) -> None:
        """Silent connections have places of their own.

        ZeroMQ's clients reconnect as soon as they are evicted. In one pool they would push each other out without
        end, and with them any newcomer before its first message.
        """
        silent = [number for number, each in self._connections.items() if not each.activity]
        heard = {number: each.activity for number, each in self._connections.items() if each.activity}
        for number in silent[:-MAX_CLIENTS] + surplus(heard):
            self._hang_up(number)

    def _hang_up(self, number: int) -> None:
        self._connections[number].hang_up()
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
        if duplicate.type == socket.SOCK_STREAM and endpoint.endswith(_endpoint_suffix(duplicate)):
            return duplicate
        duplicate.close()
    return None


def _endpoint_suffix(stream: socket.socket) -> str:
    """How ZeroMQ's name for this socket's own address ends."""
    name = stream.getsockname()
    return f":{name[1]}" if isinstance(name, tuple) else "//" + os.fsdecode(name).replace("\0", "@")
