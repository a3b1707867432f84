"""What the trip to a policy server and back costs: twoam's wire beside openpi's websocket.

Both servers run in processes of their own and answer at once, so a call's whole time is overhead.
"""

import asyncio
import json
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import click
import numpy as np

from twoam.cli import command
from twoam.errors import TwoamError
from twoam.messages import Array, Chunk, Command, Observation
from twoam.spec import Contract
from twoam_runtime import Policy, serve
from twoam_runtime.policy.backend import Backend

INSTALL_PEER = "to compare with openpi, run: pip install --no-deps openpi-client"
WARM_UP_CALLS = 50
BLOCK_CALLS = 50
"""The two take turns in blocks of this many calls, so a change in the machine's load falls on both."""

_ACTIONS = np.ones((16, 8), np.float32)
Call = Callable[[Array, Array, Array, str], object]


def measure(size: tuple[int, int] = (256, 256), calls: int = 1000) -> dict[str, Array]:
    """Round trips in microseconds with two frames of `size` (height, width): `twoam`, and `openpi` if installed."""
    # In a fresh process, because the cost of large buffers depends on what the allocator has been through before.
    with _child("client", *map(str, [*size, calls])) as line:
        return {name: np.array(times) for name, times in json.loads(line).items()}


def _time_calls(size: tuple[int, int], calls: int) -> dict[str, list[float]]:
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 256, (size[0] + 256, size[1], 3), dtype=np.uint8)
    with ExitStack() as stack:
        clients = {"twoam": _twoam_client(stack)}
        if find_spec("openpi_client"):
            clients["openpi"] = _openpi_client(stack)
        samples: dict[str, list[float]] = {name: [] for name in clients}
        for start in range(0, WARM_UP_CALLS + calls, BLOCK_CALLS):
            for name, call in clients.items():
                for index in range(start, start + BLOCK_CALLS):
                    agent_view, wrist_view = (pixels[top : top + size[0]].copy() for top in rng.integers(256, size=2))
                    state, text = rng.random(8, np.float32), f"pick up bowl {index}"
                    began = time.perf_counter()
                    call(agent_view, wrist_view, state, text)
                    samples[name].append(1e6 * (time.perf_counter() - began))
    return {name: times[WARM_UP_CALLS:][:calls] for name, times in samples.items()}


def _twoam_client(stack: ExitStack) -> Call:
    policy = stack.enter_context(Policy.connect(stack.enter_context(_child("twoam"))))
    return lambda agent, wrist, state, text: policy.predict(
        Observation(agent, wrist, state), Command(text, grasp=(412, 655))
    )


def _openpi_client(stack: ExitStack) -> Call:
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    client = WebsocketClientPolicy(stack.enter_context(_child("openpi")))
    return lambda agent, wrist, state, text: client.infer(
        {"observation/image": agent, "observation/wrist_image": wrist, "observation/state": state, "prompt": text}
    )


@contextmanager
def _child(*arguments: str) -> Iterator[str]:
    """Run this module in a role, and give the first line that it prints."""
    with subprocess.Popen(
        [sys.executable, "-m", __spec__.name, *arguments], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            assert child.stdout is not None
            if not (line := child.stdout.readline().strip()):
                raise TwoamError(f"the transport benchmark's {arguments[0]} process failed")
            yield line
        finally:
            child.terminate()


class _InstantPolicy(Backend):
    contract, description, bundle_hash = Contract(image_size=(256, 256)), "no model", ""

    def predict(
        self, observation: Observation, command: Command, noise: Array | None = None, pinned: Array | None = None
    ) -> Chunk:
        stage_ms = dict.fromkeys(["encode", "vision", "language", "expert", "decode"], 0.0)
        return Chunk(_ACTIONS, 0.0, _ACTIONS, stage_ms)  # As large a reply as a real policy's.

    def see(self, observation: Observation) -> None:
        pass

    def close(self) -> None:
        pass


def _serve_twoam() -> None:
    with closing(serve.bind("twoam", "tcp://127.0.0.1:0")) as server:
        server.serve(Policy(_InstantPolicy()), lambda: print(server.address, flush=True))


async def _serve_openpi() -> None:
    """The work that openpi's server does for a request, with its codec and its websocket settings."""
    from openpi_client import msgpack_numpy
    from websockets.asyncio.server import serve
    from websockets.exceptions import ConnectionClosed

    async def answer(connection: Any) -> None:
        packer = msgpack_numpy.Packer()
        await connection.send(packer.pack({}))
        with suppress(ConnectionClosed):
            while True:
                # Kept until the next arrives, as there. When it is freed changes what the next one costs to allocate.
                _observation = msgpack_numpy.unpackb(await connection.recv())
                timing = {"policy_timing": {"infer_ms": 0.0}, "server_timing": {"infer_ms": 0.0, "prev_total_ms": 0.0}}
                await connection.send(packer.pack({"actions": _ACTIONS, **timing}))

    async with serve(answer, "127.0.0.1", 0, compression=None, max_size=None) as server:
        print(f"ws://127.0.0.1:{next(iter(server.sockets)).getsockname()[1]}", flush=True)
        await server.serve_forever()


@command("python -m twoam_bench.transport client")
@click.argument("size", type=int, nargs=2)
@click.argument("calls", type=int)
def _client(size: tuple[int, int], calls: int) -> None:
    """As a command, it stops its servers when it is terminated."""
    print(json.dumps(_time_calls(size, calls)), flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "client":
        sys.exit(_client(sys.argv[2:]))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A server has nothing to tidy up.
    _serve_twoam() if sys.argv[1] == "twoam" else asyncio.run(_serve_openpi())
