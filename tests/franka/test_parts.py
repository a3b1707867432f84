"""The parts of the driver that need no arm."""

import subprocess
import sys
import time

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from twoam.errors import InputError
from twoam_runtime.robots.franka import open_robot
from twoam_runtime.robots.franka.interpolator import Interpolator
from twoam_runtime.robots.franka.kinematics import FLANGE, FRANKA_HAND
from twoam_runtime.robots.franka.settings import READY_RAD
from twoam_runtime.robots.franka.spaces import SPACES

PERIOD_S = 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no default"),
        ({"address": " "}, "no default"),
        ({"adress": "192.0.2.1"}, "Did you mean `address`"),
        ({"address": "192.0.2.1", "simulator": True}, "loopback"),
        ({"address": "192.0.2.1", "push_force_n": 40}, "below `collision_force_n`"),
        ({"address": "192.0.2.1", "home_rad": [0, -45, 0, -135, 0, 90, 45]}, "joint 2 .* radians"),
        ({"address": "192.0.2.1", "stiffness_n_m": float("nan")}, "stiffness_n_m"),
        ({"address": "192.0.2.1", "joint_stiffness_nm_rad": [600] * 6}, "joint_stiffness_nm_rad"),
    ],
)
def test_bad_settings_are_refused_before_connecting(options, message, monkeypatch):
    monkeypatch.setattr("twoam_runtime.robots.franka.Franka", lambda *_: pytest.fail("it connected"))
    with pytest.raises(InputError, match=message):
        open_robot(options, time.monotonic)


def test_the_reference_is_continuous_and_never_outruns_its_targets_however_the_ticks_jitter():
    random = np.random.default_rng(0)
    position, rotation = np.zeros(3), Rotation.random(random_state=0)
    interpolator = Interpolator(SPACES["pose"], np.r_[position, rotation.as_quat()], PERIOD_S)
    times_s, places = np.arange(0, 5.5, 0.005), []
    arrivals_s = list(np.sort(np.arange(100) * PERIOD_S + random.uniform(0, 0.045, 100)))
    for time_s in times_s:
        while arrivals_s and arrivals_s[0] <= time_s:
            step, turn = (vector / np.linalg.norm(vector) * PERIOD_S for vector in random.normal(1, 0.5, (2, 3)))
            position, rotation = position + 0.25 * step, Rotation.from_rotvec(turn) * rotation
            interpolator.aim(np.r_[position, rotation.as_quat() * random.choice([-1, 1])], arrivals_s.pop(0))
        places.append(interpolator.at(time_s)[0])
    places = np.array(places)
    rotations = Rotation.from_quat(places[:, 3:])
    assert np.linalg.norm(np.diff(places[:, :3], axis=0), axis=1).max() <= 0.25 * 0.005 + 1e-9
    assert (rotations[1:] * rotations[:-1].inv()).magnitude().max() <= 1.0 * 0.005 + 1e-9
    assert places[-1, :3] == pytest.approx(position) and (rotations[-1] * rotation.inv()).magnitude() < 1e-9
    assert not interpolator.at(times_s[-1])[1].any()


def test_the_reference_arrives_as_the_next_target_is_due():
    interpolator = Interpolator(SPACES["pose"], np.array([0, 0, 0, 0, 0, 0, 1.0]), PERIOD_S)
    interpolator.aim(np.array([0.01, 0, 0, 0, 0, 0, 1.0]), 7.0)
    assert [interpolator.at(7 + s)[0][0] for s in (0, 0.025, 0.05, 1)] == pytest.approx([0, 0.005, 0.01, 0.01])
    assert interpolator.at(7.025)[1][0] == pytest.approx([0.2, 0, 0])
    assert interpolator.acceleration[0] == pytest.approx([4, 0, 0])


def test_a_joint_never_outruns_its_own_targets_however_the_ticks_jitter():
    random, period_s, top_rad_s = np.random.default_rng(0), 1 / 15, np.linspace(0.2, 1, 7)
    targets = np.cumsum(random.uniform(-1, 1, (60, 7)) * top_rad_s * period_s, axis=0)
    arrivals = list(zip(np.arange(60) * period_s + random.uniform(0, 0.06, 60), targets, strict=True))
    interpolator, places = Interpolator(SPACES["joints"], np.zeros(7), period_s), []
    for time_s in np.arange(0, 4.5, 0.005):
        while arrivals and arrivals[0][0] <= time_s:
            arrival_s, target = arrivals.pop(0)
            interpolator.aim(target, arrival_s)
        places.append(interpolator.at(time_s)[0])
    assert (np.abs(np.diff(places, axis=0)) <= top_rad_s * 0.005 + 1e-9).all()
    assert places[-1] == pytest.approx(targets[-1])


def test_the_ready_pose_is_where_frankas_documentation_puts_it():
    ready = np.array(READY_RAD)
    assert np.abs(FRANKA_HAND.pose(ready)) == pytest.approx([0.307, 0, 0.487, 1, 0, 0, 0], abs=1e-3)
    assert FLANGE.pose(ready)[:3] == pytest.approx([0.307, 0, 0.590], abs=1e-3)


def test_the_geometry_needs_no_driver():
    code = "import sys; sys.modules['franky'] = None; import twoam_runtime.robots.franka.kinematics"
    subprocess.run([sys.executable, "-c", code], check=True)
