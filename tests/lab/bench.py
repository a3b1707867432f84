"""The lab's folder, and twoam's commands as they are typed in it."""

import os
import shlex
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

from lab import engineer, table
from support.franka import Simulator
from support.runs import Run
from twoam_runtime.operator.virtual_device import VirtualDevice

CALIBRATION = "calibration/camera.json"
CONFIG = f"""\
[robot]
name = "franka"
address = "127.0.0.1"
simulator = true
home_rad = [0, -0.2, 0, -2.4, 0, 2.2, 0.7854]

[limits]
workspace_min_m = [0.3, -0.3, 0.012]
workspace_max_m = [0.7, 0.3, 0.4]

[teaching]
speed_m_s = {engineer.SPEED_M_S}
rotation_rad_s = {engineer.ROTATION_RAD_S}

[policy]
threads = 1

[cameras.wrist_view]
kind = "rendered"
view = "wrist_view"
width = {table.WRIST_PX[0]}
height = {table.WRIST_PX[1]}
fps = 20

[cameras.agent_view]
kind = "rendered"
view = "agent_view"
width = {table.SENSOR_PX[0]}
height = {table.SENSOR_PX[1]}
fps = 20
crop = {list(table.CROP_PX)}
"""


class MachineStalled(Exception):
    """The whole machine paused, which stops a real-time run through no fault of twoam's."""


class Bench:
    def __init__(self, folder):
        self.folder = folder.absolute()
        package = self.folder / "plug-ins" / "lab_camera-0.dist-info"  # What installing the plug-in would write.
        package.mkdir(parents=True, exist_ok=True)
        (package / "METADATA").write_text("Name: lab-camera\nVersion: 0\n")
        (package / "entry_points.txt").write_text("[twoam.cameras]\nrendered = lab.camera:open_camera\n")
        self._environment = os.environ | {"PYTHONPATH": f"{package.parent}:{os.environ['PYTHONPATH']}"}

    def type(self, line):
        subprocess.run(self._command(line), cwd=self.folder, env=self._environment, check=True)

    @contextmanager
    def running(self, line, *marker):
        """An `Engineer` at the console of this `twoam-run`, and the simulator, which runs only meanwhile."""
        is_calibrated = (self.folder / CALIBRATION).exists()
        (self.folder / "twoam.toml").write_text(CONFIG + f'calibration = "{CALIBRATION}"\n' * is_calibrated)
        with (
            closing(Simulator("lab.simulator", self.folder, *marker)) as simulator,
            Run(self._command(line), self.folder, env=self._environment) as run,
        ):
            try:
                with VirtualDevice(run.expect(r"console: (http\S+)")[1]) as device:
                    yield engineer.Engineer(device, simulator), simulator
            except AssertionError as error:
                print(*run.lines[-30:], sep="\n")
                if simulator.stalled():
                    raise MachineStalled(error) from error
                raise
            run.press("quit")
            run.finish()
            print(*(line for line in run.lines if line.startswith(("fault", "trials:", "recording:"))), sep="\n")

    def _command(self, line):
        print(f"$ {line}")
        name, *arguments = shlex.split(line)
        return [Path(sys.executable).with_name(name), *arguments]
