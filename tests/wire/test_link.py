"""A client and a server over real sockets. Handlers wait on events, so no test depends on how fast the machine is."""

import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import zmq

from support.link import ask, frame, zeromq_socket
from support.serving import PATIENCE_S, eventually, running
from twoam import Chunk, Command, TwoamError
from twoam.errors import InputError
from twoam.wire import Client, RemoteError, Server, Unreachable, VersionError, WireError


@contextmanager
def held_up(client, echo):
    """The server is busy for the block, and what is sent in it has arrived by the end."""
    client.submit(Command("wait"), PATIENCE_S)
    eventually(lambda: "wait" in echo.heard)
    yield
    time.sleep(0.5)
    echo.go.set()


def test_submit_and_poll_do_not_wait_for_a_busy_server(connect, echo):
    client = connect()
    client.submit(Command("wait"), PATIENCE_S)
    assert client.poll() is None and client.busy
    echo.go.set()
    assert eventually(client.poll) == Command("wait")
    assert not client.busy and client.poll() is None


def test_a_late_reply_is_dropped(connect, echo):
    client = connect()
    with pytest.raises(Unreachable, match=r"did not answer within 0\.05 s"):
        client.call(Command("wait"), 0.05)
    echo.go.set()
    assert ask(client, "next") == "next"


def test_the_reply_to_a_replaced_request_is_dropped_and_only_the_newest_runs(connect, echo):
    client = connect()
    with held_up(client, echo):
        client.submit(Command("stale"), PATIENCE_S)
        client.submit(Command("fresh"), PATIENCE_S)
    assert client.poll(PATIENCE_S) == Command("fresh")
    assert echo.heard == ["hello", "wait", "fresh"]


def test_a_request_whose_deadline_passed_in_the_queue_is_not_run(connect, dealer, echo):
    dealer.send(frame("expired", timeout_s=1e-9))
    time.sleep(0.2)
    dealer.send(frame("in time"))
    assert b"in time" in dealer.recv() and echo.heard == ["in time"]


def test_a_buffer_is_not_reused_while_zeromq_may_still_read_it(stack):
    router = stack.enter_context(zmq.Context.instance().socket(zmq.ROUTER))
    router.rcvhwm, router.rcvbuf, router.rcvtimeo = 1, 1 << 16, 1000 * PATIENCE_S  # So most requests wait unsent.
    client = stack.enter_context(Client(f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}", Command))
    client.submit(Command("connect"), PATIENCE_S)
    eventually(lambda: client.poll() or router.poll(0))
    for value in range(1, 6):
        client.submit(Chunk(np.full(6 << 20, value, np.uint8), 0), PATIENCE_S)
    assert [router.recv_multipart()[1][-1000:][0] for _ in range(6)][1:] == [1, 2, 3, 4, 5]


def test_the_server_may_start_late_and_restart(tmp_path, echo):
    address = f"ipc://{tmp_path}/link"
    with Client(address, Command) as client:
        with pytest.raises(Unreachable, match="cannot reach"):
            client.call(Command("lost"), 0.05)
        client.submit(Command("early"), PATIENCE_S)
        with running(Server(address, Command), echo):
            assert client.poll(PATIENCE_S) == Command("early")
            assert not client.dropped()
        eventually(client.dropped)
        assert not client.dropped()
        for text in ("second", "third"):
            with running(Server(address, Command), echo):
                assert ask(client, text) == text
            time.sleep(0.1)
    assert echo.heard == ["early", "second", "third"]


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (InputError("too long"), InputError, "too long"),
        (TwoamError("the VLM is down"), RemoteError, "the VLM is down"),
        (KeyError("bug"), RemoteError, "failed with KeyError"),
    ],
)
def test_errors_keep_their_kind_and_serving_goes_on(stack, error, kind, text):
    def handle(command):
        if command.subtask == "fail":
            raise error
        return command

    address = stack.enter_context(running(Server("tcp://127.0.0.1:0", Command), handle))
    client = stack.enter_context(Client(address, Command))
    with pytest.raises(kind, match=text):
        ask(client, "fail")
    assert ask(client, "again") == "again"


