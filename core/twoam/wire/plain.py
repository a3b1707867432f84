"""The listener for clients without keys.

They may use ZeroMQ, but it does not. ZeroMQ holds a message of any number of frames until its last, so 30 MB
of empty ones would cost a gigabyte, and keep the robot waiting for seconds. Here each frame's header is judged first.
"""

import selectors
import socket
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from twoam.wire.address import Address
from twoam.wire.channel import Channel
from twoam.wire.connection import make_room
from twoam.wire.listener import STOP_CHECK_S, Listener

_DEPUTY_S = 0.01
"""How often another thread looks for traffic while the serving one is at work."""
_BURST_S = 0.002
"""The longest that reading goes on while a request waits, and that the deputy waits for more of a message."""


class PlainListener(Listener):
    def __init__(self, address: Address) -> None:
        super().__init__()
        try:
            self._socket = _bind(address)
        except OSError as error:
            raise address.bind_error(error.strerror or str(error)) from None
        self.address = address if address.scheme == "ipc" else address._replace(port=self._socket.getsockname()[1])
        self._socket.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._channels: list[Channel] = []
        self._awaiting, self._closed = False, threading.Event()
        self._deputy = threading.Thread(target=self._deputise, name="wire", daemon=True)
        self._deputy.start()

    def close(self) -> None:
        self._closed.set()
        self._deputy.join()
        self._selector.close()
        self._socket.close()
        for channel in self._channels:
            channel.close()

    def _await_requests(self) -> None:
        self._awaiting = True
        with self._lock:
            busy = self._read_all(0 if self._queue else STOP_CHECK_S)
            until_s = time.monotonic() + _BURST_S
            while busy and time.monotonic() < until_s:
                busy = self._read_all(0)
        self._awaiting = False

    def _deputise(self) -> None:
        """Greets newcomers, answers heartbeats, and lets a large request in so that it can be next."""
        while not self._closed.wait(_DEPUTY_S):
            wait_s = 0.0
            while not (self._awaiting or self._closed.is_set()) and self._read_all(wait_s):
                wait_s = _BURST_S

    def _read_all(self, wait_s: float) -> bool:
        """A turn for each socket that has something. False if none has."""
        with self._lock:
            ready = self._selector.select(wait_s)
            for key, _ in ready:
                if key.data:
                    self._read(key.data)
                else:
                    self._accept()
        return bool(ready)

    def _accept(self) -> None:
        try:
            channel = Channel(self._socket.accept()[0], "ROUTER", self._count_wasted)
        except OSError:  # It has left, or there is no descriptor for now.
            time.sleep(_BURST_S)
            return
        self._channels.append(channel)
        self._selector.register(channel.stream, selectors.EVENT_READ, channel)
        make_room(self._channels)

    def _read(self, channel: Channel) -> None:
        try:
            if message := channel.receive():
                channel.heard_s = time.monotonic()
                self._enqueue(channel, *message)
        except OSError:
            self._selector.unregister(channel.stream)
            self._channels.remove(channel)
            channel.close()


def _bind(address: Address) -> socket.socket:
    family, place = address.for_socket()
    if address.scheme == "tcp":
        return socket.create_server(place, family=family, dualstack_ipv6=address.is_ipv6)
    if (path := Path(address.host)).is_socket():  # An earlier server's.
        path.unlink()
    with ExitStack() as stack:
        bound = stack.enter_context(socket.socket(family))
        bound.bind(place)
        bound.listen()
        stack.pop_all()
        return bound
