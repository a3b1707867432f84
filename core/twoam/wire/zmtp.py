"""ZeroMQ's protocol, ZMTP 3.1, for a DEALER or a ROUTER without encryption (https://rfc.zeromq.org/spec/37).

Reading never waits. The generators yield None where they would, and go on when the socket has more.
"""

import socket
from collections.abc import Callable, Generator, Iterator
from typing import Literal

import numpy as np

from twoam.wire.frames import MAX_FRAME_BYTES
from twoam.wire.listener import MAX_ENVELOPE_FRAME_BYTES, MAX_ENVELOPE_FRAMES

Role = Literal["DEALER", "ROUTER"]
Pieces = list[bytes | bytearray]
Received = tuple[list[bytes], memoryview]
"""An envelope and a body."""

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff" + bytes(8) + b"\x7f\3\1" + b"NULL".ljust(52, b"\0")
_UP_TO_THE_VERSION = 11
_READY, _PING, _PONG = b"\5READY", b"\4PING", b"\4PONG"
_MAX_COMMAND_BYTES = 4096
_DONTWAIT = int(socket.MSG_DONTWAIT)


class Mismatch(ConnectionError):
    """The peer speaks another protocol, or uses keys."""


def encode(envelope: list[bytes], body: bytes | bytearray) -> Pieces:
    return [*(piece for part in envelope for piece in _frame(_MORE, part)), *_frame(0, body)]


def greetings(role: Role) -> tuple[bytes, bytes]:
    """What to send at once, and what to send when the peer has greeted.

    A server with keys that read a whole greeting would hang up before it had sent its own, which says why.
    """
    whole = b"".join([_GREETING, *_frame(_COMMAND, _READY + b"\x0bSocket-Type\0\0\0\6" + role.encode())])
    first = _UP_TO_THE_VERSION if role == "DEALER" else len(whole)
    return whole[:first], whole[first:]


def await_ready(stream: socket.socket, greeted: Callable[[], object]) -> Iterator[None]:
    # ZeroMQ's first protocol has no greeting and is refused, because a web page's POST could forge it.
    greeting = yield from _read(stream, len(_GREETING))
    if greeting[0] != 0xFF or not greeting[9] & 1 or greeting[10] < 3 or greeting[12:32] != _GREETING[12:32]:
        raise Mismatch
    greeted()
    flags, size = yield from _read_header(stream)
    if not (flags & _COMMAND and (yield from _read(stream, size)).startswith(_READY)):
        raise Mismatch


def messages(stream: socket.socket, answer: Callable[[Pieces], object]) -> Iterator[Received | None]:
    """Until a ConnectionError. `answer` gets what to send for each command."""
    envelope: list[bytes] = []
    while True:
        flags, size = yield from _read_header(stream)
        if flags & _COMMAND:
            command = yield from _read(stream, size)  # A ping has two bytes of its own, and then what the pong repeats.
            answer(_frame(_COMMAND, _PONG + command[len(_PING) + 2 :]) if command.startswith(_PING) else [])
            yield None
        elif not flags & _MORE:
            body = np.empty(size, np.uint8).data  # No page is used until its bytes come.
            yield from _fill(stream, body)
            yield envelope, body
            envelope = []
        elif len(envelope) < MAX_ENVELOPE_FRAMES:
            envelope.append((yield from _read(stream, size)))
        else:
            raise ConnectionError("the message has too many frames")


def _frame(flags: int, data: bytes | bytearray) -> Pieces:
    long = len(data) > 0xFF
    return [bytes([flags | _LONG * long]) + len(data).to_bytes(8 if long else 1, "big"), data]


def _read_header(stream: socket.socket) -> Generator[None, None, tuple[int, int]]:
    header = yield from _read(stream, 2)
    if header[0] & _LONG:
        header += yield from _read(stream, 7)
    flags, size = header[0], int.from_bytes(header[1:], "big")
    limit = _MAX_COMMAND_BYTES if flags & _COMMAND else MAX_ENVELOPE_FRAME_BYTES if flags & _MORE else MAX_FRAME_BYTES
    if size > limit:
        raise ConnectionError("the frame is too long")
    return flags, size


def _read(stream: socket.socket, size: int) -> Generator[None, None, bytes]:
    data = bytearray(size)
    yield from _fill(stream, memoryview(data))
    return bytes(data)


def _fill(stream: socket.socket, empty: memoryview) -> Iterator[None]:
    while empty:
        try:
            if not (count := stream.recv_into(empty, 0, _DONTWAIT)):
                raise ConnectionError("the peer has left")
            empty = empty[count:]
        except BlockingIOError:
            pass
        if empty:
            yield None
