"""The servers of a policy, in twoam's own protocol and in those of peers' clients."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from twoam_runtime.policy import Policy

DEFAULT_ADDRESS = {
    "twoam": "tcp://127.0.0.1:5555",
    "openpi": "ws://127.0.0.1:8000",
    "gr00t": "tcp://127.0.0.1:5555",
    "vla-eval": "ws://127.0.0.1:8000",
}
"""The port is the one that each protocol's clients try first."""


class PolicyServer(Protocol):
    address: str

    def serve(self, policy: Policy, ready: Callable[[], None] = ...) -> None:
        """Answer until `stop`. `ready` is called once requests are taken."""

    def stop(self) -> None:
        """Any thread may call this."""

    def close(self) -> None: ...


def bind(protocol: str, address: str, keys: str | Path | None = None) -> PolicyServer:
    module = {"twoam": "native", "vla-eval": "vla_eval"}.get(protocol, protocol)
    return import_module(f"{__name__}.{module}").bind(address, keys)
