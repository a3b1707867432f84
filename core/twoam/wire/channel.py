"""A connection without keys, at either end. Nothing here waits.

The thread that wants a message reads it, and the one that has a message writes it. Each hand-over to another thread,
as ZeroMQ makes, would cost a third of the whole round trip.
"""

import socket
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from queue import SimpleQueue

from twoam.wire import zmtp
from twoam.wire.connection import Connection
from twoam.wire.frames import QUEUED_MESSAGES
from twoam.wire.listener import Peer

_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)  # The user's program may have made SIGPIPE fatal.


class Channel(Connection, Peer):
    def __init__(
        self, stream: socket.socket, role: zmtp.Role, on_command: Callable[["Channel"], None] = lambda _: None
    ) -> None:
        super().__init__(stream)
        stream.setblocking(True)  # For the backlog's thread, whatever default the program has set.
        self.ready = False
        """Both ends have greeted each other."""
        self._lock = threading.Lock()
        self._backlog: SimpleQueue[memoryview | None] = SimpleQueue()
        self._deferred = self._finished = 0
        first, rest = zmtp.greetings(role)
        self._messages = self._read(rest, on_command)
        self.write([first])

    def receive(self) -> zmtp.Received | None:
        """Read on, as far as the end of one message. After an OSError there is nothing more."""
        if self.open:
            for message in self._messages:
                return message
        raise ConnectionError("the connection is closed")

    def send(self, envelope: list[bytes], body: bytes | bytearray) -> None:
        self.write(zmtp.encode(envelope, body))

    def write(self, pieces: zmtp.Pieces) -> bool:
        """What the socket does not take at once is copied, and left to another thread. False if that has no room."""
        with self._lock, suppress(OSError):
            waiting, written = self._deferred - self._finished, 0
            if not self.open or waiting >= QUEUED_MESSAGES:
                return False
            if not waiting:
                with suppress(BlockingIOError):
                    written = self.stream.sendmsg(pieces, (), _AT_ONCE)
            if written < sum(map(len, pieces)):
                if not self._deferred:
                    threading.Thread(target=self._write_backlog, name="wire", daemon=True).start()
                self._deferred += 1
                self._backlog.put(memoryview(b"".join(pieces))[written:])
            return True
        return False

    def close(self) -> None:
        with self._lock, suppress(OSError):
            self.open = False
            self.stream.shutdown(socket.SHUT_RDWR)
        self._messages.close()
        if self._deferred:
            self._backlog.put(None)
        else:
            self.stream.close()

    def _read(
        self, greeting: bytes, on_command: Callable[["Channel"], None]
    ) -> Generator[zmtp.Received | None, None, None]:
        def answer(pieces: zmtp.Pieces) -> None:
            on_command(self)
            self.write(pieces)

        if self.stream.family != socket.AF_UNIX:
            self.stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        yield from zmtp.await_ready(self.stream, lambda: self.write([greeting]))
        self.ready = True
        yield from zmtp.messages(self.stream, answer)

    def _write_backlog(self) -> None:
        with self.stream:
            while (data := self._backlog.get()) is not None:
                with suppress(OSError):
                    self.stream.sendall(data, socket.MSG_NOSIGNAL)
                self._finished += 1
