"""One matrix product as ONNX nodes, at each precision and for each kind of device."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam_export.formats import FP8_LARGEST, TINY, Format, encode_block_scales
from twoam_runtime.engines import vnni

_Encode = Callable[[], tuple[Tensor, Tensor]]
"""Gives a matrix's int8 codes [outputs, inputs] and its scales [outputs]."""


@dataclass
class Matrix:
    """Some outputs of one Linear, with the smoothing that has been folded into them."""

    name: str
    linear: nn.Linear
    outputs: slice
    input_factors: Tensor | None
    """The smoothing of its own inputs. None for a layer that stays wide."""
    output_divisors: Tensor | float = 1.0
    """The smoothing of the layer that it feeds."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.linear.weight[self.outputs]), self.linear.in_features

    def weight(self) -> Tensor:
        """fp32 [outputs, inputs], made on demand so that a graph's weights are never all wide at once."""
        weight = self.linear.weight.detach()[self.outputs].to(torch.float32, copy=True)
        if isinstance(self.output_divisors, Tensor):
            weight /= self.output_divisors[:, None]
        return weight if self.input_factors is None else weight.mul_(self.input_factors)

    def bias(self) -> Tensor | None:
        bias: Tensor | None = self.linear.bias
        return None if bias is None else bias.detach()[self.outputs].float() / self.output_divisors


