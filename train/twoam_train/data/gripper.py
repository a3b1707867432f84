"""What a gripper's numbers say about grasps. Closures run from 0 (open) to 1 (closed), one for each step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from twoam.messages import Array

MOVED, STILL = 0.08, 0.02
"""Fingers that close by `MOVED` have closed on something, however wide. Less than `STILL` is noise."""
SHUT = 0.95
FIRM = 0.6
"""A hand that only opens or grasps, as the Franka's does, takes no smaller command for a grasp."""
LIFT_M = 0.02


class Trace(NamedTuple):
    """One gripper through one episode."""

    measured: Array
    commanded: Array
    height_m: Array | None


def stretches(flags: Array) -> list[tuple[int, int]]:
    """Where each run of true values starts, and where it has ended."""
    return [(a, b) for a, b in np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist()]


def told_to_close(commanded: Array) -> Array:
    """Halfway from its widest to shut counts, as some grippers are never opened far."""
    return commanded > min((commanded.min() + 1) / 2, 1 - MOVED)


def holding(width: Array) -> Array:
    """For a closure that stops on the object: true from when the fingers set off inwards until they turn back."""
    first_move = next((change for change in width - width[0] if abs(change) >= MOVED), None)
    closed = width[0] > 0.5 if first_move is None else first_move < 0
    held, widest, tightest = np.full(len(width), closed), width.min() if closed else width[0], width[0]
    for step, closure in enumerate(width):
        widest, tightest = min(widest, closure), max(tightest, closure)
        # Only half the way back is a release, so that an object that yields or settles stays held.
        if closure < (widest + tightest) / 2 if closed else closure >= widest + MOVED:
            closed, onset = not closed, step
            gained = (width[: step + 1] - widest) if closed else (tightest - width[: step + 1])
            while onset > 0 and STILL < gained[onset - 1] < gained[onset]:
                onset -= 1
            held[onset:] = closed
            widest, tightest = widest if closed else closure, closure
    return held


def is_width(traces: Sequence[Trace]) -> bool:
    """Whether most grasps ask only for the object's own width, and so would not close a hand or squeeze."""
    votes = []
    for measured, commanded, _ in traces:
        for start, end in stretches(holding(commanded)):
            level, squeeze = np.median(commanded[start:end]), np.median((commanded - measured)[start:end])
            votes.append(level < FIRM or (level < SHUT and squeeze < STILL))
    return 2 * sum(votes) > len(votes)


def as_commands(width: Array) -> Array:
    """Shut while it holds something, and otherwise as wide as it is about to open."""
    commands, held = np.ones_like(width), holding(width)
    for start, end in stretches(~held):
        commands[start:end] = width[start:end].min()
    return commands


def moves(trace: Trace) -> bool:
    return bool(np.ptp(trace.measured) >= MOVED)


def disobeys(trace: Trace) -> bool:
    """The state goes one way when the action goes the other."""
    measured, commanded = trace.measured[1:], trace.commanded[:-1]
    return bool(np.cov(measured, commanded, ddof=0)[0, 1] < -0.3 * measured.std() * commanded.std() - 1e-9)


def looks_reversed(trace: Trace) -> bool:
    """Read backwards, a pick starts with fingers that are shut on nothing, and they open to carry."""
    opened = stretches(~holding(trace.commanded))
    if trace.measured[0] < SHUT or not opened:
        return False
    if len(opened) == 1 and trace.measured[-1] >= SHUT:
        return True
    # Fingers can be stopped on their way in, and not on their way out.
    stopped = (trace.commanded < MOVED) & (trace.measured > 2 * MOVED)
    if all(stopped[start:end].mean() > 0.8 for start, end in opened):
        return True
    if (height_m := trace.height_m) is None:
        return False
    start, end = opened[0]
    return bool(min(height_m[: start + 1].max(), height_m[start:end].max()) - height_m[start] >= LIFT_M)


def is_in_metres(trace: Trace) -> bool:
    """A width of a few centimetres, read on a scale from 0 to 1, stays near one end and at first moves towards it."""
    gap = np.minimum(trace.measured, 1 - trace.measured)
    return bool(np.ptp(trace.measured) < 0.15 and 0.03 < gap[0] < 0.15 and gap[0] - gap.min() > 0.01)
