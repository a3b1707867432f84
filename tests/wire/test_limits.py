"""Clients that are slow, deaf, idle or flooding, and the server's other clients meanwhile."""

import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import zmq

from support.link import ask, bare_socket, frame, long_frame, plain_socket, wait_for_hang_up, zeromq_socket
from support.serving import PATIENCE_S, eventually, running
from twoam import Chunk, Command
from twoam.wire import Client, Server, frames
from twoam.wire.connection_limits import MAX_UNREAD_BYTES, ConnectionLimits
from twoam.wire.eviction import MAX_CLIENTS, SENIOR_CLIENTS
from twoam.wire.monitor import watch
from twoam.wire.request_queue import MAX_WASTED_PER_S
from twoam.wire.socket_options import QUEUED_MESSAGES

without_keys = pytest.mark.parametrize("keys", ["plain"], indirect=True)
on_tcp_and_ipc = pytest.mark.parametrize("bind", ["tcp", "ipc"], indirect=True)


@contextmanager
def hung_up_on(dealer):
    dealer.send(frame("hello"))
    dealer.recv()
    with watch(dealer, zmq.EVENT_DISCONNECTED) as events:
        dealer.sndtimeo = 1000
        with suppress(zmq.Again):
            yield
        disconnected = events.poll(1000 * PATIENCE_S)
        dealer.monitor(None, 0)
    assert disconnected


@without_keys
def test_a_client_that_sends_half_a_message_delays_nobody(stack, connect, address):
    stack.enter_context(plain_socket(address)).sendall(long_frame(bytes(1 << 20))[:100])
    connect()


def test_a_client_that_never_reads_delays_nobody_and_later_gets_whole_replies(stack, keys):
    def large_for_the_deaf(command):
        return Chunk(np.full(4 << 20, 7, np.uint8), 0) if command.subtask == "deaf" else command

    address = stack.enter_context(running(Server("tcp://127.0.0.1:0", Command, keys=keys), large_for_the_deaf))
    deaf = stack.enter_context(zeromq_socket(zmq.DEALER, address, keys, {zmq.RCVHWM: 1, zmq.RCVBUF: 1 << 16}))
    client, replies = stack.enter_context(Client(address, Command, keys=keys)), []
    for _ in range(30):
        deaf.send(frame("deaf"))
        time.sleep(0.02)
        assert ask(client, "still here") == "still here"
    while deaf.poll(1000):
        replies.append(deaf.recv().count(7))
    assert 1 < len(replies) <= 2 * QUEUED_MESSAGES and min(replies) >= 4 << 20


@on_tcp_and_ipc
def test_a_flood_is_hung_up_on(connect, dealer):
    with hung_up_on(dealer):
        for _ in range(20 * MAX_WASTED_PER_S):
            dealer.send(b"junk")
    connect()


def test_an_oversized_frame_is_refused(connect, dealer):
    with hung_up_on(dealer):
        dealer.send(bytes(frames.MAX_FRAME_BYTES + 1))
    connect()


@on_tcp_and_ipc
def test_a_message_of_many_frames_is_not_run(connect, dealer, echo):
    robot = connect()
    with hung_up_on(dealer):
        dealer.send_multipart([b""] * 1000 + [frame("smuggled")])
    assert not robot.dropped() and ask(robot, "still here") == "still here"
    assert echo.heard == ["hello", "hello", "still here"]


@without_keys
def test_an_oversized_frame_is_refused_from_its_header(connect, address):
    with plain_socket(address) as stream:
        stream.sendall(b"\2" + (frames.MAX_FRAME_BYTES + 1).to_bytes(8, "big"))
        wait_for_hang_up(stream)
    connect()


