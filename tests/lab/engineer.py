"""The person at the console. They put cubes on the table, and reach the robot only through a `VirtualDevice`."""

import time

import numpy as np
from scipy.spatial.transform import Rotation

from lab import motions, table
from twoam import Command
from twoam.trials import Mark

SPEED_M_S, ROTATION_RAD_S = 0.2, 0.8
"""At full deflection, as `[teaching]` sets them."""
GAIN_HZ = 2.5
"""A deflection takes about 0.15 s to show, so much more would overshoot."""
GLANCE_S, PATIENCE_S = 0.03, 20
REST_S = 1.6
CLICK_ERROR = 8
"""The standard deviation of a click, out of 1000. That is about 5 mm on the table."""


class Engineer:
    def __init__(self, device, simulator):
        self._device, self._simulator = device, simulator
        self._trials = 0
        device.status()

    def show_marker(self):
        self._start()
        for pose in motions.CALIBRATION_POSES:
            assert self._steer(motions.reach(self._look, *pose)), f"the arm did not reach {pose}"
            time.sleep(REST_S)

    def demonstrate(self, rng):
        cubes_m = table.random_cubes(rng)
        if self._trials:  # Arming the arm for the first time would begin a trial.
            self._device.press("open")
            self._device.press("resume")
            self._wait(lambda status: status["mode"] == "waiting")
            self._steer(motions.reach(self._look, motions.random_start(rng, cubes_m[0])))
            self._wait(lambda status: status["mode"] == "waiting")
        self._simulator("lay_out", cubes_m.tolist())
        self._start()
        self._steer(motions.pick_and_place(self._look))
        self._wait(lambda status: status["mode"] == "waiting")
        return self._judge(cubes_m)

    def try_policy(self, rng, limit_s):
        """Click the first cube and the pad, and press Send."""
        if self._trials:
            self._go_home()
        cubes_m = table.random_cubes(rng)
        self._simulator("lay_out", cubes_m.tolist())
        self._start()
        grasp, place = (table.point_at(at) + rng.normal(0, CLICK_ERROR, 2) for at in (cubes_m[0], table.PAD_M))
        self._device.send(Command(grasp=tuple(grasp.tolist()), place=tuple(place.tolist())))
        end_s = time.monotonic() + limit_s
        while time.monotonic() < end_s:
            status = self._device.status()
            if status["mode"] == "fault":
                assert not self._simulator.stalled(time.monotonic() - 2), status["reason"]  # Not the policy's doing.
                break
            if "pick and place has ended" in status["reason"]:
                break
        return self._judge(cubes_m)

    def _go_home(self):
        if self._device.status()["mode"] == "fault":
            self._device.press("clear")
            self._wait(lambda status: status["mode"] == "held" and "homing" not in status["reason"], in_fault=True)
        self._device.press("open")
        self._device.press("home")
        self._wait(lambda status: "homing" in status["reason"])
        self._wait(lambda status: "homing" not in status["reason"] and self._look().width_m > motions.OPEN_M)

    def _start(self):
        self._trials += 1
        self._device.press("start")
        self._wait(lambda status: (status["trial"] or {}).get("number") == self._trials and status["mode"] == "waiting")

    def _judge(self, cubes_m):
        """The note says where the cube stood, for the check of the labels."""
        outcome = "success" if self._look().is_success else "failure"
        self._device.press(Mark(outcome, "from {:.4f} {:.4f}".format(*cubes_m[0])))
        self._wait(lambda status: status["trial"]["outcome"] == outcome and status["saving"] == "saved", in_fault=True)
        return outcome

    def _look(self):
        hand, width_m, cubes_m = self._simulator("look")
        self._seen = motions.Sight(np.array(hand[:3]), Rotation.from_quat(hand[3:]), width_m, np.array(cubes_m))
        return self._seen

    def _steer(self, motion):
        """Whether it came to its end."""
        end_s = time.monotonic() + PATIENCE_S
        for wish in motion:
            if time.monotonic() > end_s:
                break
            if isinstance(wish, str):
                self._device.press(wish)
                continue
            linear = GAIN_HZ * (wish.position_m - self._seen.hand_m) / SPEED_M_S
            angular = GAIN_HZ * (wish.turn * self._seen.turn.inv()).as_rotvec() / ROTATION_RAD_S
            self._device.move(*np.concatenate([axes / max(np.linalg.norm(axes), 1) for axes in (linear, angular)]))
            time.sleep(GLANCE_S)
        self._device.let_go()
        return time.monotonic() <= end_s

    def _wait(self, condition, in_fault=False):
        end_s = time.monotonic() + PATIENCE_S
        while not condition(status := self._device.status()):
            is_stuck = time.monotonic() > end_s or (status["mode"] == "fault" and not in_fault)
            assert not is_stuck, f"the run is {status['mode']}: {status['reason']}"
