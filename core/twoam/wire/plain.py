"""The listener for clients without keys, with a thread for each.

Their sockets are ZeroMQ's, but this one is not. ZeroMQ holds a message of any number of frames until its last, so 30 MB
of empty ones would cost a gigabyte, and keep the robot waiting for seconds. Here each frame's header is judged first.
"""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from twoam.wire import zmtp
from twoam.wire.address import Address
from twoam.wire.connection import Connection, make_room
from twoam.wire.frames import QUEUED_MESSAGES
from twoam.wire.listener import STOP_CHECK_S, Listener, Peer


class _Peer(Connection, Peer):
    def __init__(self, stream: socket.socket) -> None:
        super().__init__(stream)
        self._lock = threading.Lock()
        self._writer, self._unwritten = ThreadPoolExecutor(1, "wire"), 0

    def send(self, envelope: list[bytes], body: bytes | bytearray) -> None:
        self.write(zmtp.encode(envelope, body))

    def write(self, data: bytes) -> None:
        """What the socket does not take at once is left to another thread."""
        with self._lock, suppress(OSError):
            written = 0
            if self.open and not self._unwritten:
                with suppress(BlockingIOError):
                    written = self.stream.send(data, socket.MSG_DONTWAIT)
            if self.open and written < len(data) and self._unwritten < QUEUED_MESSAGES:
                self._unwritten += 1
                self._writer.submit(self._finish, data[written:])

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self.open = False
            self.stream.shutdown(socket.SHUT_RDWR)
        self._writer.shutdown()
        self.stream.close()

    def _finish(self, data: bytes) -> None:
        with suppress(OSError):
            self.stream.sendall(data)
        with self._lock:
            self._unwritten -= 1


class PlainListener(Listener):
    def __init__(self, address: Address) -> None:
        super().__init__()
        try:
            self._socket = _bind(address)
        except OSError as error:
            raise address.bind_error(error.strerror or str(error)) from None
        self.address = address if address.scheme == "ipc" else address._replace(port=self._socket.getsockname()[1])
        self._readers: dict[_Peer, threading.Thread] = {}
        self._closed = False
        self._acceptor = threading.Thread(target=self._accept, name="wire", daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        self._closed = True
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        for peer, reader in self._readers.copy().items():
            peer.hang_up()
            reader.join()

    def _await_requests(self) -> None:
        with self._changed:
            if not self._queue:
                self._changed.wait(STOP_CHECK_S)

    def _accept(self) -> None:
        while not self._closed:
            try:
                peer = _Peer(self._socket.accept()[0])
            except OSError:  # Closed, or out of descriptors for now.
                time.sleep(0 if self._closed else STOP_CHECK_S)
                continue
            reader = self._readers[peer] = threading.Thread(target=self._read, args=(peer,), name="wire", daemon=True)
            reader.start()
            make_room(self._readers.copy())

    def _read(self, peer: _Peer) -> None:
        def answer(data: bytes) -> None:
            self._count_wasted(peer)
            peer.write(data)

        with suppress(OSError):
            peer.stream.settimeout(None)  # Whatever default the program has set.
            if self.address.scheme == "tcp":
                peer.stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            zmtp.greet(peer.stream)
            for envelope, body in zmtp.messages(peer.stream, answer):
                if not peer.open:
                    break
                peer.heard_s = time.monotonic()
                self._enqueue(peer, envelope, body)
        peer.close()
        del self._readers[peer]


def _bind(address: Address) -> socket.socket:
    if address.scheme == "tcp":
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        return socket.create_server((address.host, address.port), family=family, dualstack_ipv6=address.is_ipv6)
    if (path := Path(address.host)).is_socket():  # An earlier server's.
        path.unlink()
    with ExitStack() as stack:
        bound = stack.enter_context(socket.socket(socket.AF_UNIX))
        bound.bind("\0" + address.host[1:] if address.host.startswith("@") else address.host)
        bound.listen()
        stack.pop_all()
        return bound
