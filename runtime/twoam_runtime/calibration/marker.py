"""The printed marker: one ArUco square, fixed anywhere on the hand."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from twoam.calibration import OPENCV_OFFSET_PX
from twoam.errors import InputError
from twoam.files import atomic
from twoam.messages import Array

SIDE_MM, MARGIN_MM = 72, 12
_PX_PER_MM = 10
_ID = 7
_FLATTEST = 0.4
"""Its area over its longest side squared. Seen more nearly edge on, its corners come out pixels wrong."""
_DICTIONARY = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)


def write(path: Path) -> None:
    """The marker in its white margin, with the resolution that prints it at true size."""
    if path.suffix.lower() not in (".pdf", ".png"):
        raise InputError(f"the marker's name must end in .pdf or .png, unlike {path.name}")
    square = Image.fromarray(cv2.aruco.generateImageMarker(_DICTIONARY, _ID, SIDE_MM * _PX_PER_MM))
    with atomic(path) as draft:
        ImageOps.expand(square, MARGIN_MM * _PX_PER_MM, 255).convert("1").save(draft, dpi=(25.4 * _PX_PER_MM,) * 2)


def find(picture: Array) -> Array | None:
    """Its corners [4, 2] in pixels, always in the same order, or None unless it is seen well, and once."""
    parameters = cv2.aruco.DetectorParameters()
    parameters.cornerRefinementMethod = cv2.aruco.CORNER_REFINE_SUBPIX
    detector = cv2.aruco.ArucoDetector(_DICTIONARY, parameters)
    squares, ids, _ = detector.detectMarkers(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY))
    ours = [] if ids is None else np.flatnonzero(np.ravel(ids) == _ID).tolist()
    if len(ours) != 1:
        return None
    corners = squares[ours[0]].reshape(4, 2)
    faces_camera = cv2.contourArea(corners) >= _FLATTEST * sides(corners).max() ** 2
    return corners.astype(float) + OPENCV_OFFSET_PX if faces_camera else None


def sides(corners: Array) -> Array:
    return np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1)
