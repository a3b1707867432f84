"""The console in Chromium, on `twoam-run --robot franka` against the simulator."""

import sys
from pathlib import Path

import pytest

from support.browser import console_page
from support.cameras import V4l2Device, marker_image, write_video
from support.runs import Run, module, only_recording
from twoam_runtime.recording import Recording

pytestmark = pytest.mark.franka

POLICY = "tcp://127.0.0.1:5555"
CONFIG = """
robot = { name = "franka", address = "127.0.0.1", simulator = true }
cameras.agent_view = { kind = "usb", device = "video0", width = 64, height = 48 }
cameras.wrist_view = { kind = "video", path = "wrist.mp4" }
"""


def test_a_camera_that_is_lost_while_the_arm_is_held_or_faulted_is_marked_and_the_fault_clears(simulator, tmp_path):
    camera = V4l2Device(tmp_path)
    write_video(tmp_path / "wrist.mp4", [marker_image()] * 30)
    (tmp_path / "twoam.toml").write_text(CONFIG)
    command = module("twoam_runtime.cli.run", f"--policy={POLICY}", "--say=0.465 0.48 0.29 0")

    def lose_the_camera(mode):
        camera.frozen.touch()
        page.wait_for_selector(f"body[data-mode={mode}] #picture.stale .age:text-matches('Not live: [1-9]')")
        camera.frozen.unlink()
        page.wait_for_selector("#picture:not(.stale)")

    with Run([sys.executable, Path(__file__).with_name("scripted_policy.py"), POLICY, "pose"]) as policy:
        policy.expect("ready")
        with (
            Run(command, tmp_path, env=camera.environment) as run,
            console_page(run.expect(r"console: (http\S+)")[1]) as page,
        ):
            page.wait_for_selector("body[data-mode=held]")
            lose_the_camera("held")
            page.click("#resume")
            simulator.wait_for_speed(0.05)
            simulator("reflex")
            lose_the_camera("fault")
            starts = simulator("status")["starts"]
            page.click("#clear-fault")
            page.wait_for_selector("body[data-mode=held] #reason:has-text('waiting for the operator')")
            page.wait_for_timeout(500)
            assert simulator("status")["starts"] == starts
            page.click("#resume")
            simulator.wait_for_speed(0.05)
            run.press("quit")
            run.finish()
    assert len({entry.record.outputs.episode for entry in Recording(only_recording(tmp_path)).entries("none")}) == 1
