"""Where a peer is, and whether other machines could reach it."""

import ipaddress
import socket
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from twoam.errors import InputError


class Address(NamedTuple):
    scheme: str
    host: str
    """A path, for ipc."""
    port: int
    """0 lets the system choose."""

    @classmethod
    def parse(cls, text: str, *schemes: str) -> "Address":
        """`text` must use one of `schemes`."""
        scheme, _, rest = text.strip().partition("://")
        scheme = scheme.lower()
        if scheme == "ipc" and scheme in schemes and rest:
            return cls(scheme, rest, 0)
        try:
            parts = urlsplit("//" + rest.removesuffix("/").replace(":*", ":0"))
            if scheme in schemes and parts.hostname and parts.port is not None and not any(parts[2:]):
                host = {"*": "0.0.0.0", "localhost": "127.0.0.1"}.get(parts.hostname, parts.hostname)
                return cls(scheme, host, parts.port)
        except ValueError:
            pass
        raise InputError(f"`{text}` is not a valid address here. Write it as {schemes[0]}://HOST:PORT")

    @property
    def is_local(self) -> bool:
        return self.scheme == "ipc" or is_loopback(self.host)

    @property
    def is_ipv6(self) -> bool:
        return self.scheme != "ipc" and ":" in self.host

    def for_socket(self) -> tuple[socket.AddressFamily, Any]:
        if self.scheme == "ipc":
            return socket.AF_UNIX, "\0" + self.host[1:] if self.host.startswith("@") else self.host
        return socket.AF_INET6 if self.is_ipv6 else socket.AF_INET, (self.host, self.port)

    def bind_error(self, reason: str) -> InputError:
        free = "path" if self.scheme == "ipc" else "port on an address of this machine"
        return InputError(f"cannot listen on {self}: {reason}. Give --bind a free {free}")

    def __str__(self) -> str:
        if self.scheme == "ipc":
            return f"ipc://{self.host}"
        return f"{self.scheme}://{f'[{self.host}]' if self.is_ipv6 else self.host}:{self.port}"


def free_port() -> int:
    """A loopback port for a child process that must be told where to listen."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_loopback(host: str) -> bool:
    """No name but `localhost` counts, because what a name resolves to can change."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
