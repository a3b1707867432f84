"""The server of twoam's own protocol."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from twoam import wire
from twoam.errors import TwoamError
from twoam_runtime.policy import Policy
from twoam_runtime.protocols.native import (
    VERSION,
    Describe,
    Description,
    Predicted,
    Reply,
    Request,
    See,
    Seen,
    mismatch,
)


class NativeServer:
    def __init__(self, address: str, keys: str | Path | None) -> None:
        self._server = wire.Server(address, Request, keys=keys)
        self.address, self.stop, self.close = self._server.address, self._server.stop, self._server.close

    def serve(self, policy: Policy, ready: Callable[[], None] = lambda: None) -> None:
        policy_id = hashlib.sha256(msgspec.json.encode([policy.bundle_hash, policy.contract])).hexdigest()[:16]

        def answer(request: Request) -> Reply:
            if isinstance(request, Describe):
                if request.version != VERSION:
                    raise TwoamError(mismatch(client=request.version, server=VERSION))
                return Description(policy.contract, policy.description, policy.bundle_hash, policy_id)
            if isinstance(request, See):
                policy.see(request.observation)
                return Seen()
            if request.policy_id != policy_id:
                raise TwoamError(
                    "the server now runs another bundle than the one this client connected to. "
                    "Serve the first one again, or start the client afresh"
                )
            return Predicted(policy.predict(request.observation, request.command, request.noise, request.pinned))

        ready()
        self._server.serve(answer)


bind = NativeServer
