"""The console's web server. It can move a robot, so it trusts neither other sites nor other users of this machine."""

import hmac
import re
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any

import msgspec

from twoam.errors import InputError, TwoamError
from twoam.messages import Command, Message
from twoam.operator import Button, ConsoleAccess, Jog
from twoam.steering import Repetitions
from twoam.trials import Mark, NextTask
from twoam_runtime.operator.console.relay import Relay

MAX_BODY_BYTES = 16 << 10
POLL_S = 0.5

_FILES = {
    "/": ("index.html", "text/html"),
    "/console.css": ("console.css", "text/css"),
    "/console.js": ("console.js", "text/javascript"),
    "/devices.js": ("devices.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
# Only the name can be rebound by another site. The port may differ, through an SSH tunnel.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class ButtonPress(Message, frozen=True, tag="press"):
    button: Button


class Overrule(Message, frozen=True, tag="overrule"):
    episode: str
    command: Command | None


class Correction(Message, frozen=True, tag="count"):
    episode: str
    done: Repetitions


Request = ButtonPress | Mark | NextTask | Jog | Overrule | Correction


class PageServer(ThreadingHTTPServer):
    def __init__(self, relay: Relay, access: ConsoleAccess) -> None:
        try:
            super().__init__(("127.0.0.1", access.port), _Handler)
        except OSError as error:
            raise InputError(f"the console cannot use port {access.port}: {error.strerror}. Choose another") from None
        self.relay, self.access = relay, ConsoleAccess(self.server_port, access.token)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # A tab that closes mid-reply is no fault.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 10

    def do_GET(self) -> None:
        if not self._admitted(needs_token=self.path not in _FILES):
            return
        if self.path in _FILES:
            name, kind = _FILES[self.path]
            self._send(HTTPStatus.OK, (files("twoam_runtime.operator.console") / "page" / name).read_bytes(), kind)
        elif asked := re.fullmatch(r"/state\?after=(\d{1,15})", self.path):
            self.server.relay.acknowledge(int(asked[1]))
            self._send(HTTPStatus.OK, self.server.relay.snapshot(int(asked[1]), POLL_S), "application/json")
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")

    def do_POST(self) -> None:
        if not self._admitted(needs_token=True):
            return
        length = self.headers.get("Content-Length", "")
        if self.path != "/input":
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page.")
        elif not re.fullmatch(r"\d{1,9}", length) or int(length) > MAX_BODY_BYTES:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"A request has at most {MAX_BODY_BYTES} bytes.")
        else:
            self._take(self.rfile.read(int(length)))

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal belongs to twoam-run."""

    def _take(self, body: bytes) -> None:
        try:
            request: Request = msgspec.json.decode(body, type=Request)
            if isinstance(request, ButtonPress):
                self.server.relay.press(request.button)
            elif isinstance(request, Mark | NextTask):
                self.server.relay.press(request)
            elif isinstance(request, Jog):
                self.server.relay.jog(request)
            elif isinstance(request, Correction):
                self.server.relay.correct_count(request.episode, request.done)
            else:
                self.server.relay.overrule(request.episode, request.command)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        except TwoamError as error:
            self._refuse(HTTPStatus.CONFLICT, str(error))
        else:
            self._send(HTTPStatus.OK, b"")

    def _admitted(self, needs_token: bool) -> bool:
        host = self.headers.get("Host", "")
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if not _LOOPBACK.fullmatch(host) or self.headers.get("Origin", f"http://{host}") != f"http://{host}":
            self._refuse(HTTPStatus.FORBIDDEN, "The console answers only its own page, on 127.0.0.1.")
        elif needs_token and not hmac.compare_digest(token.encode(), self.server.access.token.encode()):
            self._refuse(HTTPStatus.UNAUTHORIZED, "Open the link that twoam-run printed.")
        else:
            return True
        return False

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self.close_connection = True  # An unread body must not be taken for the next request.
        self._send(status, reason.encode())

    def _send(self, status: HTTPStatus, body: bytes, kind: str = "text/plain") -> None:
        self.send_response(status)
        headers = _HEADERS | {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (headers | ({"Connection": "close"} if self.close_connection else {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
