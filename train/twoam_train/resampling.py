"""A demonstration's goals at the policy's rate."""

import numpy as np

from twoam.embodiment import Gripper, Parts, vectors
from twoam.messages import Array


def resampled(goals: Array, parts: Parts, step: int, stride: float, count: int) -> Array:
    """`count` goals from `step` on, `stride` steps apart. Arms are interpolated, and grippers keep their last command.

    A goal is for the end of its period. So the ends are matched, or slower data would lead the arm by too much.
    """
    starts = step + np.arange(count) * stride
    places = (starts + stride - 1).clip(0, len(goals) - 1)
    before, after = np.floor(places).astype(int), np.ceil(places).astype(int)
    pieces = []
    for part, span in vectors.spans(parts):
        if isinstance(part, Gripper):
            pieces.append(goals[:, span].take((starts + 1e-6).astype(int), axis=0, mode="clip"))
        else:
            start, end = part.decode(goals[before, span]), part.decode(goals[after, span])
            pieces.append(part.encode(part.advance(start, part.difference(start, end) * (places - before)[:, None])))
    return vectors.join(pieces).astype(goals.dtype)
