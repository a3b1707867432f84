"""OpenCV's files come from its own writer. ROS's are laid out as camera_calibration and `rostopic echo` write them."""

import cv2
import numpy as np
import pytest

from twoam.calibration import Lens
from twoam.errors import InputError
from twoam_runtime.calibration.lens_files import read_lens

MATRIX, TERMS = np.array([[560.5, 0, 328.5], [0, 561, 232.5], [0, 0, 1]]), (-0.18, 0.06, 1e-05, -0.0003, 0.0)
LENS = Lens(size_px=(640, 480), focal_px=(560.5, 561), centre_px=(329, 233), distortion=TERMS)
OST_YAML = """image_width: 640
image_height: 480
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [560.5  ,   0.   , 328.5  ,
           0.   , 561.   , 232.5  ,
           0.   ,   0.   ,   1.   ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.180000, 0.060000, 0.000010, -0.000300, 0.000000]
projection_matrix:
  rows: 3
  cols: 4
  data: [530., 0., 330., 0., 0., 540., 231., 0., 0., 0., 1., 0.]
"""
OST_TXT = """# oST version 5.0 parameters


[image]

width
640

height
480

[narrow_stereo]

camera matrix
560.500000 0.000000 328.500000
0.000000 561.000000 232.500000
0.000000 0.000000 1.000000

distortion
-0.180000 0.060000 0.000010 -0.000300 0.000000
"""
ECHO = """header:
  frame_id: "camera"
height: 480
width: 640
distortion_model: "plumb_bob"
D: [-0.18, 0.06, 1e-05, -0.0003, 0.0]
K: [560.5, 0.0, 328.5, 0.0, 561.0, 232.5, 0.0, 0.0, 1.0]
roi:
  height: 0
  width: 0
---
"""
INTERACTIVE = """<?xml version="1.0"?>
<opencv_storage>
<calibrationDate>"Mon Jan  4 10:00:00 2027"</calibrationDate>
<cameraResolution>
  640 480</cameraResolution>
<cameraMatrix type_id="opencv-matrix">
  <rows>3</rows>
  <cols>3</cols>
  <dt>d</dt>
  <data>
    560.5 0. 328.5 0. 561. 232.5 0. 0. 1.</data></cameraMatrix>
<dist_coeffs type_id="opencv-matrix">
  <rows>1</rows>
  <cols>5</cols>
  <dt>d</dt>
  <data>
    -0.18 0.06 1.e-05 -3.e-04 0.</data></dist_coeffs>
</opencv_storage>
"""


def from_opencv(suffix, terms=TERMS, fisheye=0):
    storage = cv2.FileStorage(suffix, cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY)
    storage.write("image_width", 640)
    storage.write("image_height", 480)
    storage.writeComment("flags: +fix_k4 +fix_k5")
    storage.write("fisheye_model", fisheye)
    storage.write("camera_matrix", MATRIX)
    storage.write("distortion_coefficients", np.array(terms)[:, None])
    return storage.releaseAndGetString()


FILES = {suffix: from_opencv(suffix) for suffix in (".yml", ".xml", ".json")}
FILES |= {"4.x": "%YAML:1.0\n---\n" + FILES[".yml"][FILES[".yml"].index("image_width") :]}
FILES |= {"interactive": INTERACTIVE, "ost.yaml": OST_YAML, "ost.txt": OST_TXT, "ros": ECHO, "ros2": ECHO.lower()}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_programs_file_gives_the_same_lens(name, encoding, newline, tmp_path):
    (tmp_path / "lens").write_text(FILES[name], encoding, newline=newline)
    assert read_lens(tmp_path / "lens") == LENS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (OST_YAML.replace("plumb_bob", "equidistant"), "fisheye"),
        (OST_YAML.replace("distortion_model: plumb_bob", "camera_model: fisheye"), "fisheye"),
        (from_opencv(".yml", TERMS[:4], fisheye=1), "fisheye"),
        (from_opencv(".yml", [0.01] * 12), "thin prism"),
        (OST_YAML.replace("image_width", "wide"), "lacks image_width"),
        (OST_YAML.replace("560.5", "wide"), "camera_matrix must be numbers"),
        (OST_YAML.replace("0.060000", "nan"), "finite"),
        (ECHO.replace("1.0]", "0.0]"), "camera matrix must be"),
        (OST_TXT * 2, "is not OpenCV's"),
        (FILES[".xml"][:-60], "is not OpenCV's"),
        ("", "is not OpenCV's"),
        ("[" * 2000, "is not OpenCV's"),
    ],
    ids=range(12),
)
def test_what_twoam_cannot_use_is_refused(text, message, tmp_path):
    (tmp_path / "lens").write_text(text)
    with pytest.raises(InputError, match=message):
        read_lens(tmp_path / "lens")
