"""Every pose's picture with the hand as the calibration projects it, on one sheet."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from twoam.files import atomic
from twoam_runtime.calibration.fit import Problem, in_base
from twoam_runtime.calibration.judge import Result
from twoam_runtime.calibration.poses import Poses

TILE_WIDTH, COLUMNS = 480, 4
AXIS_M = 0.05
AXIS_COLOURS = ("#ff4040", "#3ddc84", "#4da3ff")


def write_sheet(path: Path, poses: Poses, numbers: Sequence[int], problem: Problem, result: Result) -> None:
    camera, font = result.fit.camera, ImageFont.load_default(18)
    scale = TILE_WIDTH / camera.size_px[0]
    height = round(scale * camera.size_px[1])
    axes = scale * camera.pixels(in_base(problem.hands, AXIS_M * np.eye(4, 3, -1)))
    seen, projected = scale * problem.pixels, scale * result.fit.pixels(problem.hands)
    sheet = Image.new("RGB", (COLUMNS * TILE_WIDTH, -(-len(numbers) // COLUMNS) * height))
    for place, number in enumerate(numbers):
        with Image.open(poses.picture_path(number)) as picture:
            tile = picture.convert("RGB").resize((TILE_WIDTH, height), Image.Resampling.BILINEAR)
        draw = ImageDraw.Draw(tile)
        origin, *tips = axes[place].clip(-1e4, 1e4).tolist()
        for tip, colour in zip(tips, AXIS_COLOURS, strict=True):
            draw.line([*origin, *tip], colour, 2)
        for x, y in seen[place].tolist():
            draw.ellipse((x - 6, y - 6, x + 6, y + 6), outline="#ffc233")
        for x, y in projected[place].clip(-1e4, 1e4).tolist():
            draw.ellipse((x - 2, y - 2, x + 2, y + 2), "#ff40ff")
        caption = f"{number}: {result.errors_px[place]:.1f} px" + ("" if result.used[place] else ", not used")
        draw.text((8, 8), caption, "white", font, stroke_width=2, stroke_fill="black")
        sheet.paste(tile, (place % COLUMNS * TILE_WIDTH, place // COLUMNS * height))
    with atomic(path) as draft:
        sheet.save(draft, quality=90, subsampling=0)