@pytest.mark.parametrize("bind", ["tcp", "ipc", "abstract"], indirect=True)
def test_a_message_of_endless_frames_is_cut_off_before_its_end(connect, dealer, monkeypatch):
    read_to_its_end = []
    monkeypatch.setattr(ConnectionLimits, "disconnect", lambda *_: read_to_its_end.append(True))
    with hung_up_on(dealer):
        dealer.send_multipart([bytes(1 << 20)] * 30 * (MAX_UNREAD_BYTES >> 20), copy=False)
    connect()
    assert not read_to_its_end


@on_tcp_and_ipc
def test_a_server_reopens_its_socket_rather_than_read_a_message_of_very_many_frames(connect, dealer, monkeypatch):
    monkeypatch.setattr("twoam.wire.router.MAX_DISCARDED_FRAMES", 500)
    robot = connect()
    with hung_up_on(dealer):
        dealer.send_multipart([b""] * 1000)
    eventually(robot.dropped)
    assert ask(robot, "back again") == "back again"


@without_keys
@on_tcp_and_ipc
def test_a_flood_of_empty_frames_is_cut_off_at_the_limit_on_unread_bytes(connect, address, monkeypatch):
    monkeypatch.setattr("twoam.wire.connection_limits.MAX_UNREAD_BYTES", 1 << 20)  # The real limit takes a gigabyte.
    robot = connect()
    with plain_socket(address) as stream, pytest.raises(ConnectionError):
        stream.sendall(b"\1\0" * (16 << 20))
    assert not robot.dropped() and ask(robot, "still here") == "still here"


@pytest.mark.parametrize("keys", ["keyed"], indirect=True)
@on_tcp_and_ipc
def test_so_is_a_flood_of_encrypted_empty_frames(connect, dealer, monkeypatch):
    monkeypatch.setattr("twoam.wire.connection_limits.MAX_UNREAD_BYTES", 1 << 16)
    monkeypatch.setattr(ConnectionLimits, "disconnect", lambda *_: None)  # Which the message's end would bring about.
    with hung_up_on(dealer):
        dealer.send_multipart([b""] * 20_000)
    connect()


@on_tcp_and_ipc
def test_large_messages_one_after_another_are_within_the_limits(stack, keys, bind):
    address = stack.enter_context(running(Server(bind, Chunk, keys=keys), lambda chunk: chunk))
    client = stack.enter_context(Client(address, Chunk, keys=keys))
    chunk = Chunk(np.random.default_rng(0).integers(0, 256, 31 << 20, np.uint8), 0)
    for _ in range(3):
        assert np.array_equal(client.call(chunk, PATIENCE_S).actions, chunk.actions) and not client.dropped()


def test_idle_connections_make_way_for_new_ones_and_a_working_client_stays(stack, connect, address):
    robot = connect()
    idle = [stack.enter_context(bare_socket(address)) for _ in range(MAX_CLIENTS + 1)]
    idle[0].settimeout(4)  # Sooner than ZeroMQ gives up on a handshake.
    wait_for_hang_up(idle[0])
    connect()
    assert not robot.dropped() and ask(robot, "still here") == "still here"


@on_tcp_and_ipc
def test_a_crowd_evicts_neither_an_urgent_client_nor_an_early_one(connect):
    early = [connect() for _ in range(SENIOR_CLIENTS)]
    robot = connect(urgent=True)
    crowd = [connect() for _ in range(100)]
    evicted = len(early) + 1 + len(crowd) - MAX_CLIENTS
    for client in crowd[: evicted // 2]:
        eventually(client.dropped)
    assert not any(client.dropped() for client in [robot, *early, *crowd[evicted:]])
    assert all(ask(client, "still here") for client in [robot, crowd[0], connect()])


def test_a_web_page_cannot_post_a_request(connect, address, echo):
    """ZeroMQ's first protocol would read `P` as the length of a name, and the body as a message."""
    request = frame("from a page")
    head = b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n".ljust(ord("P") + 1)
    with bare_socket(address) as stream:
        stream.sendall(head + b"\xff" + (len(request) + 1).to_bytes(8, "big") + b"\0" + request)
        wait_for_hang_up(stream)
    connect()
    assert echo.heard == ["hello"]
