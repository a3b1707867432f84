"""An SO-101 or SO-100 through LeRobot, whose calls wait for the serial bus. One thread makes them, so no tick does."""

import threading
from dataclasses import replace

import numpy as np
from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

from twoam import embodiment
from twoam.config import Settings, convert
from twoam.embodiment import vectors
from twoam.embodiment.body import Body
from twoam.errors import TwoamError
from twoam_runtime.limits import Limits
from twoam_runtime.robots import Reading, RobotInfo

# LeRobot's numbers: five joints in degrees, and a gripper from 100 (open) to 0.
PARTS = embodiment.load("so101").state
BODY = Body(state=PARTS, target=vectors.standard(PARTS))
JOINTS, STEP_RAD = 5, 2 * np.pi / 4095
POLL_S, HOME_DEG_S = 0.005, 30.0


class Options(Settings, frozen=True):
    port: str
    id: str


def open_robot(options, now):
    options = convert(options, Options, "[robot]")
    # By default LeRobot lets the arm fall as it disconnects, and whatever it holds.
    config = SO101FollowerConfig(port=options.port, id=options.id, use_degrees=True, disable_torque_on_disconnect=False)
    follower = SO101Follower(config)
    try:
        follower.connect(calibrate=False)
        if not follower.is_calibrated:
            raise TwoamError(f"the motors do not match the calibration `{options.id}`. Run lerobot-calibrate")
        return So101(follower, now)
    except (OSError, RuntimeError) as error:
        raise TwoamError(f"cannot use the SO-101: {' '.join(str(error).split())}") from None


class So101:
    """Its servos stop at their last goal, which is one tick ahead. So a target needs no expiry of its own."""

    def __init__(self, follower, now):
        self.follower, self.now, self.keys = follower, now, list(follower.action_features)
        ends = [follower.calibration[key.removesuffix(".pos")] for key in self.keys[:JOINTS]]
        reach_rad = np.array([end.range_max - end.range_min for end in ends]) / 2 * STEP_RAD  # 0° is the middle.
        limits = Limits(joint_min_rad=tuple(-reach_rad), joint_max_rad=tuple(reach_rad))
        self.info = RobotInfo("the SO-101", simulated=False, limits=limits, rate_hz=30, body=BODY)
        self.goal, self.fault, self.stopped, self.closed = None, None, threading.Event(), threading.Event()
        self.measure()
        self.home_deg = self.reading.state[:JOINTS]
        self.thread = threading.Thread(target=self.serve, daemon=True)
        self.thread.start()

    def adapt(self, policy):
        self.info = replace(self.info, rate_hz=policy.rate_hz)

    def read(self):
        return replace(self.reading, fault=self.fault)

    def send(self, target):
        self.goal = vectors.convert(target, BODY.target, PARTS)

    def stop(self):
        self.stopped.set()
        self.goal = None

    def recover(self):
        self.goal = self.fault = None

    def home(self):
        """To where the arm was found. The goals leave the gripper out."""
        self.stopped.clear()
        start_deg = self.reading.state[:JOINTS]
        steps = int(np.abs(self.home_deg - start_deg).max() / HOME_DEG_S / POLL_S)
        for goal in np.linspace(start_deg, self.home_deg, steps + 2):
            if self.stopped.wait(POLL_S) or self.fault:
                raise TwoamError(self.fault or "it was stopped")
            self.goal = goal

    def close(self):
        self.closed.set()
        self.thread.join()
        self.follower.disconnect()

    def measure(self):
        asked_s, observation = self.now(), self.follower.get_observation()
        self.reading = Reading(np.array([observation[key] for key in self.keys]), asked_s)

    def serve(self):
        sent = None
        while not self.closed.wait(POLL_S):
            try:
                if (goal := self.goal) is not None and goal is not sent and self.fault is None:
                    self.follower.send_action(dict(zip(self.keys, goal.tolist(), strict=False)))
                    sent = goal
                self.measure()
            except (OSError, RuntimeError) as error:
                self.fault = f"{error} Check the arm's power and cable"
