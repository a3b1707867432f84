"""The folder of captured poses. Each is on the disk as soon as it is taken, so no refusal or kill loses one."""

from pathlib import Path
from typing import Literal

import numpy as np
from msgspec.structs import replace
from PIL import Image

from twoam import pose
from twoam.config import Settings
from twoam.errors import InputError
from twoam.files import atomic
from twoam.messages import Array
from twoam_runtime.cameras.optics import VERSION, Optics, read_stored, write_stored

Target = Literal["marker", "fingertips"]
INDEX_NAME = "poses.json"
MAX_POSES = 60
APART_M, APART_RAD = 0.03, np.radians(10)


class Sample(Settings, frozen=True, kw_only=True):
    hand: tuple[float, float, float, float, float, float, float]
    """xyz and xyzw in the base frame."""
    pixels: tuple[tuple[float, float], ...] = ()
    """The marker's corners, or the click, which may be yet to come."""


class Index(Settings, frozen=True, kw_only=True):
    version: int = VERSION
    target: Target
    optics: Optics
    samples: tuple[Sample, ...] = ()


class Poses:
    """Samples are numbered from 1, as their pictures are."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder, self.index = folder, index

    @classmethod
    def load(cls, folder: Path) -> "Poses":
        if not (folder / INDEX_NAME).is_file():
            raise InputError(f"{folder} holds no poses. Run twoam-calibrate to take some, or name their --folder")
        index = read_stored(folder / INDEX_NAME, Index)
        for number, sample in enumerate(index.samples, 1):
            is_whole = len(sample.pixels) in ((4,) if index.target == "marker" else (0, 1))
            if not (is_whole and any(sample.hand[3:]) and np.isfinite(np.append(sample.hand, sample.pixels)).all()):
                raise InputError(f"pose {number} in {folder / INDEX_NAME} is damaged. Delete the folder to start again")
        return cls(folder, index)

    def picture_path(self, number: int) -> Path:
        return self.folder / f"pose-{number:02}.png"

    def is_new(self, hand: Array) -> bool:
        """A repeated pose would pass for one that was left out of the fit."""
        return not any(is_near(np.array(sample.hand), hand, APART_M, APART_RAD) for sample in self.index.samples)

    def add(self, sample: Sample, picture: Array) -> None:
        with atomic(self.picture_path(len(self.index.samples) + 1)) as draft:
            Image.fromarray(picture).save(draft, compress_level=1)
        self.keep((*self.index.samples, sample))

    def keep(self, samples: tuple[Sample, ...]) -> None:
        self.index = replace(self.index, samples=samples)
        write_stored(self.folder / INDEX_NAME, self.index)


def is_near(hand: Array, other: Array, within_m: float, within_rad: float) -> bool:
    gap_m = np.linalg.norm(hand[pose.XYZ] - other[pose.XYZ])
    return bool(gap_m < within_m and pose.angle(hand[pose.QUAT], other[pose.QUAT]) < within_rad)
