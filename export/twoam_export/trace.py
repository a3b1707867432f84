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
from onnx_ir.passes.common import InlinePass
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from twoam_model.layers import Attention, Rotary, weights_as

DOMAIN = "twoam"
_STEP = "Step"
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


class _StepCalls(nn.Module):
    """Learns a step's arguments from the calls that it stands in for, and then runs it on a flat list of them."""

    def __init__(self, step: nn.Module) -> None:
        super().__init__()
        self.step = step

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.step(*pytree.tree_unflatten(tensors, self._structure))

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """Only its `forward` is replaced, as its other methods may be what calls that."""
        self.step.forward = self._placeholder
        try:
            yield
        finally:
            del self.step.forward

    def _placeholder(self, *arguments: Any) -> Tensor:
        tensors, self._structure = pytree.tree_flatten(arguments)
        self._arguments = {f"argument_{index}": (x.shape, x.dtype) for index, x in enumerate(tensors)}
        like = tensors[0]
        return torch.onnx.ops.symbolic(f"{DOMAIN}::{_STEP}", tensors, dtype=like.dtype, shape=like.shape, version=1)

    def export(self, opset: int) -> ir.Model:
        inputs, varying = {}, {}
        for name, (shape, dtype) in self._arguments.items():
            # A length that varies is a symbol, which knows the value that it had while it was traced.
            varying[name] = [axis for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)]
            inputs[name] = torch.zeros([n.node.hint if isinstance(n, torch.SymInt) else n for n in shape], dtype=dtype)
        return _export(self, inputs, ["result"], varying, opset)


def trace(
    module: nn.Module,
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    *,
    dynamic: Sequence[str] = (),
    dtype: torch.dtype = torch.float32,
    opset: int = CPU_OPSET,
    step: nn.Module | None = None,
) -> ir.Model:
    """Trace `module(*inputs)`, which runs a part of `model`. The `dynamic` inputs may have any number of rows.

    `step` is a part that is called many times, and gives a tensor like its first argument. It is traced once and
    copied, as the exporter's time grows with the square of a graph's size.
    """

    def stand_in(name: str, child: nn.Module) -> nn.Module | None:
        if isinstance(child, nn.Linear):
            return _LinearPlaceholder(name, child)
        fused = {Rotary: _FusedRotary, Attention: _FusedAttention} if opset >= CPU_OPSET else {}
        return next((kernel() for kind, kernel in fused.items() if isinstance(child, kind)), None)

    with ExitStack() as stack:
        stack.enter_context(_swapped(model, stand_in))
        for child in model.modules():
            if not isinstance(child, nn.Embedding):
                stack.enter_context(weights_as(dtype, child, recurse=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # The exporter warns of its own internals, which no user can act on.
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        rows = {name: [0] for name in dynamic}
        if step is None:
            return _export(module, inputs, outputs, rows, opset)
        calls = _StepCalls(step)
        with calls.standing_in():
            whole = _export(module, inputs, outputs, rows, opset)
        return _inlined(whole, calls.export(opset))


def _export(
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: Sequence[str],
    varying: Mapping[str, list[int]],
    opset: int,
) -> ir.Model:
    """`varying` holds the axes of each input that may have any length."""
    shapes, arguments = torch.export.ShapesCollection(), tuple(inputs.values())
    for name, axes in varying.items():
        shapes[inputs[name]] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
    program = torch.onnx.export(
        module.eval(),
        arguments,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes=shapes.dynamic_shapes(module, arguments) if varying else None,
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


def _inlined(whole: ir.Model, step: ir.Model) -> ir.Model:
    """`whole` with a copy of `step` for each of its placeholders. The copies share their weights."""
    weights = list(step.graph.initializers.values())
    step.graph.initializers.clear()
    shared = [ir.val(f"step.{weight.name}", const_value=weight.const_value) for weight in weights]
    for value, weight in zip(shared, weights, strict=True):
        value.type, value.shape = weight.type, weight.shape
        whole.graph.register_initializer(value)
    step.graph.inputs.extend(weights)
    for value in (output for node in step.graph for output in node.outputs if output.shape is not None):
        # A length's name may mean another length in the outer graph, and engines plan their memory by those names.
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape or ()])
    for node in list(whole.graph):
        if (node.domain, node.op_type) == (DOMAIN, _STEP):
            call = ir.node(_STEP, [*node.inputs, *shared], domain=DOMAIN)
            ir.convenience.replace_nodes_and_values(whole.graph, node, [node], [call], node.outputs, call.outputs)
    function = ir.Function(DOMAIN, _STEP, graph=step.graph, attributes=[])
    whole.functions[function.identifier()] = function
    return InlinePass()(whole).model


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
