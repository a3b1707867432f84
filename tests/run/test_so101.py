"""The SO-101 example: its threads on a stand-in for LeRobot, and all of it on the real one with `make test-so101`."""

import json
import os
import runpy
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from support.cameras import V4l2Device, wait_until
from support.runs import Run, only_recording
from support.servos import HIGH, LOW, Servos
from twoam import embodiment
from twoam.errors import TwoamError
from twoam_runtime.recording import Recording

ROOT = Path(__file__).parents[2]
EXAMPLE, LEROBOT, EXTRAS = ROOT / "examples/so101", ROOT / ".cache/lerobot-0.7.1/bin/python", ROOT / ".cache/so101"
MOTORS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")


class Follower:
    def __init__(self):
        self.action_features = dict.fromkeys(f"{motor}.pos" for motor in MOTORS)
        self.calibration = dict.fromkeys(MOTORS, SimpleNamespace(range_min=LOW, range_max=HIGH))
        self.place, self.bus, self.error = dict.fromkeys(self.action_features, 0.0), threading.Lock(), None

    def get_observation(self):
        with self.bus:
            if self.error:
                raise self.error
            return dict(self.place)

    def send_action(self, action):
        with self.bus:
            self.place |= action

    def disconnect(self):
        pass


@pytest.fixture
def arm(monkeypatch):
    names = SimpleNamespace(SO101Follower=None, SO101FollowerConfig=None)
    monkeypatch.setitem(sys.modules, "lerobot.robots.so_follower", names)
    with closing(runpy.run_path(EXAMPLE / "twoam_so101.py")["So101"](Follower(), time.monotonic)) as arm:
        yield arm


def test_a_stuck_bus_blocks_no_call_and_the_newest_target_is_sent_in_lerobots_units(arm):
    with arm.follower.bus:
        stuck_s = time.monotonic()
        for angle_rad in (0.1, np.pi / 6):
            arm.send(np.array([angle_rad, 0, 0, 0, 0, 0.25]))
        time.sleep(0.05)
        assert arm.read().time_s < stuck_s, "the guard must see the reading grow old"
    wait_until(lambda: np.allclose(arm.read().state, [30, 0, 0, 0, 0, 75]))
    assert arm.info.limits.joint_max_rad == pytest.approx([np.pi / 2] * 5, abs=1e-3)


def test_a_bus_error_latches_and_homing_keeps_the_grip(arm):
    arm.send(np.array([0.05, 0, 0, 0, 0, 0.25]))
    wait_until(lambda: arm.read().state[0])
    arm.follower.error = ConnectionError("no answer")
    assert "no answer" in wait_until(lambda: arm.read().fault)
    with pytest.raises(TwoamError, match="no answer"):
        arm.home()
    arm.follower.error = None
    time.sleep(0.05)
    assert arm.read().fault
    arm.recover()
    arm.home()
    wait_until(lambda: np.allclose(arm.read().state, [0, 0, 0, 0, 0, 75]))


@pytest.mark.slow
def test_it_installs_and_drives_emulated_servos_through_the_real_lerobot(tmp_path):
    assert EXTRAS.is_dir(), "run `make test-so101`"
    install = "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-requires-python"
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", tmp_path / "site", EXAMPLE], check=True)
    calibration = tmp_path / "robots/so_follower/mine.json"
    calibration.parent.mkdir(parents=True)
    motor = {"drive_mode": 0, "homing_offset": 0, "range_min": LOW, "range_max": HIGH}
    calibration.write_text(json.dumps({name: motor | {"id": id} for id, name in enumerate(MOTORS, 1)}))
    camera, servos, address = V4l2Device(tmp_path), Servos(), f"ipc://{tmp_path}/policy"
    sources = (ROOT / folder for folder in ("core", "runtime", "agent"))
    path = os.pathsep.join(map(str, [*sources, tmp_path / "site", EXTRAS]))
    env = camera.environment | {"PYTHONPATH": path, "HF_LEROBOT_CALIBRATION": str(tmp_path)}
    settings = [f'robot.port="{servos.port}"', "limits.tick_gap_s=30", "limits.state_age_s=30"]
    settings += [f"cameras.{name}.{k}={v!r}" for name in ("front", "wrist") for k, v in camera.options.items()]
    command = [LEROBOT, "-m", "twoam_runtime.cli.run", f"--config={EXAMPLE}/twoam.toml", f"--policy={address}"]
    command += ["--no-console", "--say=30 -20 10 0 120 25", *(f"--set={setting}" for setting in settings)]
    with ExitStack() as stack:
        stack.callback(servos.close)
        script = ROOT / "tests/franka/scripted_policy.py"
        stack.enter_context(Run([sys.executable, script, address, "so101"])).expect("ready")
        with Run([*command, "--set=robot.id=other"], tmp_path, env=env) as run:
            run.expect("do not match the calibration `other`. Run lerobot-calibrate")
        run = stack.enter_context(Run([*command, "--set=robot.id=mine"], tmp_path, env=env))
        run.expect("the arm is held")
        assert servos.goals == 0
        run.press("resume")
        steps = 2048 + np.array([30, -20, 10, 0, 90]) * 4095 / 360  # 120° is beyond the calibrated range.
        wait_until(lambda: np.abs(servos.positions - np.r_[steps, LOW + (HIGH - LOW) / 4]).max() <= 2)
        servos.powered = False
        run.expect("fault: .*Check the arm's power and cable")
        time.sleep(1)
        servos.powered = True
        time.sleep(0.5)
        run.press("reset", "home")
        wait_until(lambda: servos.positions == [2048] * 5 + [1536])
        run.press("quit")
        assert run.finish() == 0 and servos.have_torque

    recording = Recording(only_recording(tmp_path))
    assert recording.header.rules.contract.embodiment == embodiment.load("so101")
    without_power = [entry.record for entry in recording.entries("none") if entry.record.outputs.mode == "fault"]
    assert np.median([record.late_ms + record.step_ms for record in without_power]) < 10, "the bus holds up the loop"
