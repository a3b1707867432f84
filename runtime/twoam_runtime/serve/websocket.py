"""What the websocket protocols share: who may connect, the limits, and whose turn it is."""

import asyncio
import base64
import functools
import hmac
import socket
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from twoam.wire import keys as key_files
from twoam.wire.address import Address
from twoam.wire.eviction import MAX_CLIENTS, Activity, surplus
from twoam.wire.frames import MAX_MESSAGE_BYTES
from twoam.wire.router import STOP_CHECK_S
from twoam_runtime.policy import Policy
from twoam_runtime.protocols import QUIET_LOG
from twoam_runtime.serve.turns import InTurn, OwnThreads

MAX_FRAGMENTS = 1024

Run = Callable[..., Awaitable[Any]]
"""Calls a function with its arguments on another thread."""


class Answer(NamedTuple):
    frame: bytes | str | None = None
    then_close: bool = False


class Conversation(Protocol):
    """The messages of one client, and what is kept between them."""

    def greeting(self) -> bytes | None: ...

    def answer(self, frame: bytes | str) -> Answer:
        """Errors are part of the answer."""


class WebsocketServer:
    def __init__(
        self,
        address: str,
        keys: str | Path | None,
        open_conversation: Callable[[Policy], Conversation],
        health: tuple[str, str],
        side_by_side: bool = False,
    ) -> None:
        """`health` is the path that says the server is up, and its answer.

        Conversations that wait for more than the policy run `side_by_side`, and take turns only at the policy.
        """
        parsed = Address.parse(address, "ws", "tcp")._replace(scheme="ws")
        folder = key_files.require(parsed, keys)
        self._token = key_files.token(folder) if folder else None
        self._open_conversation, self._health, self._side_by_side = open_conversation, health, side_by_side
        self._stopped = threading.Event()
        self._clients: dict[ServerConnection, Activity] = {}
        """In the order in which they connected."""
        try:
            family, place = parsed.for_socket()
            self._socket = socket.create_server(place, family=family)
        except OSError as error:
            raise parsed.bind_error(str(error.strerror).partition(" (while")[0]) from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio skips it for a socket made so.
        self.address = str(parsed._replace(port=self._socket.getsockname()[1]))

    def serve(self, policy: Policy, ready: Callable[[], None] = lambda: None) -> None:
        # One worker, whose queue holds at most one message of each client, so they take turns.
        with ThreadPoolExecutor(1, "policy") as worker:
            asyncio.run(self._serve(policy, worker, ready))

    def stop(self) -> None:
        self._stopped.set()

    def close(self) -> None:
        self._socket.close()

    async def _serve(self, policy: Policy, worker: ThreadPoolExecutor, ready: Callable[[], None]) -> None:
        run: Run = functools.partial(asyncio.get_running_loop().run_in_executor, worker)
        if self._side_by_side:
            policy, run = Policy(InTurn(policy, worker)), OwnThreads(MAX_CLIENTS).run
        tasks: dict[ServerConnection, Any] = {}

        async def converse(client: ServerConnection) -> None:
            tasks[client] = asyncio.current_task()
            try:
                with suppress(ConnectionClosed):
                    await self._converse(client, self._open_conversation(policy), run)
            finally:
                del tasks[client]
                self._clients.pop(client, None)

        async with serve(
            converse,
            sock=self._socket,
            process_request=self._admit,
            compression=None,
            max_size=MAX_MESSAGE_BYTES,
            max_queue=1,
            open_timeout=5,
            close_timeout=1,
            ping_timeout=None,  # A client may be too busy simulating to answer pings.
            logger=QUIET_LOG,
        ):
            ready()
            try:
                while not self._stopped.is_set():
                    await asyncio.sleep(STOP_CHECK_S)
            finally:
                for client in self._clients:
                    client.transport.abort()  # A polite close would wait on those that do not read.
                for task in tasks.values():
                    task.cancel()  # It may be waiting for a VLM.

    async def _converse(self, client: ServerConnection, conversation: Conversation, run: Run) -> None:
        self._clients[client] = Activity()
        for evicted in surplus(self._clients):
            del self._clients[evicted]
            evicted.transport.abort()
        if greeting := conversation.greeting():
            await client.send(greeting)
        while True:
            frame = await _receive(client)
            if client not in self._clients:
                return None  # It was evicted with this message unread.
            self._clients[client] = Activity(time.monotonic())
            answer = await run(conversation.answer, frame)
            if answer.frame is not None:
                await client.send(answer.frame)
            if answer.then_close:
                return await client.close(CloseCode.INTERNAL_ERROR, "The error is in the previous frame.")

    def _admit(self, client: ServerConnection, request: Request) -> Response | None:
        if request.path == self._health[0]:
            return client.respond(HTTPStatus.OK, self._health[1])
        # Any page may open a websocket to loopback. A browser always says which, and no robot client does.
        if "Origin" in request.headers:
            return client.respond(HTTPStatus.FORBIDDEN, "Web pages may not use this server.\n")
        offered = "".join(request.headers.get_all("Authorization"))
        if self._token and not hmac.compare_digest(_secret(offered), self._token.encode()):
            return client.respond(HTTPStatus.UNAUTHORIZED, "This server needs the token from its key folder.\n")
        return None


async def _receive(client: ServerConnection) -> bytes | str:
    """`client.recv`, with a limit on fragments too: empty ones count for nothing against the limit on size."""
    fragments = []
    async for fragment in client.recv_streaming():
        fragments.append(fragment)
        if len(fragments) > MAX_FRAGMENTS:
            client.transport.abort()
            raise ConnectionClosed(None, None)
    return fragments[0][:0].join(fragments)  # type: ignore[arg-type]


def _secret(authorization: str) -> bytes:
    """openpi sends `Api-Key TOKEN`. vla-eval has no token, but its library sends the password of ws://USER:TOKEN@…"""
    scheme, _, value = authorization.partition(" ")
    with suppress(ValueError):
        return base64.b64decode(value).partition(b":")[2] if scheme.lower() == "basic" else value.encode()
    return b""
