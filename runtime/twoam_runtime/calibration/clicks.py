"""Clicks on the fingertips. The page is a plain file, so it needs no server, and no display beside the arm."""

import csv
from importlib.resources import files
from pathlib import Path

import jinja2
from msgspec.structs import replace

from twoam.errors import InputError
from twoam.files import atomic
from twoam_runtime.calibration.fit import plain_lens
from twoam_runtime.calibration.poses import Poses

PAGE_NAME = "click.html"
COLUMNS = ["pose", "x_px", "y_px"]
MAX_BYTES = 1 << 16


def write_page(poses: Poses) -> Path:
    pictures = [
        {"file": poses.picture_path(number).name, "click": next(iter(sample.pixels), None)}
        for number, sample in enumerate(poses.index.samples, 1)
    ]
    template = jinja2.Template(files(__package__).joinpath(PAGE_NAME).read_text("utf-8"), autoescape=True)
    with atomic(poses.folder / PAGE_NAME) as draft:
        draft.write_text(template.render(pictures=pictures, columns=COLUMNS), "utf-8")
    return poses.folder / PAGE_NAME


def take(path: Path, poses: Poses) -> None:
    """Replace all clicks with the file's. A pose that it leaves out is not used."""
    if poses.index.target != "fingertips":
        raise InputError(f"the poses in {poses.folder} are of the marker, and need no clicks. Use --fit")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is too large for a file of clicks. Give the one that {PAGE_NAME} saves")
    lines = path.read_text("utf-8-sig", errors="replace").lower().replace("\0", "").splitlines()
    rows = [(line, cells) for line, row in enumerate(csv.reader(lines), 1) if any(cells := list(map(str.strip, row)))]
    if not rows or rows[0][1] != COLUMNS:
        raise InputError(f"{path} must start with the line {','.join(COLUMNS)}, as {PAGE_NAME} saves it")
    optics, samples = poses.index.optics, poses.index.samples
    width, height = optics.to_view(plain_lens(*optics.sensor.size_px)).size_px
    clicks: dict[int, tuple[tuple[float, float], ...]] = {}
    for line, cells in rows[1:]:
        try:
            first, x, y = map(float, cells)
        except ValueError:
            raise InputError(f"line {line} of {path} must be three numbers: {','.join(COLUMNS)}") from None
        if first not in range(1, len(samples) + 1) or first in clicks:
            raise InputError(f"line {line} of {path} must name a pose from 1 to {len(samples)} that no other line does")
        if not (0 <= x <= width and 0 <= y <= height):
            raise InputError(f"line {line} of {path} lies outside the {width:g} × {height:g} picture")
        clicks[int(first)] = ((x, y),)
    poses.keep(tuple(replace(sample, pixels=clicks.get(number, ())) for number, sample in enumerate(samples, 1)))
