"""twoam's own int8 matrix product for x86 CPUs with AVX-512 VNNI, as two operators of ONNX Runtime.

ONNX Runtime's product reaches three quarters of what such a core can do, and less with few tokens: it waits for each
block of weights to arrive from memory, and stores and reloads its sums along the way. This one does neither.

A bundle holds no machine code. It defines both operators as ONNX functions, which any other CPU runs, to the same bit.
"""

import platform
import sys

DOMAIN = "twoam.cpu"
QUANTIZE = "QuantizeTokens"
"""fp32 [..., inputs] to uint8 codes of that shape, and each token's scale [..., 1]. LANES divides the inputs."""
PRODUCT = "Int8Product"
"""Codes, their scales, int8 weights, their scales [outputs] and int32 offsets [outputs] to fp32 [..., outputs].

The weights are [outputs / PANEL, inputs / DEPTH, PANEL, DEPTH]. An offset is −ZERO times its output's sum of weights.
"""
PANEL, DEPTH, LANES = 64, 4, 16
ZERO, LARGEST = 128, 127
LEAST_SCALE = 1e-14
"""So that a token of zeros divides."""


def suits_this_cpu() -> bool:
    """A CPU with AMX is left to ONNX Runtime, whose product uses that."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return False
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return features["avx512vnni"] and not features["amx-int8"]
