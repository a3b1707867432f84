"""How clients wait for their Agents side by side, and still take turns at the one policy."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from twoam.messages import Array, Chunk, Command, Observation
from twoam_runtime.policy import Policy
from twoam_runtime.policy.backend import Backend

T = TypeVar("T")


class OwnThreads:
    """A thread for each job. They are daemons, unlike an executor's: a silent VLM must not keep the process alive."""

    def __init__(self, most: int) -> None:
        self._free = asyncio.Semaphore(most)

    async def run(self, job: Callable[..., T], *arguments: Any) -> T:
        future = Future[T]()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(job(*arguments))
            except BaseException as error:
                future.set_exception(error)

        async with self._free:
            threading.Thread(target=work, name="client", daemon=True).start()
            return await asyncio.wrap_future(future)


class InTurn(Backend):
    """A policy that runs on one thread, whichever calls it, since engines keep pools and handles for each thread."""

    def __init__(self, policy: Policy, worker: Executor) -> None:
        self._policy, self._worker = policy, worker
        self.contract, self.description, self.bundle_hash = policy.contract, policy.description, policy.bundle_hash

    def predict(self, observation: Observation, command: Command, noise: Array | None, pinned: Array | None) -> Chunk:
        return self._worker.submit(self._policy.predict, observation, command, noise, pinned).result()

    def see(self, observation: Observation) -> None:
        self._worker.submit(self._policy.see, observation).result()

    def close(self) -> None:
        """Whoever loaded the policy closes it."""
