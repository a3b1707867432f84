"""What the eyes learn from: a view, and for some subtasks the hint's point and whether it is reached."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from twoam.messages import Array
from twoam_train.labels import Labels

UNKNOWN = math.nan
SAME_PLACE = 100.0
"""An object's centre may be this far, of 1000, from the centre of what it stands on."""


class Answer(NamedTuple):
    subtask: str
    point: Array
    """The grasp point of a pick, or the place point of a place."""
    reached: float
    """1 if that object is in the gripper, or that destination has its object. Otherwise 0, or `UNKNOWN`."""


class Sighting(NamedTuple):
    view: Array
    """The agent view, at any size."""
    hand: Array
    """xyz, xyzw and gripper."""
    holding: float
    """1, 0 or `UNKNOWN`."""
    answers: Sequence[Answer]


@runtime_checkable
class SightingSource(Protocol):
    def draw_sightings(self, rng: np.random.Generator, count: int) -> list[Sighting]:
        """`count` random moments, which depend on `rng` alone."""
        ...


def answers_at(labels: Labels, step: int) -> tuple[float, list[Answer]]:
    """Whether the hand holds something, and what the labels say of this step's transfer and the one before."""
    transfers = [transfer for transfer, _ in labels.transfers]
    index = next((index for index, transfer in enumerate(transfers) if transfer.start <= step < transfer.end), None)
    if index is None:  # A recording's own commands say where, and not when.
        told = [(labels.subtasks[step], hint[step], UNKNOWN) for hint in (labels.grasp, labels.place)]
        return UNKNOWN, _known(told if np.isnan([point for _, point, _ in told]).any() else [])

    start, grasp, lift, release, end = transfers[index]
    # While the fingers close or open, the labels cannot tell what a picture would show.
    let_go = step >= min(end - 1, release + (lift - grasp) // 2)
    holding = 0.0 if step < grasp or let_go else 1.0 if lift <= step < release else UNKNOWN
    item = labels.grasp[step] if step < lift else labels.hand[step] if step < release else labels.place[step]
    placed = 1.0 if let_go else 0.0 if step < release else UNKNOWN
    if step < grasp and np.linalg.norm(labels.place[step] - item) < SAME_PLACE:
        placed = UNKNOWN  # It is to be put back where it still stands.
    found = [(labels.subtasks[start], item, holding), (labels.subtasks[min(lift, end - 1)], labels.place[step], placed)]
    if index and step < grasp:
        found.append((labels.subtasks[start - 1], labels.place[start - 1], 1.0))
    return holding, _known(found)


def _known(found: Sequence[tuple[str | None, Array, float]]) -> list[Answer]:
    return [Answer(text, point, reached) for text, point, reached in found if text and not np.isnan(point).any()]
