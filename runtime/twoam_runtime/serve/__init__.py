"""The servers of a policy, in twoam's own protocol and in those of peers' clients."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from twoam.errors import InputError
from twoam_runtime.policy import Policy
from twoam_runtime.serve.episode import ServedAgent

DEFAULT_ADDRESS = {
    "twoam": "tcp://127.0.0.1:5555",
    "openpi": "ws://127.0.0.1:8000",
    "gr00t": "tcp://127.0.0.1:5555",
    "vla-eval": "ws://127.0.0.1:8000",
}
"""The port is the one that each protocol's clients try first."""
_MODULES = {"twoam": "native", "vla-eval": "vla_eval"}


class PolicyServer(Protocol):
    address: str

    def serve(self, policy: Policy, ready: Callable[[], None] = ...) -> None:
        """Answer until `stop`. `ready` is called once requests are taken."""

    def stop(self) -> None:
        """Any thread may call this."""

    def close(self) -> None: ...


def bind(protocol: str, address: str, keys: str | Path | None = None, agent: ServedAgent | None = None) -> PolicyServer:
    """With an `agent`, clients send a whole task, and it steers the policy for them."""
    module = import_module(f"{__name__}.{_MODULES.get(protocol, protocol)}")
    if agent is None:
        return module.bind(address, keys)
    if protocol not in ("openpi", "vla-eval"):
        raise InputError(
            f"an Agent needs a memory for each client, and the {protocol} protocol keeps none. "
            "Add --protocol openpi or --protocol vla-eval, or give the Agent to twoam-run"
        )
    return module.bind(address, keys, agent)
