"""Joins a new chunk to the one that has been playing. It was computed from an older moment, so the two disagree."""

import numpy as np

from twoam.embodiment import Gripper, Parts, vectors
from twoam.messages import Array
from twoam_runtime.control.limiters.gripper import grip_changes


def keep_grip(actions: Array, played: Array, observed: Array, parts: Parts) -> None:
    """A gripper that has opened or closed since the observation stays so, until the new chunk catches up with that.

    `actions` start with the new chunk's for the last tick, and are changed in place. `played` is the old chunk's for
    that tick, and `observed` its last before the observation.
    """
    for part, span in _grippers(parts):
        is_closed = part.decode(played[span]) > 0.5
        if is_closed != (part.decode(observed[span]) > 0.5):
            agrees = (part.decode(actions[:, span]) > 0.5) == is_closed
            actions[: agrees.argmax() if agrees.any() else None, span] = played[span]


def steps_before_grip(actions: Array, played: Array, parts: Parts) -> int:
    """How many of `actions` come before the first that opens or closes a gripper."""
    closures = [part.decode(np.vstack([played[span], actions[:, span]])) for part, span in _grippers(parts)]
    changes = [np.flatnonzero(grip_changes(closure[:-1], closure[1:])) for closure in closures]
    return int(min((steps[0] for steps in changes if len(steps)), default=len(actions)))


def blend(head: Array, new: Array, played: Array, parts: Parts) -> None:
    """Fade out, in place, the gap between `played` and `new`, the two chunks' actions for the last tick.

    Fading the gap needs no overlap, which a slow policy does not leave. Deltas and velocities leave no gap. A gripper
    is never blended: half-closed is something that neither chunk asked for.
    """
    weights = np.linspace(1, 0, len(head) + 2)[1:-1, None]
    for part, span in vectors.spans(parts):
        if part.mode == "absolute" and not isinstance(part, Gripper):
            gap = part.difference(part.decode(new[span]), part.decode(played[span]))
            head[:, span] = part.encode(part.advance(part.decode(head[:, span]), weights * gap))


def _grippers(parts: Parts) -> list[tuple[Gripper, slice]]:
    return [
        (part, span) for part, span in vectors.spans(parts) if isinstance(part, Gripper) and part.mode == "absolute"
    ]
