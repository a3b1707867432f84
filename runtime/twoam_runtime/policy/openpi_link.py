"""The client's end of openpi's protocol."""

import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.protocol import State
from websockets.sync.client import ClientConnection, connect

from twoam.errors import InputError
from twoam.forks import after_fork
from twoam.wire import RemoteError, Unreachable
from twoam.wire.address import Address
from twoam.wire.errors import blaming
from twoam.wire.frames import MAX_MESSAGE_BYTES, check_size
from twoam.wire.server import MAX_ERROR_CHARS
from twoam_runtime.protocols import QUIET_LOG, openpi, packing


class OpenpiLink:
    """A websocket that reconnects. Replies carry no request id, so a connection that misses one is given up."""

    _websocket: ClientConnection | None

    def __init__(self, address: Address, token: str | None, timeout_s: float) -> None:
        if not 0 < timeout_s < threading.TIMEOUT_MAX:
            raise InputError(f"timeout_s must be above 0 and finite, not {timeout_s}")
        self.address, self._timeout_s = address, timeout_s
        self._headers = {"Authorization": f"Api-Key {token}"} if token else {}
        self._start_afresh()
        after_fork(self, OpenpiLink._start_afresh)
        with self._guarded():
            self._websocket, self.offer = self._connect()

    def ask(self, request: dict[str, Any]) -> dict[Any, Any]:
        frame = packing.pack(request, packing.openpi_array)
        check_size(len(frame))
        self.dropped()
        with self._lock, self._guarded():
            if self._websocket is None:
                self._websocket, offer = self._connect()
                if _identity(offer) != _identity(self.offer):
                    raise RemoteError(f"{self.address} now runs another policy than the one this client connected to")
            self._websocket.send(frame)
            reply = self._websocket.recv(self._timeout_s)
            if isinstance(reply, str) and self.offer and reply.startswith(openpi.REFUSAL):
                raise InputError(reply.removeprefix(openpi.REFUSAL)[:MAX_ERROR_CHARS])
            if isinstance(reply, str):  # A traceback, whose last line says what went wrong.
                cause = reply.strip().rpartition("\n")[2]
                raise RemoteError(f"{self.address} failed: {cause[:MAX_ERROR_CHARS]}")
            with blaming(self.address):
                return packing.unpack(reply)

    def dropped(self) -> bool:
        websocket = self._websocket
        if websocket is None or websocket.state is State.OPEN or self._lock.locked():
            return False
        self._websocket = None
        return True

    def close(self) -> None:
        websocket, self._websocket = self._websocket, None
        if websocket is not None:
            websocket.close()

    def _start_afresh(self) -> None:
        """A forked child must not close its parent's websocket, which would end it for both."""
        self._lock = threading.Lock()
        self._websocket = None

    def _connect(self) -> tuple[ClientConnection, openpi.Offer | None]:
        # A socket of our own takes no proxy or redirect, and can have a time limit on sending, which websockets lacks.
        stream = socket.create_connection((self.address.host, self.address.port), self._timeout_s)
        stream.settimeout(None)
        seconds, fraction = divmod(self._timeout_s, 1)
        stream.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", int(seconds), int(1e6 * fraction)))
        opening = connect(
            str(self.address._replace(scheme="ws")),
            sock=stream,
            additional_headers=self._headers,
            compression=None,
            max_size=MAX_MESSAGE_BYTES,
            open_timeout=self._timeout_s,
            close_timeout=0.1,
            ping_interval=None,  # openpi's server answers no ping while it infers.
            logger=QUIET_LOG,
        )
        self._websocket = websocket = opening.__enter__()  # The one way to open it that every version supports.
        try:
            self.metadata = packing.unpack(websocket.recv(self._timeout_s))
        except TimeoutError:
            raise Unreachable(f"{self.address} sent no metadata. Check that it speaks openpi's protocol") from None
        return websocket, openpi.read_offer(self.metadata, self.address)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise Unreachable(f"{self.address} did not answer in time (timeout_s is {self._timeout_s:g})") from None
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                raise Unreachable(f"{self.address} refused the token. Put its API key in KEYS/token") from None
            if isinstance(error, OSError | EOFError | WebSocketException):
                raise Unreachable(f"cannot reach {self.address}: {error}. Check that the server is running") from None
            raise


def _identity(offer: openpi.Offer | None) -> object:
    return offer and (offer.contract, offer.bundle_hash)
