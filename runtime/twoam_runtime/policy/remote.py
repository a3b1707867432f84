"""A policy that `twoam-serve` runs in another process."""

import threading
from pathlib import Path
from typing import TypeVar

import numpy as np

from twoam import wire
from twoam.errors import InputError
from twoam.forks import after_fork
from twoam.messages import Array, Chunk, Command, Observation, checked_floats
from twoam.wire.errors import HungUp, blaming
from twoam_runtime.policy.backend import TIMEOUT_S, Backend
from twoam_runtime.protocols.native import (
    VERSION,
    Describe,
    Description,
    Predict,
    Predicted,
    Reply,
    Request,
    See,
    Seen,
    mismatch,
)

T = TypeVar("T")


class RemotePolicy(Backend):
    """A call that fails raises `TwoamError`, and the next one reconnects.

    `keys` is a folder from twoam-keys. The server answers `urgent` clients first, which is meant for the robot's.
    """

    def __init__(
        self, address: str, *, keys: str | Path | None = None, timeout_s: float = TIMEOUT_S, urgent: bool = False
    ) -> None:
        self._client = wire.Client[Reply](address, Reply, keys=keys, urgent=urgent)
        self._timeout_s = timeout_s
        self._make_lock()
        after_fork(self, RemotePolicy._make_lock)
        try:
            offer = self._greet()
        except BaseException:
            self.close()
            raise
        self.contract, self.bundle_hash, self._policy_id = offer.contract, offer.bundle_hash, offer.policy_id
        self.description = f"{offer.description}, at {self._client.address}"

    def predict(
        self, observation: Observation, command: Command, noise: Array | None = None, pinned: Array | None = None
    ) -> Chunk:
        request = Predict(self._policy_id, observation, command, floats("noise", noise), floats("pinned", pinned))
        chunk = self._ask(request, Predicted).chunk
        with blaming(self._client.address):
            checked_floats("its chunk", chunk.actions, (self.contract.horizon, self.contract.action_dim))
        return chunk

    def see(self, observation: Observation) -> None:
        self._ask(See(observation), Seen)

    def dropped(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False  # The call in progress will find out.
        try:
            return self._client.dropped()
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._client.close()

    def _make_lock(self) -> None:
        self._lock = threading.Lock()

    def _greet(self) -> Description:
        try:
            return self._ask(Describe(VERSION), Description)
        except HungUp:  # A server that is starting tries its address, and lets go of it again until it is warm.
            return self._ask(Describe(VERSION), Description)
        except InputError:  # Only a server whose greeting has no version finds this one invalid.
            raise wire.VersionError(mismatch(client=VERSION, server=1)) from None

    def _ask(self, request: Request, expected: type[T]) -> T:
        with self._lock:
            reply = self._client.call(request, self._timeout_s)
        if not isinstance(reply, expected):
            raise wire.WireError(
                f"{self._client.address} answered {type(request).__name__} with {type(reply).__name__}"
            )
        return reply


def floats(name: str, values: Array | None) -> Array | None:
    try:
        return None if values is None else np.asarray(values, np.float32)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be an array of numbers") from None
