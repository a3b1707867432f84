"""Where an engine's buffers live, and how it times its stages there."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar, get_args

from twoam.graphs import Buffer, DType, Pass, Port, Program, Stage, numpy_dtype
from twoam.messages import Array

ONNX_TYPES = {"float32": 1, "uint8": 2, "int8": 3, "int32": 6, "bfloat16": 16}
MARKS = len(get_args(Stage)) + 1
Event = TypeVar("Event")
Step = tuple[Stage, Callable[[], object]]
"""One graph, bound to the windows of one pass."""


class Window(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: DType


class Memory(Protocol):
    addresses: Mapping[str, int]

    @property
    def host(self) -> Mapping[str, Array]: ...

    def run(self, steps: Sequence[Step]) -> dict[str, float]:
        """Run the steps on the host's inputs, wait for the actions, and return each stage's milliseconds."""

    def close(self) -> None: ...


class HostMemory:
    def __init__(self, program: Program) -> None:
        self.host: Mapping[str, Array] = program.allocate()
        self.addresses: Mapping[str, int] = {name: array.ctypes.data for name, array in self.host.items()}

    def run(self, steps: Sequence[Step]) -> dict[str, float]:
        stage_ms = dict.fromkeys(get_args(Stage), 0.0)
        for stage, step in steps:
            began = time.perf_counter()
            step()
            stage_ms[stage] += 1e3 * (time.perf_counter() - began)
        return stage_ms

    def close(self) -> None:
        """The arrays go with their last reference."""


def between_marks(steps: Sequence[Step], mark: Callable[[int], object]) -> None:
    """Start the steps on a GPU, with one of `MARKS` numbered events before and after each stage."""
    mark(0)
    for number, stage in enumerate(get_args(Stage), start=1):
        for owner, step in steps:
            if owner == stage:
                step()
        mark(number)


def stage_times(events: Sequence[Event], elapsed_ms: Callable[[Event, Event], float]) -> dict[str, float]:
    return dict(zip(get_args(Stage), map(elapsed_ms, events, events[1:]), strict=True))


def row_bytes(buffer: Buffer) -> int:
    return numpy_dtype(buffer.dtype).itemsize * math.prod(buffer.shape[1:])


def windows(program: Program, ports: Sequence[Port], work: Pass, addresses: Mapping[str, int]) -> dict[str, Window]:
    """Where each port's tensor lies in one pass."""
    found = {}
    for port in ports:
        buffer = program.buffers[port.buffer]
        rows = range(buffer.shape[0])[work.rows(port)]
        address = addresses[port.buffer] + rows.start * row_bytes(buffer)
        found[port.name] = Window(address, (len(rows), *buffer.shape[1:]), buffer.dtype)
    return found
