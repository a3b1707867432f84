"""What twoam's CPU operators compute, as ONNX functions. A machine that has no kernel for them runs these."""

import onnx
import onnx_ir as ir

from twoam_export.trace import CPU_OPSET
from twoam_runtime.engines.vnni import DOMAIN, LARGEST, LEAST_SCALE, PANEL, PRODUCT, QUANTIZE, ZERO

# ReduceMax passes over a NaN, which integers would then hide for good, so a sum brings it into the scale.
# Seen as rows, the tokens are quantised in one pass over memory, where a Div before it would make two.
# ONNX Runtime 1.23, the last for Python 3.10, has only its own QuantizeLinear at this opset.
_QUANTIZE = f"""
{QUANTIZE} (x) => (codes, scales) {{
    last = Constant <value_ints = [-1]> ()
    highest = ReduceMax (x, last)
    lowest = ReduceMin (x, last)
    deepest = Neg (lowest)
    peaks = Max (highest, deepest)
    largest = Constant <value_float = {LARGEST:.1f}> ()
    steps = Div (peaks, largest)
    least = Constant <value_float = {LEAST_SCALE:.1e}> ()
    finite_scales = Max (steps, least)
    total = ReduceSum (x, last)
    zero_or_nan = Sub (total, total)
    scales = Add (finite_scales, zero_or_nan)

    rows = Flatten <axis = -1> (x)
    row_scales = Reshape (scales, last)
    count = Shape (row_scales)
    zeros = ConstantOfShape <value = uint8[1] {{{ZERO}}}> (count)
    row_codes = com.microsoft.QuantizeLinear <axis = 0> (rows, row_scales, zeros)
    shape = Shape (x)
    codes = Reshape (row_codes, shape)
}}"""

# ONNX Runtime works out the offsets for itself. It unpacks the panels once, as it loads the graph, and does that four
# times as fast in two transposes as in one.
_PRODUCT = f"""
{PRODUCT} (codes, token_scales, panels, scales, offsets) => (y) {{
    turned = Transpose <perm = [0, 1, 3, 2]> (panels)
    strip = Constant <value_ints = [0, -1, {PANEL}]> ()
    strips = Reshape (turned, strip)
    by_input = Transpose <perm = [1, 0, 2]> (strips)
    weights = Flatten <axis = 1> (by_input)
    zero = Constant <value = uint8 {{{ZERO}}}> ()
    y = com.microsoft.MatMulIntegerToFloat (codes, weights, token_scales, scales, zero)
}}"""


def define() -> list[ir.Function]:
    header = f'<domain: "{DOMAIN}", opset_import: ["": {CPU_OPSET}, "com.microsoft": 1]>'
    return [ir.serde.deserialize_function(onnx.parser.parse_function(header + text)) for text in (_QUANTIZE, _PRODUCT)]
