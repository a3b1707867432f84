"""PyTorch modules to ONNX, with a placeholder node for each Linear that `lower` fills in afterwards.

The large weights therefore never pass through the exporter, which keeps it quick and small, and each precision
is a short piece of graph instead of another model.
"""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from twoam_model.layers import Attention, Rotary, weights_as

DOMAIN = "twoam"
CPU_OPSET = 23
"""The first with Attention, RotaryEmbedding and RMSNormalization, which ONNX Runtime's CPU runs as single kernels."""
PORTABLE_OPSET = 20
"""TensorRT 10.3 parses it, and fuses the spelled-out attention and norms by itself."""


class _LinearPlaceholder(nn.Module):
    def __init__(self, name: str, linear: nn.Linear) -> None:
        super().__init__()
        self.name, self.outputs = name, linear.out_features

    def forward(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self.outputs)
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::Linear", [x], {"name": self.name}, dtype=x.dtype, shape=shape, version=1
        )


class _FusedRotary(nn.Module):
    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        cos, sin = (table[index].expand(x.shape[0], -1, -1) for index in (0, 1))
        return torch.onnx.ops.rotary_embedding(x.flatten(2), cos, sin, num_heads=x.shape[2]).view(x.shape)


class _FusedAttention(nn.Module):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        mask = None if bias is None else bias.expand(-1, -1, q.shape[1], -1)
        heads: dict[str, Any] = {"q_num_heads": q.shape[2], "kv_num_heads": k.shape[2]}
        return torch.onnx.ops.attention(q.flatten(2), k.flatten(2), v.flatten(2), mask, **heads)[0]


def trace(
    module: nn.Module,
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    *,
    dynamic: Sequence[str] = (),
    dtype: torch.dtype = torch.float32,
    opset: int = CPU_OPSET,
) -> ir.Model:
    """Trace `module(*inputs)`, which runs a part of `model`. The `dynamic` inputs may have any number of rows."""

    def stand_in(name: str, child: nn.Module) -> nn.Module | None:
        if isinstance(child, nn.Linear):
            return _LinearPlaceholder(name, child)
        fused = {Rotary: _FusedRotary, Attention: _FusedAttention} if opset >= CPU_OPSET else {}
        return next((kernel() for kind, kernel in fused.items() if isinstance(child, kind)), None)

    shapes = torch.export.ShapesCollection()
    for name in dynamic:
        shapes[inputs[name]] = {0: torch.export.Dim.DYNAMIC}
    with ExitStack() as stack:
        stack.enter_context(_swapped(model, stand_in))
        for child in model.modules():
            if not isinstance(child, nn.Embedding):
                stack.enter_context(weights_as(dtype, child, recurse=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # The exporter warns of its own internals, which no user can act on.
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        arguments = tuple(inputs.values())
        program = torch.onnx.export(
            module.eval(),
            arguments,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_shapes=shapes.dynamic_shapes(module, arguments) if dynamic else None,
            opset_version=opset,
            verbose=False,
        )
        assert program is not None
        for value in program.model.graph.initializers.values():  # They are views of weights that are about to revert.
            assert value.const_value is not None
            value.const_value = ir.Tensor(value.const_value.numpy().copy(), name=value.name)
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with the paths of the machine that exported.
    return program.model


@contextmanager
def _swapped(model: nn.Module, stand_in: Callable[[str, nn.Module], nn.Module | None]) -> Iterator[None]:
    originals = {}
    try:
        for name, child in list(model.named_modules()):
            if (replacement := stand_in(name, child)) is not None:
                originals[name] = child
                model.set_submodule(name, replacement)
        yield
    finally:
        for name, child in originals.items():
            model.set_submodule(name, child)
