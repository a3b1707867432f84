"""The side of a link that asks."""

import math
import time
import weakref
from pathlib import Path
from typing import Any, Generic, TypeVar

from twoam.errors import InputError
from twoam.forks import after_fork
from twoam.messages import Message
from twoam.wire import frames
from twoam.wire import keys as key_files
from twoam.wire.address import Address
from twoam.wire.dealer import ClientKeys, Dealer, Disconnected
from twoam.wire.errors import HungUp, RemoteError, Unreachable, WireError, blaming
from twoam.wire.socket_options import QUEUED_MESSAGES

Reply = TypeVar("Reply")


class Client(Generic[Reply]):
    """Keeps one request in flight. The server need not be up yet, and may restart. For one thread at a time.

    In a forked child it makes a connection of its own.

    `reply` is the type of the answers, or a union of tagged ones. A server takes `urgent` clients' requests first.
    """

    def __init__(
        self, address: str, reply: type[Reply] | Any, *, keys: str | Path | None = None, urgent: bool = False
    ) -> None:
        self.address = Address.parse(address, "tcp", "ipc")
        self._keys: ClientKeys | None = None
        if folder := key_files.require(self.address, keys):
            own, server = key_files.key_pair(folder / "client.key_secret"), key_files.public_key(folder / "server.key")
            self._keys = ClientKeys(*own, server)
        self._flags = frames.URGENT if urgent else 0
        self._reply_type = reply
        self._request_id = 0
        self._unsent: Any = None
        self._deadline: float | None = None
        self._timeout_s = 0.0
        self._make_codecs()
        self._open()
        after_fork(self, Client._make_codecs)  # Another thread may have been in the middle of a message.

    @property
    def busy(self) -> bool:
        """A request awaits its reply."""
        return self._deadline is not None

    def call(self, request: Message, timeout_s: float) -> Reply:
        """Ask, and wait for the answer."""
        self.submit(request, timeout_s)
        reply = self.poll(math.inf)
        assert reply is not None  # The deadline comes first.
        return reply

    def submit(self, request: Message, timeout_s: float) -> None:
        """Start a request without waiting. It replaces the one in flight, whose reply will be dropped."""
        if not self._close_dealer.alive:
            raise WireError(f"the connection to {self.address} has been closed")
        if not timeout_s > 0:
            raise InputError(f"timeout_s must be above 0, not {timeout_s}")
        self.cancel()
        if self._dealer.inherited:
            self._reopen()
        self._request_id = self._request_id % 0xFFFFFFFF + 1
        self._unsent = self._writer.write(request, self._request_id, self._flags, self._dealer.allocate)
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self.dropped()  # A break from before this request is no reason to fail it.
        self._send(timeout_s)

    def poll(self, wait_s: float = 0.0) -> Reply | None:
        """The reply if it comes within `wait_s`, else None. Raises, once, when the request has failed."""
        if self._deadline is None:
            return None
        deadline, now = self._deadline, time.monotonic()
        until = min(deadline, now + wait_s)
        try:
            if self._dealer.inherited:
                raise WireError(f"the request to {self.address} was made before this process forked. Ask again")
            while True:
                frame = self._receive(min(max(until - now, 0), 1))
                now = time.monotonic()
                if self._unsent is not None:
                    self._send(deadline - now)
                elif frame is not None and (reply := self._read(frame)) is not None:
                    self.cancel()
                    return reply
                if now >= deadline:
                    raise self._on_timeout()
                if now >= until:
                    return None
        except BaseException:
            self.cancel()
            raise

    def dropped(self) -> bool:
        """True once, if the connection broke after the last reply. With a request in flight, `poll` says so instead."""
        if not self._close_dealer.alive or self._dealer.inherited or (self.busy and self._unsent is None):
            return False
        try:
            for _ in range(QUEUED_MESSAGES):  # Replies that nobody wants may lie ahead of the break.
                if self._dealer.receive(0, sending=False) is None:
                    break
        except Disconnected:
            answered = self._answered
            self._reopen()
            return answered
        return False

    def cancel(self) -> None:
        """Forget the request in flight. Its reply will be dropped."""
        self._unsent = self._deadline = None

    def close(self) -> None:
        self.cancel()
        self._close_dealer()

    def __enter__(self) -> "Client[Reply]":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, left_s: float) -> None:
        """If there is no connection yet, `poll` tries again."""
        if left_s > 0:
            frames.set_timeout(self._unsent, left_s)
            if self._dealer.send(self._unsent):
                self._unsent = None

    def _receive(self, wait_s: float) -> memoryview | None:
        try:
            return self._dealer.receive(wait_s, sending=self._unsent is not None)
        except Disconnected as disconnected:
            refused = disconnected.refused
        self._on_disconnected(refused)
        return None

    def _read(self, frame: memoryview) -> Reply | None:
        """None for the reply to an earlier request."""
        with blaming(self.address):
            header = frames.read_header(frame)
            self._answered = True
            if header.request_id != self._request_id:
                return None
            self._dealer.answered()
            if not header.flags & frames.FAILED:
                return self._replies.read(frame, header)
            failure = self._failures.read(frame, header)
        raise InputError(failure.text) if failure.invalid else RemoteError(failure.text)

    def _on_disconnected(self, refused: bool) -> None:
        if refused:
            self._reopen()
            raise Unreachable(f"{self.address} refused the connection. Both sides need keys from one twoam-keys folder")
        if self._unsent is None:
            self._reopen()
            raise HungUp(f"{self.address} closed the connection before it answered")
        self._turned_away = True

    def _on_timeout(self) -> Unreachable:
        if self._unsent is not None:
            if self._turned_away:  # ZeroMQ gives up for good on a peer that broke its protocol.
                self._reopen()
            return Unreachable(
                f"cannot reach {self.address} within {self._timeout_s:g} s. "
                "Check that it is running, and that both sides use one --protocol, and the same keys or none"
            )
        self._reopen()  # The connection may be dead with neither side told, and a new one finds out soonest.
        return Unreachable(f"{self.address} did not answer within {self._timeout_s:g} s")

    def _make_codecs(self) -> None:
        self._writer = frames.Writer()
        self._replies, self._failures = frames.Reader(self._reply_type), frames.Reader(frames.Failure)

    def _open(self) -> None:
        self._dealer = Dealer(self.address, self._keys)
        self._answered = self._turned_away = False
        self._close_dealer = weakref.finalize(self, self._dealer.close)
        self._close_dealer.atexit = False  # A daemon thread may still be using it.

    def _reopen(self) -> None:
        self._close_dealer()
        self._open()
