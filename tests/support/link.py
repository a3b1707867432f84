"""Peers on the wire that are not twoam's own: ZeroMQ's sockets, and bare ones."""

import socket
from contextlib import suppress

import pytest
import zmq

from support.serving import PATIENCE_S
from twoam import Command
from twoam.wire import frames
from twoam.wire.address import Address
from twoam.wire.keys import key_pair, public_key

GREETING = b"\xff" + bytes(8) + b"\x7f\3\0" + b"NULL".ljust(52, b"\0") + b"\4\x1c\5READY\x0bSocket-Type\0\0\0\6DEALER"


def ask(client, text):
    return client.call(Command(text), PATIENCE_S).subtask


def frame(text, timeout_s=PATIENCE_S):
    data = frames.Writer().write(Command(text), 1)
    frames.set_timeout(data, timeout_s)
    return data


def zeromq_socket(kind, address, keys, options=None):
    raw = zmq.Context.instance().socket(kind)
    raw.linger, raw.rcvtimeo, raw.sndtimeo, raw.reconnect_ivl = 0, 1000 * PATIENCE_S, 1000 * PATIENCE_S, -1
    if keys:
        raw.curve_publickey, raw.curve_secretkey = key_pair(keys / "client.key_secret")
        raw.curve_serverkey = public_key(keys / "server.key")
    for option in (options or {}).items():
        raw.set(*option)
    raw.connect(address)
    return raw


def zeromq_router(stack, keys, options=None):
    router = stack.enter_context(zmq.Context.instance().socket(zmq.ROUTER))
    router.linger, router.rcvtimeo = 0, 1000 * PATIENCE_S
    if keys:
        router.curve_publickey, router.curve_secretkey = key_pair(keys / "server.key_secret")
        router.curve_server = True
    for option in (options or {}).items():
        router.set(*option)
    return router, f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}"


def bare_socket(address):
    family, place = Address.parse(address, "tcp", "ipc").for_socket()
    stream = socket.socket(family)
    stream.settimeout(PATIENCE_S)
    stream.connect(place)
    return stream


def plain_socket(address):
    """A connection that has made ZeroMQ's greeting as a DEALER."""
    stream, answer = bare_socket(address), b""
    stream.sendall(GREETING)
    while b"ROUTER" not in answer:
        answer += stream.recv(256) or pytest.fail("the server hung up")
    return stream


def long_frame(data, flags=0):
    return bytes([2 | flags]) + len(data).to_bytes(8, "big") + data


def wait_for_hang_up(stream):
    with suppress(ConnectionError):
        while stream.recv(1 << 16):
            pass
