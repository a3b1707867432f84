"""The side of a link that answers."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from twoam.errors import InputError, TwoamError
from twoam.messages import Message
from twoam.wire import frames
from twoam.wire import keys as key_files
from twoam.wire.address import Address
from twoam.wire.request_queue import Request
from twoam.wire.router import Router

MAX_ERROR_CHARS = 2000


class Server:
    """Binds at once. `request` is the type of the requests, or a union of tagged ones."""

    def __init__(self, address: str, request: Any, *, keys: str | Path | None = None) -> None:
        parsed = Address.parse(address, "tcp", "ipc")
        self._reader, self._writer = frames.Reader(request), frames.Writer()
        self._router = Router(parsed, key_files.require(parsed, keys))
        self.address = str(self._router.address)
        """With the real port, where 0 was asked for."""

    def serve(self, handler: Callable[[Any], Message]) -> None:
        """Answer one request at a time until `stop`. What `handler` raises goes to the client, and serving goes on."""
        for request in self._router:
            self._answer(request, handler)

    def stop(self) -> None:
        """Make `serve` return. Any thread may call this."""
        self._router.stop()

    def close(self) -> None:
        """Call it after `serve` has returned."""
        self._router.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self, request: Request, handler: Callable[[Any], Message]) -> None:
        request_id, message = 0, None
        try:
            header = frames.read_header(request.body)
            request_id = header.request_id
            if time.monotonic() - request.arrived_s > header.timeout_s:
                return  # Its client has given up.
            message = self._reader.read(request.body, header)
            self._router.reply(request, self._writer.write(handler(message), request_id))
        except Exception as error:
            failure = frames.Failure(isinstance(error, InputError), explain(error))
            self._router.reply(request, self._writer.write(failure, request_id, frames.FAILED), message is None)


def explain(error: Exception) -> str:
    """What to tell a client whose request raised `error`. A bug's traceback goes to this process's log."""
    text = str(error)
    if not isinstance(error, TwoamError):
        logging.getLogger(__name__).error("a request failed", exc_info=error)
        text = f"the server failed with {type(error).__name__}: {error}"
    return text[:MAX_ERROR_CHARS].encode(errors="replace").decode()
