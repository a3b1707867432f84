"""An input device that a script works. It sends what the console's page sends, so every check on a real one applies."""

import json
import threading
from http import HTTPStatus
from http.client import HTTPConnection
from typing import Any
from urllib.parse import urlsplit

import msgspec

from twoam.errors import InputError, TwoamError
from twoam.messages import Command, Message
from twoam.operator import Jog, Press, Twist
from twoam_runtime.operator.console.web import ButtonPress, Overrule

REPORT_S = 0.03
TIMEOUT_S = 5.0


class VirtualDevice:
    """`url` is the console's link, as twoam-run prints it. The device starts at rest, and reports until closed."""

    def __init__(self, url: str, name: str = "virtual device") -> None:
        self._url = urlsplit(url)
        if self._url.scheme != "http" or not self._url.fragment:
            raise InputError("give the console's whole link as twoam-run printed it, with the part after the #")
        self._jog, self._serial = Jog(name), 0
        self._failure: TwoamError | None = None
        self._closing = threading.Event()
        self._request("/input", self._jog)
        self._thread = threading.Thread(target=self._report, name=name, daemon=True)
        self._thread.start()

    def move(self, x: float = 0, y: float = 0, z: float = 0, rx: float = 0, ry: float = 0, rz: float = 0) -> None:
        """Hold the dead-man's control, with each axis deflected from -1 to 1, until the next call."""
        twist: Twist = float(x), float(y), float(z), float(rx), float(ry), float(rz)
        self._jog = Jog(self._jog.device, True, twist)

    def let_go(self) -> None:
        self._jog = Jog(self._jog.device)

    def press(self, press: Press) -> None:
        """A button's name, a `Mark` or a `NextTask`."""
        self._request("/input", ButtonPress(press) if isinstance(press, str) else press)

    def send(self, command: Command | None) -> None:
        """The page's Send, or with None its Hand back. A command ends once `status` has not been called for 3 s."""
        self._request("/input", Overrule(self.status()["episode"], command))

    def status(self) -> dict[str, Any]:
        """The fields of the next `twoam.operator.Status`, as the page gets them. Views are JPEGs in base64."""
        while self._failure is None:
            page = json.loads(self._request(f"/state?after={self._serial}"))
            self._serial = page["serial"]
            if "status" in page:
                return page["status"]
        raise self._failure

    def close(self) -> None:
        """Like pulling the cable: if the dead-man's control is held, the run holds the arm."""
        self._closing.set()
        self._thread.join()

    def __enter__(self) -> "VirtualDevice":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _report(self) -> None:
        try:
            while not self._closing.wait(REPORT_S):
                self._request("/input", self._jog)
        except TwoamError as error:
            self._failure = error

    def _request(self, path: str, message: Message | None = None) -> bytes:
        body = None if message is None else msgspec.json.encode(message)
        connection = HTTPConnection(self._url.netloc, timeout=TIMEOUT_S)
        try:
            connection.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {self._url.fragment}"})
            response = connection.getresponse()
            answer = response.read()
        except OSError as error:
            raise TwoamError(f"the console at {self._url.netloc} does not answer: {error}") from None
        finally:
            connection.close()
        if response.status != HTTPStatus.OK:
            raise TwoamError(f"the console refused that: {answer.decode(errors='replace')}")
        return answer
