"""Teaching on `twoam-run --robot franka` against the simulator."""

import time

import numpy as np
import pytest

from support.cameras import marker_image, wait_until, write_video
from support.franka import STOP_LIMIT_S
from support.runs import Run, module, only_recording
from twoam.trials import Mark
from twoam_runtime.operator.virtual_device import VirtualDevice
from twoam_runtime.recording import Recording
from twoam_runtime.recording.replay import replay

pytestmark = pytest.mark.franka

CONFIG = """
robot = { name = "franka", address = "127.0.0.1", simulator = true }
cameras.wrist_view = { kind = "video", path = "view.mp4" }
cameras.agent_view = { kind = "video", path = "view.mp4" }
"""
HELD_M, OPEN_M = 0.05, 0.08


@pytest.fixture
def folder(tmp_path):
    write_video(tmp_path / "view.mp4", [marker_image()] * 30)
    (tmp_path / "twoam.toml").write_text(CONFIG)
    return tmp_path


def wait_for_width(simulator, width_m):
    wait_until(lambda: abs(simulator("status")["width_m"] - width_m) < 0.002)


def test_a_device_moves_the_arm_its_loss_stops_it_and_only_a_key_opens_the_gripper(simulator, folder):
    simulator("object_in_hand", HELD_M)
    with Run(module("twoam_runtime.cli.run", "--teach", "--instruction=lift"), folder) as run:
        with VirtualDevice(run.expect(r"console: (http\S+)")[1]) as device:
            device.status()
            device.press("start")
            wait_until(lambda: device.status()["mode"] == "waiting")
            device.press("close")
            wait_for_width(simulator, HELD_M)
            start_m = simulator.path()[1][-1]
            device.move(y=1)
            wait_until(lambda: simulator.path(time.monotonic() - 0.1)[1][-1, 1] > start_m[1] + 0.05)
        stop_s = simulator.seconds_to_stop(time.monotonic())
        print(f"measured: at rest {stop_s:.2f} s after its input device fell silent")
        assert stop_s < STOP_LIMIT_S + 0.3  # The device has that long to be heard again.
        run.expect("hold: the virtual device was lost")
        assert np.abs(simulator.path()[1][-1] - start_m)[[0, 2]].max() < 0.01
        assert simulator("status")["width_m"] == pytest.approx(HELD_M, abs=0.002)
        run.press("open", "success")
        wait_for_width(simulator, OPEN_M)
        run.press("quit")
        assert run.finish() == 0
    recording = Recording(only_recording(folder))
    assert recording.header.rules.contract.cameras == ("agent_view", "wrist_view")
    assert replay(recording.entries("none"), recording.header.rules).is_within(0)


def test_guiding_works_the_gripper_and_never_controls_the_arm(simulator, folder):
    simulator("object_in_hand", HELD_M)
    starts = simulator("status")["starts"]
    with Run(module("twoam_runtime.cli.run", "--guide"), folder) as run:
        with VirtualDevice(run.expect(r"console: (http\S+)")[1]) as device:
            device.status()
            device.press("start")
            device.move(z=1)
            for button, width_m in (("close", HELD_M), ("open", OPEN_M)):
                device.press(button)
                wait_for_width(simulator, width_m)
            device.press(Mark("success"))
            run.expect("trial: 1, success, saved")
        run.press("quit")
        assert run.finish() == 0
    assert simulator("status")["starts"] == starts
    guided = [entry for entry in Recording(only_recording(folder)).entries("none") if entry.driver == "guiding"]
    assert all(entry.views_at for entry in guided) and {0, 1} <= {entry.record.outputs.target[7] for entry in guided}