def test_garbage_is_refused_and_serving_goes_on(connect, dealer):
    for garbage, cause in [(b"\x80\x04pickle", b"not a twoam message"), (b"2AM\7", b"speaks version 7")]:
        dealer.send(garbage)
        reply = dealer.recv()
        assert reply.startswith(b"2AM\1") and cause in reply
    connect()


@pytest.mark.parametrize(
    ("reply", "kind", "text"), [(b"2AM\2", VersionError, "version 2"), (b"?", WireError, "protocol")]
)
def test_a_client_names_a_server_of_another_version_or_protocol(stack, reply, kind, text):
    router = stack.enter_context(zmq.Context.instance().socket(zmq.ROUTER))
    client = stack.enter_context(Client(f"tcp://127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}", Command))
    client.submit(Command("hello"), PATIENCE_S)
    eventually(lambda: client.poll() or router.poll(0))
    router.send_multipart([router.recv_multipart()[0], reply])
    with pytest.raises(kind, match=text):
        client.poll(PATIENCE_S)


def test_the_robot_goes_first_and_a_flood_counts_as_one_request(connect, dealer, echo):
    first, others, robot = connect(), [connect() for _ in range(3)], connect(urgent=True)
    with held_up(first, echo):
        for _ in range(5):
            dealer.send(frame("flood"))
        for other in others:
            other.submit(Command("other"), PATIENCE_S)
        robot.submit(Command("robot"), PATIENCE_S)
    assert all(client.poll(PATIENCE_S) for client in [robot, *others]) and dealer.recv()
    after = echo.heard[echo.heard.index("wait") + 1 :]
    assert after[0] == "robot" and sorted(after[1:]) == ["flood", "other", "other", "other"]


def test_a_client_finds_its_server_after_a_stranger_held_the_port(echo):
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        address = f"tcp://127.0.0.1:{stranger.getsockname()[1]}"
        client = Client(address, Command)
        with stranger.accept()[0] as stream:
            stream.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n".ljust(200, b"\0"))
            with pytest.raises(WireError):
                client.call(Command("lost"), 0.3)
    with client, running(Server(address, Command), echo):
        assert ask(client, "found") == "found"


def test_a_file_in_the_way_of_an_ipc_address_is_kept(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="already in use"):
        Server(f"ipc://{tmp_path}/notes", Command)
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_req_socket_with_heartbeats_and_request_numbers_is_served(stack, address, keys, echo):
    options = {zmq.HEARTBEAT_IVL: 50, zmq.HEARTBEAT_TIMEOUT: 1000, zmq.REQ_CORRELATE: 1, zmq.ROUTING_ID: b"x" * 255}
    client = stack.enter_context(zeromq_socket(zmq.REQ, address, keys, options))
    client.send(frame("wait"))
    time.sleep(1.2)
    echo.go.set()
    assert b"wait" in client.recv()


def test_closing_leaves_no_thread_and_no_descriptor(keys, echo):
    def in_use():
        return set(threading.enumerate()), psutil.Process().num_fds()

    def serve_once():
        with running(Server("tcp://127.0.0.1:0", Command, keys=keys), echo) as address:
            client = Client(address, Command, keys=keys)
            ask(client, "hello")
        client.close()

    serve_once()
    threads, descriptors = in_use()
    for _ in range(3):
        serve_once()
    eventually(lambda: in_use()[0] <= threads and in_use()[1] <= descriptors)


def test_a_port_in_use_is_named(address, keys):
    with pytest.raises(InputError, match="already in use"):
        Server(address, Command, keys=keys)


@pytest.mark.parametrize("text", ["5555", "127.0.0.1:5555", "tcp://127.0.0.1", "tcp://127.0.0.1:99999", "ws://[::1]:1"])
def test_a_malformed_address_shows_the_form(text):
    with pytest.raises(InputError, match="tcp://HOST:PORT"):
        Client(text, Command)
