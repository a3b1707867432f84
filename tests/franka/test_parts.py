"""The parts of the driver that need no arm."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.cameras import wait_until
from twoam.errors import InputError, TwoamError
from twoam_runtime.robots.franka import open_robot
from twoam_runtime.robots.franka.gripper import Gripper
from twoam_runtime.robots.franka.interpolator import Interpolator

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
    ],
)
def test_bad_settings_are_refused_before_connecting(options, message, monkeypatch):
    monkeypatch.setattr("twoam_runtime.robots.franka.Franka", lambda *_: pytest.fail("it connected"))
    with pytest.raises(InputError, match=message):
        open_robot(options, time.monotonic)


def test_the_reference_is_continuous_and_never_outruns_its_targets_however_the_ticks_jitter():
    random = np.random.default_rng(0)
    position, rotation = np.zeros(3), Rotation.random(random_state=0)
    interpolator = Interpolator(np.r_[position, rotation.as_quat()], PERIOD_S)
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
    interpolator = Interpolator(np.array([0, 0, 0, 0, 0, 0, 1.0]), PERIOD_S)
    interpolator.aim(np.array([0.01, 0, 0, 0, 0, 0, 1.0]), 7.0)
    assert [interpolator.at(7 + s)[0][0] for s in (0, 0.025, 0.05, 1)] == pytest.approx([0, 0.005, 0.01, 0.01])
    assert interpolator.at(7.025)[1][0] == pytest.approx(
        [0.2, 0, 0]
    ) and interpolator.acceleration_m_s2 == pytest.approx([4, 0, 0])


class Device:
    """Each command blocks until the test lets it finish."""

    def __init__(self, width_m=0.08, max_width_m=0.08):
        self.state = SimpleNamespace(width=width_m, max_width=max_width_m)
        self.calls, self.finish = [], threading.Semaphore(0)

    def grasp(self, width_m, speed_m_s, force_n, inner_m, outer_m):
        assert width_m + outer_m >= 0.08, "an object of any width must count as grasped"
        self.block("grasp")

    def move(self, *_):
        self.block("open")

    def block(self, name):
        self.calls.append(name)
        self.finish.acquire()


@pytest.fixture
def hand_on():
    grippers = []

    def build(gripper):
        grippers.append(gripper)
        return Gripper(gripper, 40)

    yield build
    for gripper in grippers:
        del gripper.state  # This ends the thread that polls it.


def test_the_hand_ignores_wavering_and_carries_out_only_the_newest_wish(hand_on):
    hand = hand_on(gripper := Device())
    hand.want(1.0)
    wait_until(lambda: gripper.calls == ["grasp"])
    for closure in (0.0, 1.0, 0.45, 0.55, 0.41):  # None of these waits for the grasp.
        hand.want(closure)
    gripper.state.width = 0.02
    wait_until(lambda: hand.closure == 0.75)
    gripper.finish.release(2)
    time.sleep(0.1)
    assert gripper.calls == ["grasp"]
    hand.want(0.3)
    wait_until(lambda: gripper.calls == ["grasp", "open"])


def test_the_hand_keeps_a_wide_object_when_told_to_stay_and_forgets_a_wish_on_stop(hand_on):
    hand = hand_on(gripper := Device(width_m=0.06))
    hand.want(hand.closure)
    time.sleep(0.1)
    assert gripper.calls == []
    hand.want(1.0)
    wait_until(lambda: gripper.calls == ["grasp"])
    hand.want(0.0)
    hand.forget()
    gripper.finish.release()
    time.sleep(0.1)
    assert gripper.calls == ["grasp"]


def test_a_failed_or_uncalibrated_hand_is_reported(hand_on):
    with pytest.raises(TwoamError, match="not calibrated"):
        hand_on(Device(max_width_m=0.0))
    hand = hand_on(gripper := Device())
    gripper.move = lambda *_: 1 / 0
    hand.want(0.0)
    assert isinstance(wait_until(lambda: hand.error), ZeroDivisionError)
