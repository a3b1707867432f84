"""Times a bundle through the real `twoam-serve`, taking turns with the stock baselines."""

import multiprocessing
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import psutil

from twoam.bundle import Bundle
from twoam.cli import progress, say
from twoam.messages import Chunk, Command, Observation
from twoam.wire.address import free_port
from twoam_bench.workload import Workload
from twoam_runtime import Policy
from twoam_runtime.supervisor import Child

if TYPE_CHECKING:
    from twoam_bench.stock import Stock

WHOLE, INSIDE, NEW_COMMAND = "camera to motion (end to end)", "inside the policy", "command to motion (views seen)"
STAGES = ("encode", "transport", "vision", "language", "expert", "decode")
STOCK, COMPILED = "stock transformers", "stock, torch.compile"
STOCK_FAMILY = "qwen_flow"
_WARM_UP_CALLS = 3
_TIMEOUT_S = 600.0


@dataclass
class Measurements:
    engine: str = ""
    start_s: float = 0.0
    """From starting the server to holding its first chunk."""
    ms: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    resident_gb: dict[str, float] = field(default_factory=dict)
    reuse_difference: float = 0.0
    """The largest difference between actions computed on views already seen and in one pass."""


def time_chunk(policy: Policy, observation: Observation, command: Command) -> tuple[Chunk, dict[str, float]]:
    """One call, and its milliseconds as a whole and by stage."""
    began = time.perf_counter()
    chunk = policy.predict(observation, command)
    whole = 1e3 * (time.perf_counter() - began)
    return chunk, {**chunk.stage_ms, "transport": whole - chunk.infer_ms, INSIDE: chunk.infer_ms, WHOLE: whole}


def measure(
    bundle: Bundle, workload: Workload, calls: int, serve: Sequence[str], baselines: Sequence[str]
) -> Measurements:
    """`serve` holds further options for the server."""
    found = Measurements()
    with ExitStack() as stack:
        address, began = f"tcp://127.0.0.1:{free_port()}", time.monotonic()
        arguments = ["twoam_runtime.cli.serve", f"--bundle={bundle.folder}", f"--bind={address}", *serve]
        server = stack.enter_context(closing(Child("the policy server", arguments, say)))
        server.wait_until_ready()
        policy = stack.enter_context(Policy.connect(address, timeout_s=_TIMEOUT_S))
        policy.predict(workload.observation(), workload.command())
        found.start_s, found.engine = time.monotonic() - began, policy.description.removesuffix(f", at {address}")
        (process,) = (child for child in psutil.Process().children() if f"--bind={address}" in child.cmdline())

        peers = {name: _start_stock(stack, bundle, name, workload) for name in baselines}
        # Calls of milliseconds take turns in blocks, so that each side runs warm, as it would in a control loop.
        block = max(1, calls // 10)
        for first in progress(range(0, calls, block), "Timing"):
            requests = [(workload.observation(), workload.command()) for _ in range(min(block, calls - first))]
            for observation, command in requests:
                for name, ms in time_chunk(policy, observation, command)[1].items():
                    found.ms[name].append(ms)
                revised = workload.command()
                chunk, times = time_chunk(policy, observation, revised)
                found.ms[NEW_COMMAND].append(times[WHOLE])
            for name, peer in peers.items():
                for request in requests:
                    ms, found.resident_gb[name] = peer(*request)
                    found.ms[name].append(ms)
        policy.predict(workload.observation(), revised)  # Forget the views.
        in_one_pass = policy.predict(observation, revised, chunk.noise)
        found.reuse_difference = float(np.abs(in_one_pass.actions - chunk.actions).max())
        found.resident_gb["twoam"] = process.memory_info().rss / 1e9
    return found


def _start_stock(
    stack: ExitStack, bundle: Bundle, name: str, workload: Workload
) -> Callable[[Observation, Command], tuple[float, float]]:
    """Each baseline has a process of its own, and so its own threads and its own memory figure."""
    say(f"Starting the baseline: {name}")
    pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    pool.submit(_load_stock, bundle, name == COMPILED).result()

    def call(observation: Observation, command: Command) -> tuple[float, float]:
        return pool.submit(_time_stock, observation, command).result()

    for _ in range(_WARM_UP_CALLS):
        call(workload.observation(), workload.command())
    return call


_stock: "Stock"


def _load_stock(bundle: Bundle, compiled: bool) -> None:
    from twoam_bench.stock import Stock

    global _stock
    _stock = Stock(bundle, compiled)


def _time_stock(observation: Observation, command: Command) -> tuple[float, float]:
    return _stock.time_chunk(observation, command), psutil.Process().memory_info().rss / 1e9
