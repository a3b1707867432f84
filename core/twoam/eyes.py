"""What the local Agent's eyes take and give. Training writes this into their file, and the Agent reads it."""

import re
from collections.abc import Sequence

import numpy as np

from twoam.config import Settings
from twoam.messages import POINT_RANGE, Array
from twoam.pose import GRIPPER

FORMAT = 1
METADATA_KEY = "twoam.eyes"
CELL_PX = 2
"""The side of one cell of a heat map."""


class EyesSpec(Settings, frozen=True, kw_only=True):
    format: int = FORMAT
    image_size: tuple[int, int]
    words: tuple[str, ...]
    """Every word of the training labels. A subtask is the set of those that it has."""

    @property
    def grid(self) -> tuple[int, int]:
        return self.image_size[0] // CELL_PX, self.image_size[1] // CELL_PX

    @staticmethod
    def split(subtask: str) -> list[str]:
        return re.findall(r"\w+", subtask.casefold())

    def encode_words(self, subtasks: Sequence[str]) -> Array:
        """[subtasks, words]: 1 where the subtask has the word."""
        said = [set(self.split(subtask)) for subtask in subtasks]
        return np.array([[word in words for word in self.words] for words in said], np.float32)

    @staticmethod
    def encode_hand(states: Array) -> Array:
        """[B, 3] of about unit size: the hand's height and closure, and the last of the closure magnified.

        Fingers that hold a thin rim are within a few per cent of shut.
        """
        height_m, closure = states[:, 2], states[:, GRIPPER]
        return np.stack([10 * height_m, 2 * closure, 20 * (closure - 0.9).clip(0)], axis=1).astype(np.float32)


def cell_centres(grid: tuple[int, int]) -> Array:
    """[rows, columns, 2]: the middle of each cell as a point."""
    y, x = ((np.arange(cells) + 0.5) * POINT_RANGE / cells for cells in grid)
    return np.stack(np.meshgrid(x, y), axis=-1)
