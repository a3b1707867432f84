import threading
from contextlib import ExitStack

import pytest
import zmq

from support.link import ask, zeromq_socket
from support.serving import PATIENCE_S, running
from twoam import Command
from twoam.wire import Client, Server
from twoam_runtime.cli.keys import main


class Echo:
    """Stops at the subtask `wait` until `go` is set."""

    def __init__(self):
        self.heard, self.go = [], threading.Event()

    def __call__(self, command):
        self.heard.append(command.subtask)
        if command.subtask == "wait":
            assert self.go.wait(PATIENCE_S)
        return command


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture(params=["plain", "keyed"])
def keys(request, tmp_path):
    if request.param == "plain":
        return None
    assert main([str(tmp_path / "keys")]) == 0
    return tmp_path / "keys"


@pytest.fixture
def bind(request, tmp_path):
    """TCP, unless the test asks for others."""
    places = {"tcp": "tcp://127.0.0.1:0", "ipc": f"ipc://{tmp_path}/link", "abstract": f"ipc://@{tmp_path}/link"}
    return places[getattr(request, "param", "tcp")]


@pytest.fixture
def address(stack, echo, keys, bind):
    address = stack.enter_context(running(Server(bind, Command, keys=keys), echo))
    stack.callback(echo.go.set)
    return address


@pytest.fixture
def connect(stack, address, keys):
    def connect(**options):
        client = stack.enter_context(Client(address, Command, keys=keys, **options))
        assert ask(client, "hello") == "hello"
        return client

    return connect


@pytest.fixture
def dealer(stack, address, keys):
    return stack.enter_context(zeromq_socket(zmq.DEALER, address, keys))
