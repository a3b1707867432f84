"""Replaces each Linear placeholder of a traced graph with a matrix product at the chosen precision."""

import itertools
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common as passes
from torch import Tensor, nn

from twoam.bundle import Device
from twoam_export import cpu_functions
from twoam_export.calibrate import Smoothing
from twoam_export.formats import Format
from twoam_export.matmul import Builder, CpuBuilder, GpuBuilder, Matrix
from twoam_export.trace import DOMAIN
from twoam_runtime.engines import vnni

_BLOCKED_OPSET, _FP4_OPSET = 21, 23


def lower(traced: ir.Model, model: nn.Module, device: Device, format: Format | None, smoothing: Smoothing) -> None:
    """Lower `traced` in place. The Linears named in `smoothing` take `format`, and the rest the graph's own type."""
    graph = traced.graph
    products: dict[ir.Node, dict[ir.Value, Matrix]] = {}
    for node in graph:
        if node.domain == DOMAIN:
            name = node.attributes["name"].as_string()
            linear = model.get_submodule(name)
            assert isinstance(linear, nn.Linear)
            products[node] = _parts(node, Matrix(name, linear, slice(None), smoothing.get(name)), device == "cpu")
    matrices = {value: matrix for parts in products.values() for value, matrix in parts.items()}
    builder = (CpuBuilder if device == "cpu" else GpuBuilder)(graph, format)
    # All folding comes first, as it changes matrices that are earlier in the graph.
    unfolded = {}
    for node, parts in products.items():
        divisors = next(iter(parts.values())).input_factors
        if divisors is not None and not _fold(node.inputs[0], divisors, matrices, builder):
            unfolded[node] = divisors
    for node, parts in products.items():
        builder.replace(node, parts, unfolded.get(node))

    traced.opset_imports.pop(DOMAIN, None)
    if format is not None and format.block:  # Blocked scales need a later opset, in which no other node has changed.
        traced.opset_imports[""] = _BLOCKED_OPSET if format.weights_only else _FP4_OPSET
        traced.ir_version = max(traced.ir_version, 10 if format.weights_only else 11)
    traced.opset_imports.update({node.domain: 1 for node in graph if node.domain not in ("", DOMAIN)})
    if vnni.DOMAIN in traced.opset_imports:
        for function in cpu_functions.define():
            traced.functions[function.identifier()] = function
            traced.opset_imports.update(function.opset_imports)
    ir.passes.Sequential(passes.RemoveUnusedNodesPass(), passes.NameFixPass())(traced)


def save(lowered: ir.Model, path: Path, weights_name: str) -> None:
    # Shapes and axes stay inside the graph, where parsers look for them.
    ir.save(lowered, path, external_data=weights_name, size_threshold_bytes=1024)


def _parts(node: ir.Node, whole: Matrix, apart: bool) -> dict[ir.Value, Matrix]:
    """A GPU gains from one fused product. A CPU gains nothing from it, and pays for the copy that splits it."""
    readers = node.outputs[0].consumers()
    if not (apart and len(readers) == 1 and readers[0].op_type == "Split"):
        return {node.outputs[0]: whole}
    values = readers[0].outputs
    widths = [value.shape[-1] for value in values if value.shape is not None]
    if sum(width for width in widths if isinstance(width, int)) != whole.shape[0] or len(values) < 2:
        return {node.outputs[0]: whole}
    edges = list(itertools.accumulate(widths, initial=0))
    return {
        value: Matrix(f"{whole.name}.{index}", whole.linear, slice(*edges[index : index + 2]), whole.input_factors)
        for index, value in enumerate(values)
    }


def _fold(x: ir.Value | None, divisors: Tensor, matrices: dict[ir.Value, Matrix], builder: Builder) -> bool:
    """Have whatever makes `x` divide it for free, if that is a norm, shifted or not, or one factor of a gate."""
    if x is None or (source := x.producer()) is None or len(x.uses()) > 1 or x.is_graph_output():
        return False
    if source.op_type in ("RMSNormalization", "LayerNormalization", "Add"):
        terms = {index: ir.convenience.get_const_tensor(v) for index, v in enumerate(source.inputs) if index and v}
        constant = all(term is not None and term.shape == divisors.shape for term in terms.values())
        if constant and (source.op_type != "Add" or _fold(source.inputs[0], divisors, matrices, builder)):
            for index, term in terms.items():
                source.replace_input_with(index, builder.constant(np.asarray(term) / divisors.numpy(), x.dtype))
            return True
    if source.op_type == "Mul":
        for factor in source.inputs:
            if factor in matrices and len(factor.uses()) == 1 and matrices[factor].shape[0] == len(divisors):
                matrices[factor].output_divisors = divisors
                return True
    return False
