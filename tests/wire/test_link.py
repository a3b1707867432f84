"""A client and a server over real sockets. Handlers wait on events, so no test depends on how fast the machine is."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
import zmq

from support.link import GREETING, ask, frame, zeromq_router, zeromq_socket
from support.serving import PATIENCE_S, eventually, running
from twoam import Chunk, Command, TwoamError
from twoam.errors import InputError
from twoam.wire import Client, RemoteError, Server, Unreachable, VersionError, WireError
from twoam.wire.address import free_port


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


def test_a_reply_sent_just_before_closing_arrives(keys):
    for _ in range(5):
        server = Server("tcp://127.0.0.1:0", Command, keys=keys)
        with zeromq_socket(zmq.DEALER, server.address, keys) as dealer:
            with server:
                dealer.send(frame("last words"))
                server.serve(lambda command, server=server: server.stop() or command)
            assert b"last words" in dealer.recv()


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


def test_a_buffer_is_not_reused_while_it_may_still_be_read(stack, keys):
    router, address = zeromq_router(stack, keys, {zmq.RCVHWM: 1, zmq.RCVBUF: 1 << 16})  # So most requests wait unsent.
    client = stack.enter_context(Client(address, Command, keys=keys))
    client.submit(Command("connect"), PATIENCE_S)
    eventually(lambda: client.poll() or router.poll(0))
    for value in range(1, 6):
        client.submit(Chunk(np.full(6 << 20, value, np.uint8), 0), PATIENCE_S)
    assert [router.recv_multipart()[1][-1000:][0] for _ in range(6)][1:] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_the_server_may_start_late_and_restart(tmp_path, echo, keys, scheme):
    address = f"ipc://{tmp_path}/link" if scheme == "ipc" else f"tcp://127.0.0.1:{free_port()}"
    with Client(address, Command, keys=keys) as client:
        with pytest.raises(Unreachable, match="cannot reach"):
            client.call(Command("lost"), 0.05)
        client.submit(Command("early"), PATIENCE_S)
        with running(Server(address, Command, keys=keys), echo):
            assert client.poll(PATIENCE_S) == Command("early")
            assert not client.dropped()
        eventually(client.dropped)
        assert not client.dropped()
        for text in ("second", "third"):
            with running(Server(address, Command, keys=keys), echo):
                assert ask(client, text) == text
            time.sleep(0.1)
    assert echo.heard == ["early", "second", "third"]


def test_a_first_request_leaves_without_a_poll(stack, address, keys, echo):
    client = stack.enter_context(Client(address, Command, keys=keys))
    time.sleep(0.5)
    client.submit(Command("first"), PATIENCE_S)
    eventually(lambda: echo.heard == ["first"])


def test_nothing_is_sent_to_a_server_that_never_greets(stack, keys):
    frozen = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    client = Client(f"tcp://127.0.0.1:{frozen.getsockname()[1]}", Command, keys=keys)
    with client, pytest.raises(Unreachable, match="cannot reach"):
        client.call(Command("stale"), 0.2)
    assert len(stack.enter_context(frozen.accept()[0]).recv(1000)) <= 64


def test_a_break_is_noticed_behind_a_reply_that_nobody_wants(echo, keys):
    with running(Server("tcp://127.0.0.1:0", Command, keys=keys), echo) as address:
        client = Client(address, Command, keys=keys)
        ask(client, "hello")
        client.submit(Command("unwanted"), PATIENCE_S)
        client.cancel()
        eventually(lambda: "unwanted" in echo.heard)
    with client:
        eventually(client.dropped)
    assert not client.dropped()


def test_a_program_exits_with_a_request_half_sent(stack):
    _, address = zeromq_router(stack, None, {zmq.RCVHWM: 1, zmq.RCVBUF: 1 << 16})
    program = f"""
import numpy, twoam, twoam.wire
client = twoam.wire.Client({address!r}, twoam.Command)
for _ in range(5):
    client.submit(twoam.Chunk(numpy.zeros(30 << 20, "u1"), 0), 60)
    client.poll(0.2)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE_S)


def test_a_peer_that_stops_reading_sends_no_sigpipe(tmp_path):
    program = f"""
import signal, socket, numpy, twoam, twoam.wire
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
server = socket.socket(socket.AF_UNIX)
server.bind("{tmp_path}/link")
server.listen()
client = twoam.wire.Client("ipc://{tmp_path}/link", twoam.Command)
stream = server.accept()[0]
stream.sendall({GREETING.replace(b"DEALER", b"ROUTER")})
client.submit(twoam.Chunk(numpy.zeros(30 << 20, "u1"), 0), 60)
client.poll(0.3)
assert b"2AM" in stream.recv(1000)
stream.shutdown(socket.SHUT_RD)
stream.recv(1 << 20)
client.poll(0.3)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=PATIENCE_S)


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
    router, address = zeromq_router(stack, None)
    client = stack.enter_context(Client(address, Command))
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


def test_a_robot_that_connects_and_sends_much_during_a_request_is_next(stack, tmp_path, keys, echo):
    def handle(request):
        return echo(Command("wait" if request.infer_ms else f"{request.actions.size} bytes"))

    address = stack.enter_context(running(Server(f"ipc://{tmp_path}/link", Chunk, keys=keys), handle))
    stack.callback(echo.go.set)
    first, other = (stack.enter_context(Client(address, Command, keys=keys)) for _ in range(2))
    first.submit(Chunk(np.zeros(1, np.uint8), 1), PATIENCE_S)
    eventually(lambda: first.poll() or echo.heard)
    robot = stack.enter_context(Client(address, Command, keys=keys, urgent=True))
    for client, size in ((other, 1), (robot, 30_000_000)):
        client.submit(Chunk(np.zeros(size, np.uint8), 0), PATIENCE_S)
        assert client.poll(1) is None
    echo.go.set()
    assert robot.poll(PATIENCE_S) and other.poll(PATIENCE_S)
    assert echo.heard == ["wait", "30000000 bytes", "1 bytes"]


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
            with pytest.raises(InputError):
                client.call(Chunk(np.zeros(16 << 20, np.uint8), 0), PATIENCE_S)
        client.close()

    serve_once()
    threads, descriptors = in_use()
    for _ in range(3):
        serve_once()
    eventually(lambda: in_use()[0] <= threads and in_use()[1] <= descriptors)


@pytest.mark.parametrize("bind", ["tcp", "ipc", "abstract"], indirect=True)
def test_an_address_in_use_is_named_and_its_server_stays_reachable(address, keys, connect):
    with pytest.raises(InputError, match="already in use"):
        Server(address, Command, keys=keys)
    connect()


@pytest.mark.parametrize("text", ["5555", "127.0.0.1:5555", "tcp://127.0.0.1", "tcp://127.0.0.1:99999", "ws://[::1]:1"])
def test_a_malformed_address_shows_the_form(text):
    with pytest.raises(InputError, match="tcp://HOST:PORT"):
        Client(text, Command)


def test_an_address_that_zeromq_refuses_is_named():
    with pytest.raises(InputError, match=r"cannot connect to ipc:///x+: File name too long"):
        Client("ipc:///" + "x" * 200, Command)
