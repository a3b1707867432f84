"""What every family uses to cut its model into the graphs of `twoam.graphs`."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from twoam.graphs import Buffer, DType, Graph, Program, numpy_dtype
from twoam.messages import Array
from twoam.spec import Spec

MAX_PART_PARAMETERS = 620_000_000
"""TensorRT needs three times a graph's weights to build it, so a language model is cut into parts."""

TORCH_DTYPES: dict[DType, torch.dtype] = {"uint8": torch.uint8, "float32": torch.float32, "bfloat16": torch.bfloat16}
Model = TypeVar("Model", bound=nn.Module)


class StageModule(nn.Module, Generic[Model]):
    """`forward` takes the tensors of `graph.inputs` and returns those of `graph.outputs`."""

    def __init__(self, model: Model, graph: Graph) -> None:
        super().__init__()
        self.model, self.graph = model, graph

    def step(self) -> nn.Module | None:
        """A part that `compute` calls many times with tensors of the same shapes, and that need be traced only once."""
        return None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.compute({port.name: tensor for port, tensor in zip(self.graph.inputs, tensors, strict=True)})
        return tuple(results[port.name] for port in self.graph.outputs)

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError


def parts(layers: nn.ModuleList) -> list[range]:
    """The layers of each language graph."""
    size = max(1, MAX_PART_PARAMETERS // sum(weight.numel() for weight in layers[0].parameters()))
    return [range(first, min(first + size, len(layers))) for first in range(0, len(layers), size)]


def assemble(
    stages: Sequence[StageModule[Any]], kinds: Mapping[str, Buffer], view_tokens: int, spec: Spec, text: str
) -> Program:
    """A buffer called `KIND` or `KIND_NUMBER` is as `kinds` says."""
    graphs = tuple(stage.graph for stage in stages)
    names = [port.buffer for graph in graphs for port in graph.inputs + graph.outputs]
    lengths = tuple(view_tokens + bucket for bucket in sorted(spec.prompt.buckets))
    return Program({name: kinds[name.partition("_")[0]] for name in names}, graphs, view_tokens, lengths, text)


def to_tensor(array: Array) -> Tensor:
    """A tensor on the array's memory. Neither numpy nor torch knows the other's bfloat16."""
    if array.dtype == numpy_dtype("bfloat16"):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> Array:
    """The inverse of `to_tensor`."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.detach().numpy()
