"""An Agent omits fields and misplaces points, so training does the same to its labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from twoam.config import Settings
from twoam.errors import InputError
from twoam.messages import POINT_RANGE, Array
from twoam_train.samples import Samples

Chance = Annotated[float, Meta(ge=0, le=1)]


class Corruption(Settings, frozen=True):
    drop_subtask: Chance = 0.1
    drop_grasp: Chance = 0.2
    drop_place: Chance = 0.2
    drop_move: Chance = 0.5
    noise: Annotated[float, Meta(ge=0)] = 15.0
    """The standard deviation of each coordinate, out of 1000."""


# Row i says which of subtask, grasp, place and move survive. The empty command is left out.
_SUBSETS = (np.arange(1, 16)[:, None] >> np.arange(4) & 1).astype(bool)


def corrupt(samples: Samples, settings: Corruption, rng: np.random.Generator) -> Samples:
    subtasks, points = corrupt_commands(samples.subtasks, samples.points, settings, rng)
    return replace(samples, subtasks=subtasks, points=points)


def corrupt_commands(
    subtasks: Sequence[str | None], points: Array, settings: Corruption, rng: np.random.Generator
) -> tuple[list[str | None], Array]:
    """Drop each available field independently, given that one survives, and add clipped noise to the points."""
    has_text = np.array([bool(text and text.strip()) for text in subtasks])
    available = np.column_stack([has_text, ~np.isnan(points).any(axis=-1)])
    drop = np.array([settings.drop_subtask, settings.drop_grasp, settings.drop_place, settings.drop_move])
    keep_chance = np.where(available, 1 - drop, 0.0)[:, None]
    # Drawing among the 15 subsets is exact. Restoring a field to an emptied command would favour that field.
    cumulative = np.where(_SUBSETS, keep_chance, 1 - keep_chance).prod(axis=-1).cumsum(axis=-1)
    if not cumulative[:, -1].all():
        raise InputError("a sample has no field that may be kept: give it a subtask, or lower a [corruption] drop rate")
    kept = _SUBSETS[(cumulative <= rng.random((len(available), 1)) * cumulative[:, -1:]).sum(axis=-1)]

    points = (points + rng.normal(0, settings.noise, points.shape)).clip(0, POINT_RANGE)
    texts = [text if keep else None for text, keep in zip(subtasks, kept[:, 0], strict=True)]
    return texts, np.where(kept[:, 1:, None], points, np.nan)
