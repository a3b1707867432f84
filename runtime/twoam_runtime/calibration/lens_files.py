"""A lens from the files of OpenCV's calibration programs and of ROS's camera_calibration."""

import re
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
import yaml

from twoam.calibration import OPENCV_OFFSET_PX, Lens
from twoam.config import convert
from twoam.errors import InputError
from twoam.messages import Array

MAX_BYTES = 4 << 20
"""OpenCV's sample can write every corner of every view."""
_NAMES = {
    "camera_matrix": ("cameramatrix", "k"),
    "distortion_coefficients": ("distortioncoefficients", "distortion", "distcoeffs", "d"),
    "image_width and image_height": ("cameraresolution",),
}
"""What the programs call each value, without case, spaces or underscores."""
_MODELS = ("plumb_bob", "rational_polynomial", "")


def read_lens(path: Path) -> Lens:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB. Give the calibration file, such as ROS's ost.yaml")
    try:
        fields = _parse(path.read_text("utf-8-sig").strip())
    except (cv2.error, SystemError, yaml.YAMLError, ValueError, RecursionError):
        raise InputError(f"{path} is not OpenCV's YAML, XML or JSON, nor ROS's ost.yaml or ost.txt") from None
    fields = {re.sub("[ _]", "", key.lower()): value for key, value in fields.items()}
    if (width := fields.get("imagewidth", fields.get("width"))) is not None:
        fields["cameraresolution"] = [width, fields.get("imageheight", fields.get("height"))]
    matrix, terms, size = (_numbers(fields, name, path) for name in _NAMES)
    model = str(fields.get("distortionmodel", fields.get("cameramodel", ""))).lower()
    if model not in _MODELS or fields.get("fisheyemodel") not in (None, 0, "0") or terms[8:].any():
        remedy = "Calibrate it with 5 or 8 coefficients (ROS's plumb_bob), or leave out --lens"
        raise InputError(f"{path} has a fisheye, thin prism or tilt model, which twoam lacks. {remedy}")
    if len(matrix) != 9 or matrix[[1, 3, 6, 7, 8]].tolist() != [0, 0, 0, 0, 1]:
        raise InputError(f"{path}: the camera matrix must be [fx, 0, cx, 0, fy, cy, 0, 0, 1]. Calibrate the lens again")
    values = {"size_px": size, "focal_px": matrix[[0, 4]], "centre_px": matrix[[2, 5]] + OPENCV_OFFSET_PX}
    values["distortion"] = terms[:8]
    return convert({key: value.tolist() for key, value in values.items()}, Lens, str(path))


def _parse(text: str) -> dict[str, Any]:
    if re.search("opencv[-_](matrix|storage)", text):
        storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        return _plain(storage.root())
    if "[image]" in text:  # ROS's ost.txt: a name on one line, and its numbers on the next.
        blocks = re.findall(r"^([a-z ]+)\n((?:[-+\d.][-+\d.e \t]*(?:\n|\Z))+)", text, re.MULTILINE)
        if len(dict(blocks)) < len(blocks):
            raise ValueError("a stereo pair")
        return {name: words if len(words := numbers.split()) > 1 else words[0] for name, numbers in blocks}
    # `rostopic echo` ends each message with a line of dashes. Every scalar stays text, as YAML 1.1 has no 1e-05.
    return convert(next(yaml.load_all(text, yaml.BaseLoader), None), dict[str, Any], "")


def _plain(node: cv2.FileNode) -> Any:
    if node.isMap():
        return {key: _plain(node.getNode(key)) for key in node.keys()}  # noqa: SIM118 (it is no dict)
    if node.isSeq():
        return [_plain(node.at(index)) for index in range(min(node.size(), 16))]  # `at` walks from the start.
    return node.string() if node.isString() else node.real()


def _numbers(fields: dict[str, Any], name: str, path: Path) -> Array:
    value = next((fields[key] for key in _NAMES[name] if key in fields), None)
    if value is None:
        raise InputError(f"{path} lacks {name}. Add what the lens was calibrated with, or leave out --lens")
    value = value.get("data") if isinstance(value, dict) else value
    try:
        return np.array(msgspec.convert(value, list[float | str | list[float | str]]), float).ravel()
    except ValueError:
        raise InputError(f"{path}: {name} must be numbers") from None