class Builder:
    """Writes the nodes of one product after another. Weights are stored once, however many flow steps use them."""

    def __init__(self, graph: ir.Graph, format: Format | None) -> None:
        self._graph, self._format = graph, format
        self._numbers = itertools.count()
        self._nodes: list[ir.Node] = []
        self._stored: dict[str, Any] = {}
        self.dtype = ir.DataType.FLOAT

    def replace(self, node: ir.Node, parts: dict[ir.Value, Matrix], divisors: Tensor | None) -> None:
        """Compute `parts` ahead of the placeholder `node`. `divisors` is the smoothing that could not be folded."""
        (x,), self._nodes = node.inputs, []
        assert x is not None and x.dtype is not None
        self.dtype = x.dtype
        matrices = list(parts.values())
        if divisors is not None:
            x = self.op("Mul", x, self.once(f"{matrices[0].name}.smoothing", lambda: self.constant(1 / divisors)))
        if self._format is None or matrices[0].input_factors is None:
            results = [self.op("MatMul", x, self._wide_weight(matrix)) for matrix in matrices]
        else:
            results = self.narrow_products(x, matrices, self._format)
        for (old, matrix), new in zip(parts.items(), results, strict=True):
            if (bias := matrix.bias()) is not None:
                new.type, new.shape = old.type, old.shape  # With these, ONNX Runtime fuses the bias into a GELU.
                new = self.op("Add", new, self.once(f"{matrix.name}.bias", partial(self.constant, bias)))
            new.type, new.shape = old.type, old.shape
            new.name, old.name = old.name, f"replaced_{next(self._numbers)}"
            ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)
        self._graph.insert_before(node, self._nodes)

    def narrow_products(self, x: ir.Value, matrices: Sequence[Matrix], format: Format) -> list[ir.Value]:
        raise NotImplementedError

    def node(
        self, kind: str, *inputs: ir.Value | None, domain: str = "", outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        values = [ir.Value(name=f"{kind.lower()}.{next(self._numbers)}") for _ in range(outputs)]
        self._nodes.append(ir.node(kind, inputs, attributes, domain=domain, outputs=values))
        return self._nodes[-1]

    def op(self, kind: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(kind, *inputs, **attributes).outputs[0]

    def once(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self._stored:
            self._stored[key] = make()
        return self._stored[key]

    def constant(self, values: Any, dtype: ir.DataType | None = None) -> ir.Value:
        array = values.numpy() if isinstance(values, Tensor) else np.asarray(values)
        return self._store(ir.Tensor(array.astype((dtype or self.dtype).numpy(), order="C", copy=False)))

    def number(self, value: float | list[int], dtype: ir.DataType | None = None) -> ir.Value:
        return self.once(f"{value}:{dtype or self.dtype}", lambda: self.constant(value, dtype))

    def _wide_weight(self, matrix: Matrix) -> ir.Value:
        dtype, shape = self.dtype, ir.Shape(matrix.shape[::-1])

        def make() -> ir.TensorProtocol:
            return ir.Tensor(matrix.weight().T.contiguous().numpy().astype(dtype.numpy(), copy=False))

        return self.once(matrix.name, lambda: self._store(ir.LazyTensor(make, dtype, shape)))

    def _store(self, tensor: ir.TensorProtocol) -> ir.Value:
        name = f"weight.{next(self._numbers)}"
        value = ir.Value(
            name=name, shape=ir.Shape(tensor.shape.numpy()), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self._graph.register_initializer(value)
        return value


class CpuBuilder(Builder):
    """Weights are laid out for the product that this CPU runs fastest. Any other CPU can run either."""

    def narrow_products(self, x: ir.Value, matrices: Sequence[Matrix], format: Format) -> list[ir.Value]:
        if missing := -matrices[0].shape[1] % vnni.LANES:
            x = self.op("Pad", x, self._integers(0, missing), None, self._integers(-1))
        tokens = self.node(vnni.QUANTIZE, x, domain=vnni.DOMAIN, outputs=2).outputs

        def encode(matrix: Matrix) -> tuple[Tensor, Tensor]:
            codes, scales = format.encode(matrix.weight())
            return F.pad(codes.to(torch.int8), (0, missing)), scales[:, 0]

        product = self._own_product if vnni.suits_this_cpu() else self._onnxruntimes_product
        return [product(tokens, matrix, partial(encode, matrix)) for matrix in matrices]

    def _own_product(self, tokens: Sequence[ir.Value], matrix: Matrix, encode: _Encode) -> ir.Value:
        outputs = matrix.shape[0]
        missing = -outputs % vnni.PANEL

        def store() -> tuple[ir.Value, ...]:
            codes, scales = encode()
            codes = F.pad(codes, (0, 0, 0, missing))
            panels = codes.unflatten(1, (-1, vnni.DEPTH)).unflatten(0, (-1, vnni.PANEL)).transpose(1, 2).contiguous()
            return (
                self.constant(panels, ir.DataType.INT8),
                self.constant(F.pad(scales, (0, missing))),
                self.constant(-vnni.ZERO * codes.sum(dim=1, dtype=torch.int32), ir.DataType.INT32),
            )

        y = self.op(vnni.PRODUCT, *tokens, *self.once(matrix.name, store), domain=vnni.DOMAIN)
        return self.op("Slice", y, *map(self._integers, (0, outputs, -1))) if missing else y

    def _onnxruntimes_product(self, tokens: Sequence[ir.Value], matrix: Matrix, encode: _Encode) -> ir.Value:
        def store() -> tuple[ir.Value, ...]:
            codes, scales = encode()
            return self.constant(codes.T.contiguous(), ir.DataType.INT8), self.constant(scales)

        (codes, token_scales), (weights, scales) = tokens, self.once(matrix.name, store)
        zero = self.number(vnni.ZERO, ir.DataType.UINT8)
        return self.op("MatMulIntegerToFloat", codes, weights, token_scales, scales, zero, domain="com.microsoft")

    def _integers(self, *values: int) -> ir.Value:
        return self.number(list(values), ir.DataType.INT64)


class GpuBuilder(Builder):
    """Q/DQ pairs around a MatMul, which TensorRT fuses into one narrow product."""

    def narrow_products(self, x: ir.Value, matrices: Sequence[Matrix], format: Format) -> list[ir.Value]:
        (matrix,) = matrices
        weight = self._dequantized_weight(matrix, format)
        if format.weights_only:
            return [self.op("MatMul", x, weight)]
        # TensorRT takes only constant scales, so each token is brought to [−1, 1] first and scaled back afterwards.
        last = self.number([-1], ir.DataType.INT64)
        lowest = self.op("Neg", self.op("ReduceMin", x, last))
        # TINY is added because a Max with it could turn a token of NaN into one of plain numbers.
        peaks = self.op("Add", self.op("Max", self.op("ReduceMax", x, last), lowest), self.number(TINY))
        x = self.op("Div", x, peaks)
        if format.block:
            overall = 1 / (format.largest * FP8_LARGEST)
            settings: dict[str, Any] = {"axis": -1, "block_size": format.block}
            codes, scales = self.node(
                "TRT_FP4DynamicQuantize",
                x,
                self.number(overall, ir.DataType.FLOAT),
                domain="trt",
                outputs=2,
                scale_type=int(ir.DataType.FLOAT8E4M3FN),
                **settings,
            ).outputs
            x = self.op(
                "DequantizeLinear", codes, self.op("DequantizeLinear", scales, self.number(overall)), **settings
            )
        else:
            step, zero = self.number(1 / format.largest), self.number(0, format.onnx)
            x = self.op("DequantizeLinear", self.op("QuantizeLinear", x, step, zero), step, zero)
        return [self.op("Mul", self.op("MatMul", x, weight), peaks)]

    def _dequantized_weight(self, matrix: Matrix, format: Format) -> ir.Value:
        """[inputs, outputs]. The stored rows are outputs, the layout that narrow tensor cores want."""

        def store() -> tuple[ir.Value, ...]:
            codes, scales = format.encode(matrix.weight())
            if format.onnx == ir.DataType.FLOAT4E2M1:
                scale_codes, overall = encode_block_scales(scales)
                parts = [self.constant(scale_codes, ir.DataType.FLOAT8E4M3FN), self.constant(overall)]
            else:
                parts = [self.constant(scales if format.block else scales[:, 0])]
            return self.constant(codes, format.onnx), *parts

        codes, *scales = self.once(matrix.name, store)
        scale = self.op("DequantizeLinear", *scales) if len(scales) > 1 else scales[0]
        settings = {"axis": 1, "block_size": format.block} if format.block else {"axis": 0}
        return self.op("Transpose", self.op("DequantizeLinear", codes, scale, **settings), perm=[1, 0])
