"""Sightings as tensors, shifted and tinted so that the eyes follow objects and not places in the picture."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from twoam.eyes import EyesSpec
from twoam.images import resize
from twoam.messages import POINT_RANGE, Array
from twoam_train.sightings import Sighting

MAX_SHIFT = 1 / 16
"""Of a side."""
GAIN, TINT, BRIGHTNESS, GRAIN = 0.1, 0.03, 8.0, 2.0
"""Standard deviations: two factors, and two amounts out of 255."""


class Batch(NamedTuple):
    pixels: Tensor
    hand: Tensor
    words: Tensor
    """[B, answers, words]. A sighting with fewer answers is padded, with NaN for its points."""
    points: Tensor
    reached: Tensor
    holding: Tensor


def encode(sightings: Sequence[Sighting], spec: EyesSpec, rng: np.random.Generator | None) -> Batch:
    """Without `rng`, the pictures stay as they are."""
    shape = len(sightings), max(1, *(len(sighting.answers) for sighting in sightings))
    words, points, reached = np.zeros((*shape, len(spec.words))), np.full((*shape, 2), np.nan), np.full(shape, np.nan)
    for row, sighting in enumerate(sightings):
        if count := len(sighting.answers):
            subtasks, points[row, :count], reached[row, :count] = zip(*sighting.answers, strict=True)
            words[row, :count] = spec.encode_words(subtasks)
    pixels = np.stack([resize(sighting.view, spec.image_size) for sighting in sightings])
    if rng is not None:
        pixels, points = _shifted(pixels, points, rng)
        pixels = _tinted(pixels, rng)
    hand = spec.encode_hand(np.stack([sighting.hand for sighting in sightings]))
    arrays = pixels, hand, words, points, reached, np.array([sighting.holding for sighting in sightings])
    return Batch(*(torch.from_numpy(array.astype(np.float32, copy=False)) for array in arrays))


def _shifted(pixels: Array, points: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    size = np.array(pixels.shape[1:3])
    most = np.round(MAX_SHIFT * size).astype(int)
    shifts = rng.integers(-most, most + 1, (len(pixels), 2))
    padded = np.pad(pixels, [(0, 0), *zip(most, most, strict=True), (0, 0)], "edge")
    crops = [image[y : y + size[0], x : x + size[1]] for image, (y, x) in zip(padded, most - shifts, strict=True)]
    moved = points + (shifts / size * POINT_RANGE)[:, None, ::-1]
    return np.stack(crops), np.where(((moved < 0) | (moved > POINT_RANGE)).any(-1, keepdims=True), np.nan, moved)


def _tinted(pixels: Array, rng: np.random.Generator) -> Array:
    each = len(pixels), 1, 1
    factor = (rng.normal(1, GAIN, (*each, 1)) + rng.normal(0, TINT, (*each, 3))).astype(np.float32)
    grain = GRAIN * rng.standard_normal(pixels.shape[1:], dtype=np.float32)
    return pixels * factor + rng.normal(0, BRIGHTNESS, (*each, 1)).astype(np.float32) + grain
