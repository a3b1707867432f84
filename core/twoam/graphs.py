"""How a bundle's graphs fit together. Export, the parity gate and every engine follow this one description.

Graphs exchange data through named buffers that are allocated once. A buffer with a row for each prompt token is
token-major, so any run of tokens is one contiguous window. That lets the same graphs, with one copy of the weights,
compute a whole prompt, only its views, or only its command on top of views that are already there. A graph's
ports say which: one with "new" rows goes on where the last pass stopped, and one with "prompt" rows starts again.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple, TypeVar

import numpy as np
from msgspec import Meta

from twoam.config import Settings
from twoam.messages import Array

Stage = Literal["vision", "language", "expert"]
DType = Literal["uint8", "float32", "bfloat16"]
Name = Annotated[str, Meta(pattern=r"^[a-z][a-z0-9_]*\Z", max_length=64)]
Rows = TypeVar("Rows")

HOST_OUTPUT = "actions"
MASKED = -1e9
"""An attention bias that hides a key. It is finite so that no engine can make NaN of it."""


def numpy_dtype(name: DType) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # It takes longer to import than all the rest of the runtime.

    return np.dtype(ml_dtypes.bfloat16)


class Buffer(Settings, frozen=True):
    shape: tuple[Annotated[int, Meta(ge=1)], ...]
    dtype: DType

    def zeros(self) -> Array:
        return np.zeros(self.shape, numpy_dtype(self.dtype))


class Port(Settings, frozen=True, array_like=True):
    """One input or output of a graph: some rows of a buffer."""

    buffer: Name
    rows: Literal["all", "views", "past", "new", "prompt", "text"] = "all"

    @property
    def name(self) -> str:
        """The tensor's name in the graph."""
        return f"past_{self.buffer}" if self.rows == "past" else self.buffer


class Graph(Settings, frozen=True):
    name: Name
    stage: Stage
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


class Pass(NamedTuple):
    """One run of an engine, which computes the tokens from `start` to `stop`."""

    start: int
    stop: int
    view_tokens: int

    def runs(self, graph: Graph) -> bool:
        """A graph that reads the whole prompt waits for the command, and then does all its work."""
        if any(port.rows == "prompt" for port in graph.inputs):
            return self.stop > self.view_tokens
        return graph.stage != "vision" or self.start == 0

    def rows(self, port: Port) -> slice:
        windows = {
            "all": (0, None),
            "views": (0, self.view_tokens),
            "past": (0, self.start),
            "new": (self.start, self.stop),
            "prompt": (0, self.stop),
            "text": (0, self.stop - self.view_tokens),
        }
        return slice(*windows[port.rows])

    def windows(self, ports: tuple[Port, ...], buffers: Mapping[str, Rows]) -> dict[str, Rows]:
        """Each port's view of its buffer, for numpy arrays and torch tensors alike."""
        return {port.name: buffers[port.buffer][self.rows(port)] for port in ports}  # type: ignore[index]


class Program(Settings, frozen=True):
    buffers: dict[Name, Buffer]
    graphs: tuple[Graph, ...]
    view_tokens: int
    lengths: tuple[int, ...]
    """The padded lengths that a whole prompt can have, shortest first."""
    text: Name = "hidden_0"
    """The buffer in whose last rows the host puts the command's embeddings: as many rows as the longest has."""

    @property
    def host_inputs(self) -> list[str]:
        """The buffers that the host fills."""
        return [name for name in ("pixels", self.text, "padding", "state", "start", "pin") if name in self.buffers]

    def views_pass(self) -> Pass:
        return Pass(0, self.view_tokens, self.view_tokens)

    def prompt_pass(self, length: int, views_done: bool = False) -> Pass:
        return Pass(self.view_tokens if views_done else 0, length, self.view_tokens)

    def passes(self) -> list[Pass]:
        """Every pass that an engine may be asked for."""
        return [self.views_pass(), *(self.prompt_pass(n, done) for n in self.lengths for done in (False, True))]

    def allocate(self) -> dict[str, Array]:
        return {name: buffer.zeros() for name, buffer in self.buffers.items()}
