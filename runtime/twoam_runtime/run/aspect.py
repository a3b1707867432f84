"""Whether a camera's pictures have the shape that the policy was trained on. Any other would reach it stretched."""

import math
from collections.abc import Mapping
from typing import Any

from twoam.errors import InputError
from twoam.messages import Array
from twoam.spec import Contract
from twoam_runtime.cameras import Camera
from twoam_runtime.control.tick import Views
from twoam_runtime.robots.ideal import NoiseCamera

TOLERANCE = 0.02
"""848 × 480 passes for 16:9."""


def check_cameras(contract: Contract, cameras: Mapping[str, Camera], tables: Mapping[str, Any] | None = None) -> None:
    """`cameras` and their `tables` in the config go by the rig's names, which may be aliases."""
    views = Views(cameras)
    for name, camera in cameras.items():
        if _trained_ratio(contract, name) and not isinstance(camera, NoiseCamera):  # Noise has no shape to distort.
            check_picture(contract, name, views.image(name), (tables or {}).get(name))


def check_picture(contract: Contract, name: str, picture: Array, table: Mapping[str, Any] | None) -> None:
    ratio, (height, width) = _trained_ratio(contract, name), picture.shape[:2]
    if ratio is None or math.isclose(width / height, ratio, rel_tol=TOLERANCE):
        return
    fit_width, fit_height = min(width, round(height * ratio)), min(height, round(width / ratio))
    remedy = f"Make the robot give {fit_width} × {fit_height}, or train on this camera's pictures"
    if table is not None:
        left, top = (table.get("crop") or (0, 0))[:2]  # The picture is already the crop that is set.
        crop = [left + (width - fit_width) // 2, top + (height - fit_height) // 2, fit_width, fit_height]
        remedy = f"Set crop = {crop} under [cameras.{name}], or the size that the demonstrations had"
    raise InputError(
        f"the {name} camera gives {width} × {height} ({width / height:.2f}:1), and the policy was trained on "
        f"{ratio:.2f}:1, so it would see the scene stretched. {remedy}"
    )


def _trained_ratio(contract: Contract, name: str) -> float | None:
    return contract.aspect_ratios.get(contract.aliases.get(name, name))
