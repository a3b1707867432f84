"""States and actions as vectors [..., width] that hold one part after another."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from twoam.embodiment.parts import Gripper, Joints, Numbers, Part, Pose
from twoam.errors import InputError
from twoam.messages import Array

Parts = tuple[Pose | Joints | Gripper | Numbers, ...]

POSE_AND_GRIPPER: Parts = (Pose(), Gripper())
"""xyz, xyzw and gripper: what twoam's own models take and give, unless they are told otherwise."""


@functools.lru_cache
def spans(parts: Parts) -> tuple[tuple[Part, slice], ...]:
    """Each part with its place in the vector."""
    edges = itertools.pairwise(itertools.accumulate((part.width for part in parts), initial=0))
    return tuple((part, slice(*edge)) for part, edge in zip(parts, edges, strict=True))


def width(parts: Parts) -> int:
    return sum(part.width for part in parts)


@functools.lru_cache
def standard(parts: Parts) -> Parts:
    return tuple(part.standard for part in parts)


def in_words(parts: Sequence[Part]) -> str:
    return ", ".join(map(str, parts)) or "nothing"


def join(pieces: Sequence[Array]) -> Array:
    return np.concatenate(pieces, axis=-1)


@functools.lru_cache
def source(parts: Parts, wanted: Part) -> tuple[Part, slice] | None:
    """Where `wanted` can be had from: the very same part, or else the first that says as much in another form."""
    same = (found for found in spans(parts) if found[0] == wanted)
    absolute = (found for found in spans(parts) if found[0].mode == wanted.mode == "absolute")
    return next(same, None) or next((found for found in absolute if found[0].standard == wanted.standard), None)


def convert(values: Array, parts: Parts, wanted: Parts) -> Array:
    """`values` in other forms, in another order, or with parts left out."""
    if parts == wanted:
        return values
    pieces = [values[..., :0]]
    for part in wanted:
        if (found := source(parts, part)) is None:
            raise InputError(f"{part} cannot be had from {in_words(parts)}")
        given, span = found
        pieces.append(values[..., span] if given == part else part.encode(given.decode(values[..., span])))
    return join(pieces)


def at_home(parts: Parts) -> Array:
    """A valid state for when there is no robot: hands in front of their bases and pointing down, and the rest at 0."""
    pieces = [np.zeros(0)]
    for part in parts:
        home = np.array([0.5, 0, 0.35, 1, 0, 0, 0]) if isinstance(part, Pose) else np.zeros(part.standard.width)
        pieces.append(part.encode(home) if part.mode == "absolute" else np.zeros(part.width))
    return join(pieces)


def flaw(values: Array, parts: Parts) -> str | None:
    return next(filter(None, (part.flaw(values[..., span]) for part, span in spans(parts))), None)


def targets(actions: Array, parts: Parts, measured: Array, period_s: float) -> Array:
    """A chunk [steps, width] in the standard form. Every delta counts from the one standard vector `measured`."""
    pieces = []
    for (part, span), (_, place) in zip(spans(parts), spans(standard(parts)), strict=True):
        path = [measured[place]]
        for action in actions[:, span].astype(float):
            path.append(part.target(action, measured[place], path[-1], period_s))
        pieces.append(np.stack(path[1:]))
    return join(pieces)


def errors(a: Array, b: Array, parts: Parts) -> dict[str, Array]:
    """`Part.errors` of standard vectors, as flat arrays over every step and arm."""
    found: dict[str, list[Array]] = {}
    for part, span in spans(parts):
        for measure, values in part.errors(a[..., span], b[..., span]).items():
            found.setdefault(measure, []).append(np.ravel(values))
    return {measure: np.concatenate(values) for measure, values in found.items()}
