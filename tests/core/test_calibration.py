"""The camera model, against OpenCV's projection and against pictures that numpy turns and crops."""

import pickle

import msgspec
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from twoam.calibration import Calibration, Lens
from twoam.config import convert
from twoam.errors import InputError

TERMS = (-0.2, 0.05, 0.01, -0.02, 0.003, 0.02, 0.01, 0.002)


def random_camera(rng, terms):
    lens = Lens(size_px=(640, 480), focal_px=(600, 580), centre_px=(300, 250), distortion=TERMS[:terms])
    turn, position = Rotation.random(rng=rng), rng.normal(size=3)
    xyz = position + turn.apply(rng.uniform([-0.3, -0.3, 1], [0.3, 0.3, 2], (5, 3)))
    return lens.at(position, turn.as_quat()), turn, xyz


def in_view(points):
    return ((points >= 0) & (points <= 1000)).all(axis=-1)


@pytest.mark.parametrize("terms", [0, 4, 5, 8])
def test_projection_matches_opencv(terms):
    import cv2

    rng = np.random.default_rng(terms)
    for _ in range(20):
        camera, turn, xyz = random_camera(rng, terms)
        matrix, position = np.array([[600, 0, 300], [0, 580, 250], [0, 0, 1.0]]), np.array(camera.position_m)
        shift = -turn.inv().apply(position)
        pixels, _ = cv2.projectPoints(xyz, turn.inv().as_rotvec(), shift, matrix, np.array(TERMS[:terms] or [0.0] * 4))
        assert camera.project(xyz) == pytest.approx(pixels.reshape(-1, 2) / [0.64, 0.48], abs=1e-9)
        assert not in_view(camera.project(2 * position - [*xyz, position + turn.apply([0, 0, 1])])).any()


def test_a_barrel_lens_does_not_fold_what_is_far_out_of_view_into_the_picture():
    lens = Lens(size_px=(640, 480), focal_px=(600, 600), centre_px=(320, 240), distortion=(-0.25, 0, 0.001, 0.001))
    aside = np.linspace([0.7, 0, 1], [50, 0, 1], 5000)  # The bare polynomial puts x = 2 in the very middle.
    assert (lens.pixels_of(aside)[:, 0] > 640).all()


@pytest.mark.parametrize("clockwise_deg", [0, 90, 180, 270])
def test_a_turned_and_cropped_camera_finds_each_point_in_the_turned_and_cropped_picture(clockwise_deg):
    camera, _, xyz = random_camera(np.random.default_rng(clockwise_deg), 8)
    picture = np.zeros((480, 640), int)
    columns, rows = camera.pixels(xyz).astype(int).T
    picture[rows, columns] = range(1, 6)
    picture = np.rot90(picture, -clockwise_deg // 90)[20:, 10:]
    turned = camera.turned(clockwise_deg).cropped(10, 20, *picture.shape[::-1])
    columns, rows = (turned.project(xyz) / 1000 * picture.shape[::-1]).astype(int).T
    assert picture[rows, columns].tolist() == [1, 2, 3, 4, 5]
    assert camera.turned(clockwise_deg).turned(-clockwise_deg).pixels(xyz) == pytest.approx(camera.pixels(xyz))


def test_a_camera_that_was_used_stores_only_its_own_keys():
    camera, _, xyz = random_camera(np.random.default_rng(0), 0)
    camera.project(xyz)
    stored = msgspec.to_builtins(camera)
    assert list(stored) == ["size_px", "focal_px", "centre_px", "position_m", "orientation_xyzw"]
    assert convert(stored, Calibration, "camera") == camera == pickle.loads(pickle.dumps(camera))
    for change in ({"distortion": [0.1]}, {"distortion": [np.nan] * 4}, {"orientation_xyzw": [0, 0, 0, 2]}):
        with pytest.raises(InputError, match=next(iter(change))):
            convert(stored | change, Calibration, "camera")
