"""A ROUTER's side of ZeroMQ's protocol, ZMTP 3.1, without encryption (https://rfc.zeromq.org/spec/37)."""

import socket
from collections.abc import Callable, Iterator

import numpy as np

from twoam.wire.frames import MAX_FRAME_BYTES
from twoam.wire.listener import MAX_ENVELOPE_FRAME_BYTES, MAX_ENVELOPE_FRAMES

_MORE, _LONG, _COMMAND = 1, 2, 4
_GREETING = b"\xff" + bytes(8) + b"\x7f\3\1" + b"NULL".ljust(52, b"\0")
_READY, _PING, _PONG = b"\5READY", b"\4PING", b"\4PONG"
_MAX_COMMAND_BYTES = 4096


def encode(envelope: list[bytes], body: bytes | bytearray) -> bytes:
    return b"".join([*(_frame(_MORE, part) for part in envelope), _frame(0, body)])


def greet(stream: socket.socket) -> None:
    stream.sendall(_GREETING)
    # ZeroMQ's first protocol has no greeting and is refused, because a web page's POST could forge it.
    greeting = _read(stream, len(_GREETING))
    if greeting[0] != 0xFF or not greeting[9] & 1 or greeting[10] < 3 or greeting[12:32] != _GREETING[12:32]:
        raise ConnectionError("the peer speaks another protocol, or uses keys")
    flags, size = _read_header(stream)
    if not (flags & _COMMAND and _read(stream, size).startswith(_READY)):
        raise ConnectionError("the peer is not ready")
    stream.sendall(_frame(_COMMAND, _READY + b"\x0bSocket-Type\0\0\0\6ROUTER"))


def messages(stream: socket.socket, answer: Callable[[bytes], None]) -> Iterator[tuple[list[bytes], memoryview]]:
    """Each envelope and body, until a ConnectionError. `answer` gets what to send for each command."""
    envelope: list[bytes] = []
    while True:
        flags, size = _read_header(stream)
        if flags & _COMMAND:
            command = _read(stream, size)  # A ping has two bytes of its own, and then what the pong repeats.
            answer(_frame(_COMMAND, _PONG + command[len(_PING) + 2 :]) if command.startswith(_PING) else b"")
        elif not flags & _MORE:
            yield envelope, _read_into(stream, np.empty(size, np.uint8).data)  # No page is used until its bytes come.
            envelope = []
        elif len(envelope) < MAX_ENVELOPE_FRAMES:
            envelope.append(_read(stream, size))
        else:
            raise ConnectionError("the message has too many frames")


def _frame(flags: int, data: bytes | bytearray) -> bytes:
    long = len(data) > 0xFF
    return bytes([flags | _LONG * long]) + len(data).to_bytes(8 if long else 1, "big") + data


def _read_header(stream: socket.socket) -> tuple[int, int]:
    header = _read(stream, 2)
    flags, size = header[0], int.from_bytes(header[1:] + (_read(stream, 7) if header[0] & _LONG else b""), "big")
    limit = _MAX_COMMAND_BYTES if flags & _COMMAND else MAX_ENVELOPE_FRAME_BYTES if flags & _MORE else MAX_FRAME_BYTES
    if size > limit:
        raise ConnectionError("the frame is too long")
    return flags, size


def _read(stream: socket.socket, size: int) -> bytes:
    return bytes(_read_into(stream, memoryview(bytearray(size))))


def _read_into(stream: socket.socket, buffer: memoryview) -> memoryview:
    filled = 0
    while filled < len(buffer):
        if not (count := stream.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)):
            raise ConnectionError("the peer has left")
        filled += count
    return buffer
