"""The two operators' arithmetic. Each divides its work into tasks, which ONNX Runtime hands to its threads."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from twoam_runtime.engines.vnni import DEPTH, LANES, LARGEST, LEAST_SCALE, PANEL, PRODUCT, QUANTIZE, ZERO
from twoam_runtime.engines.vnni.jit import BYTE, BYTES, FLOAT, FLOATS, INT, INTS, Function, Word

_TOKENS_AT_ONCE = 6
"""With a panel's four vectors that makes 24 sums, which leaves 8 of the 32 registers for their terms."""
_VALUES_A_TASK = 65_536
"""Quantising fewer takes less time than handing them to another core."""
_MAGNITUDE_BITS = 0x7FFFFFFF


class Plan(NamedTuple):
    conditions: Sequence[Any]
    """What the inputs' sizes must satisfy for every task to stay inside them."""
    widths: Sequence[Word | int]
    """Each output's last dimension. The others are the first input's."""
    tasks: Word


class Kernel(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    plan: Callable[[Word, Word, Sequence[Word]], Plan]
    """From the first input's tokens and width, and each input's size in bytes."""
    task: Callable[..., None]
    """Takes the function to write, the task's number, the tokens and width, the outputs' widths and every address."""


def _plan_quantize(tokens: Word, width: Word, _sizes: Sequence[Word]) -> Plan:
    return Plan([(width % LANES).test("==", 0)], [width, 1], tokens.in_blocks_of(_tokens_a_task(width)))


def _tokens_a_task(width: Word) -> Word:
    return width.code.word(_VALUES_A_TASK).in_blocks_of(width)


def _quantize(
    code: Function, task: Word, tokens: Word, width: Word, _: Sequence[Word], x: Word, codes: Word, scales: Word
) -> None:
    share = _tokens_a_task(width)
    with code.range(task * share, ((task + 1) * share).at_most(tokens)) as token:
        start = token * width
        # Magnitudes are ordered as their bits are, with NaN above all. So NaN reaches the scale, and is never hidden.
        peaks = code.variable(INTS(0))
        with code.range(start, start + width, LANES) as index:
            magnitudes = code.and_((x + index * 4).read(INTS), INTS(_MAGNITUDE_BITS))
            code.store(code.intrinsic("umax.v16i32", INTS, code.load(peaks), magnitudes), peaks)
        peak = code.bitcast(code.intrinsic("vector.reduce.umax.v16i32", INT, code.load(peaks)), FLOAT)
        scale = code.intrinsic("maximum.f32", FLOAT, code.fdiv(peak, FLOAT(LARGEST)), FLOAT(LEAST_SCALE))
        (scales + token * 4).write(scale)
        with code.range(start, start + width, LANES) as index:
            steps = code.fdiv((x + index * 4).read(FLOATS), code.in_every_lane(scale))
            whole = code.fptosi(code.intrinsic("roundeven.v16f32", FLOATS, steps), INTS)
            (codes + index).write(code.trunc(code.add(whole, INTS(ZERO)), BYTES))


def _plan_product(tokens: Word, width: Word, sizes: Sequence[Word]) -> Plan:
    _, token_scales, weights, scales, offsets = sizes
    outputs = scales // 4
    conditions = [
        (width % DEPTH).test("==", 0),
        (outputs % PANEL).test("==", 0),
        token_scales.test("==", tokens * 4),
        weights.test("==", width * outputs),
        offsets.test("==", scales),
    ]
    return Plan(conditions, [outputs], outputs // PANEL)


def _product(
    code: Function,
    panel: Word,
    tokens: Word,
    width: Word,
    widths: Sequence[Word],
    codes: Word,
    token_scales: Word,
    weights: Word,
    scales: Word,
    offsets: Word,
    y: Word,
) -> None:
    """One panel of outputs for every token. The panel stays in this core's cache, and the sums in its registers."""
    weights += panel * width * PANEL
    columns = [panel * PANEL + first for first in range(0, PANEL, LANES)]
    # The next panel is fetched from memory at an even pace, so that it has all arrived when this one is done.
    ahead = code.variable((weights + width * PANEL).value)
    pace = code.word(PANEL * DEPTH).in_blocks_of(tokens.in_blocks_of(_TOKENS_AT_ONCE))
    with code.range(0, tokens, _TOKENS_AT_ONCE) as first:
        # A block that runs past the end repeats the last token.
        rows = [(first + row).at_most(tokens - 1) for row in range(_TOKENS_AT_ONCE)]
        sums = [[code.variable((offsets + column * 4).read(INTS)) for column in columns] for _ in rows]
        with code.range(0, width, DEPTH) as depth:
            wanted = Word(code, code.load(ahead))
            code.intrinsic("prefetch.p0", ir.VoidType(), wanted.pointer(BYTE), INT(0), INT(2), INT(1))  # Read into L2.
            code.store((wanted + pace).value, ahead)
            terms = [(weights + depth * PANEL + lane * DEPTH).read(INTS) for lane in range(0, PANEL, LANES)]
            for row, row_sums in zip(rows, sums, strict=True):
                four_codes = code.in_every_lane((codes + row * width + depth).read(INT))
                for total, four_weights in zip(row_sums, terms, strict=True):
                    added = code.intrinsic("x86.avx512.vpdpbusd.512", INTS, code.load(total), four_codes, four_weights)
                    code.store(added, total)
        for row, row_sums in zip(rows, sums, strict=True):
            token_scale = code.in_every_lane((token_scales + row * 4).read(FLOAT))
            for total, column in zip(row_sums, columns, strict=True):
                scaled = code.fmul(code.sitofp(code.load(total), FLOATS), (scales + column * 4).read(FLOATS))
                (y + (row * widths[0] + column) * 4).write(code.fmul(scaled, token_scale))


KERNELS = (
    Kernel(QUANTIZE, ("float32",), ("uint8", "float32"), _plan_quantize, _quantize),
    Kernel(PRODUCT, ("uint8", "float32", "int8", "float32", "int32"), ("float32",), _plan_product, _product),
)
