"""Clients that are slow, deaf, idle or flooding, and the server's other clients meanwhile."""

import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import zmq

from support.link import ask, frame, long_frame, plain_socket, tcp_socket, wait_for_hang_up, zeromq_socket
from support.serving import PATIENCE_S, running
from twoam import Chunk, Command
from twoam.wire import Client, Server, doorman, frames, listener
from twoam.wire.monitor import watch

without_keys = pytest.mark.parametrize("keys", ["plain"], indirect=True)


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
    assert 1 < len(replies) <= 2 * frames.QUEUED_MESSAGES and min(replies) >= 4 << 20


def test_a_flood_is_hung_up_on(connect, dealer):
    with hung_up_on(dealer):
        for _ in range(20 * listener.MAX_WASTED_PER_S):
            dealer.send(b"junk")
    connect()


def test_an_oversized_frame_is_refused(connect, dealer):
    with hung_up_on(dealer):
        dealer.send(bytes(frames.MAX_FRAME_BYTES + 1))
    connect()


def test_a_message_of_many_frames_is_not_run(connect, dealer, echo):
    with hung_up_on(dealer):
        dealer.send_multipart([b""] * 1000 + [frame("smuggled")])
    connect()
    assert echo.heard == ["hello", "hello"]


@without_keys
@pytest.mark.parametrize(
    "start",
    [
        b"\2" + (frames.MAX_FRAME_BYTES + 1).to_bytes(8, "big"),
        b"\1\0" * 3,
        b"\1\5",
        b"\6" + (1 << 20).to_bytes(8, "big"),
        b"\4\7\4PING\0\0" * 3 * listener.MAX_WASTED_PER_S,
    ],
    ids=["too long", "too many frames", "a long envelope", "a long command", "too many commands"],
)
def test_what_breaks_a_limit_is_refused_from_its_first_bytes(connect, address, start):
    with plain_socket(address) as stream:
        stream.sendall(start)
        wait_for_hang_up(stream)
    connect()


@pytest.mark.parametrize("keys", ["keyed"], indirect=True)
def test_with_keys_a_message_of_endless_frames_is_cut_off_before_its_end(connect, dealer, monkeypatch):
    dismissed = []
    monkeypatch.setattr(doorman.Doorman, "dismiss", lambda *_: dismissed.append(True))
    with hung_up_on(dealer):
        dealer.send_multipart([bytes(1 << 20)] * 10 * (doorman.MAX_UNREAD_BYTES >> 20), copy=False)
    connect()
    assert not dismissed


def test_large_messages_one_after_another_are_within_the_limits(stack, keys):
    address = stack.enter_context(running(Server("tcp://127.0.0.1:0", Chunk, keys=keys), lambda chunk: chunk))
    client = stack.enter_context(Client(address, Chunk, keys=keys))
    chunk = Chunk(np.random.default_rng(0).integers(0, 256, 31 << 20, np.uint8), 0)
    for _ in range(3):
        assert np.array_equal(client.call(chunk, PATIENCE_S).actions, chunk.actions) and not client.dropped()


def test_idle_connections_make_way_for_new_ones_and_a_working_client_stays(stack, connect, address):
    robot = connect()
    idle = [stack.enter_context(tcp_socket(address)) for _ in range(listener.MAX_CLIENTS)]
    idle[0].settimeout(4)  # Sooner than ZeroMQ gives up on a handshake.
    wait_for_hang_up(idle[0])
    connect()
    assert not robot.dropped() and ask(robot, "still here") == "still here"


def test_a_web_page_cannot_post_a_request(connect, address, echo):
    """ZeroMQ's first protocol would read `P` as the length of a name, and the body as a message."""
    request = frame("from a page")
    head = b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n".ljust(ord("P") + 1)
    with tcp_socket(address) as stream:
        stream.sendall(head + b"\xff" + (len(request) + 1).to_bytes(8, "big") + b"\0" + request)
        wait_for_hang_up(stream)
    connect()
    assert echo.heard == ["hello"]
