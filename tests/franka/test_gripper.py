"""The Franka Hand's logic, on a device that the tests move."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from support.cameras import wait_until
from twoam.errors import TwoamError
from twoam_runtime.robots.franka.grip_latch import GripLatch
from twoam_runtime.robots.franka.gripper import Gripper


class Device:
    """Each command blocks until the test lets it finish."""

    def __init__(self, width_m=0.08, max_width_m=0.08, is_grasped=False):
        self.state = SimpleNamespace(width=width_m, max_width=max_width_m, is_grasped=is_grasped)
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
    devices = []

    def build(device):
        devices.append(device)
        return Gripper(device, 40)

    yield build
    for device in devices:
        del device.state  # This ends the thread that polls it.


def test_the_hand_ignores_wavering_and_carries_out_only_the_newest_wish(hand_on):
    hand = hand_on(device := Device())
    hand.want(1.0)
    wait_until(lambda: device.calls == ["grasp"])
    for closure in (0.0, 1.0, 0.45, 0.55, 0.41):  # None of these waits for the grasp.
        hand.want(closure)
    device.state.width = 0.01
    wait_until(lambda: hand.closure == 0.875)
    device.finish.release(2)
    time.sleep(0.1)
    assert device.calls == ["grasp"]
    hand.want(0.3)
    wait_until(lambda: device.calls == ["grasp", "open"])


def test_a_wish_that_has_not_begun_is_forgotten_on_stop(hand_on):
    hand = hand_on(device := Device())
    hand.want(1.0)
    wait_until(lambda: device.calls == ["grasp"])
    hand.want(0.0)
    hand.forget()
    device.finish.release()
    time.sleep(0.1)
    assert device.calls == ["grasp"]


@pytest.mark.parametrize("grasped_before_connecting", [True, False])
def test_a_grip_that_is_found_is_kept_as_the_object_yields_and_not_taken_again(hand_on, grasped_before_connecting):
    hand = hand_on(device := Device(0.06, is_grasped=True) if grasped_before_connecting else Device())
    device.state.width, device.state.is_grasped = 0.06, True
    hand.want(held := hand.closure)
    device.state.width = 0.058
    wait_until(lambda: hand.closure > held)
    for closure in (held, 1.0):
        hand.want(closure)
        time.sleep(0.05)
    assert device.calls == []
    hand.want(0.0)
    wait_until(lambda: device.calls == ["open"])


def test_a_command_that_does_not_return_is_a_fault_and_one_that_does_is_none(hand_on, monkeypatch):
    monkeypatch.setattr("twoam_runtime.robots.franka.gripper.DEADLINE_S", 0.05)
    hand = hand_on(device := Device())
    hand.want(1.0)
    assert "did not grasp in 0.05 s" in wait_until(lambda: hand.fault)
    device.finish.release()
    wait_until(lambda: hand.fault is None)


def test_a_failed_or_uncalibrated_hand_is_reported(hand_on):
    with pytest.raises(TwoamError, match="not calibrated"):
        hand_on(Device(max_width_m=0.0))
    hand = hand_on(device := Device())
    device.grasp = lambda *_: 1 / 0
    hand.want(1.0)
    assert "division by zero" in wait_until(lambda: hand.fault)


def grip_changes(targets, object_closure):
    """The ticks on which the grip changes, with fingers that take 16 ticks for their stroke and stop on the object."""
    latch, measured, states = GripLatch(0.0, False), 0.0, [False]
    for target in np.clip(targets, 0, 1):
        latch.take(target, measured)
        measured = np.clip(measured + (1 if latch.closed else -1) / 16, 0, object_closure)
        states.append(latch.closed)
    return np.flatnonzero(np.diff(states))


@pytest.mark.parametrize("object_mm", [0, 5, 20, 40, 50, 60])
@pytest.mark.parametrize("style", ["binary", "width", "slow width"])
def test_a_pick_and_a_release_are_one_grasp_and_one_opening_however_the_policy_says_them(style, object_mm):
    random, closure = np.random.default_rng(object_mm), 1 - object_mm / 80
    ramp = {"binary": 1, "width": 16 * closure, "slow width": 40}[style]
    top = 1 if style == "binary" else closure
    clean = np.interp(np.arange(220), [20, 20 + ramp, 120, 120 + ramp], [0, top, top, 0])
    for _ in range(20):
        grasp, release = grip_changes(clean + random.uniform(-0.04, 0.04, len(clean)), closure)
        assert 20 < grasp <= 22 + ramp and 120 < release <= 122 + ramp


def test_a_stray_target_does_not_grasp_and_a_wrong_width_does_not_drop():
    assert not grip_changes([0, 0.5, 0, 0.1, 0.1, 0], 0.375).size
    assert len(grip_changes([0] + [0.9] * 10 + [0.375] * 10 + [0.25] * 10, 0.375)) == 1


@pytest.mark.parametrize("is_grasped", [True, False])
def test_holding_changes_no_grip_wherever_the_fingers_are_and_go(is_grasped):
    for held in np.linspace(0, 1, 81):
        latch = GripLatch(held, is_grasped)
        before = latch.closed
        for measured in np.linspace(0, 1, 21):
            latch.take(held, measured)
        assert latch.closed is before


@pytest.mark.parametrize(("target", "closed"), [(0.0, False), (1.0, True)])
def test_fingers_that_were_left_half_way_obey_either_command(target, closed):
    latch = GripLatch(0.5, False)
    latch.take(target, 0.5)
    assert latch.closed is closed
