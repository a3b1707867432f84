"""A camera plug-in that draws the lab's simulator. Like a RealSense, it gives its lens and not its pose."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np

from lab import table
from twoam.calibration import Lens
from twoam.config import convert
from twoam_runtime.cameras.stream import SensorSettings, StreamCamera
from twoam_sim.mujoco_gl import mujoco


class RenderedSettings(SensorSettings, frozen=True, kw_only=True):
    view: str


def open_camera(options, now):
    settings = convert(dict(options), RenderedSettings, "rendered camera")
    return StreamCamera(f"rendered {settings.view}", lambda: frames(settings), settings, now)


def frames(settings):
    model = mujoco.MjModel.from_xml_string(Path(table.SCENE_FILE).read_text())
    data, positions = mujoco.MjData(model), np.memmap(table.POSITIONS_FILE, float, "r")
    width, height = model.vis.global_.offwidth, model.vis.global_.offheight = settings.width, settings.height
    focal_px = height / 2 / float(np.tan(np.radians(model.camera(settings.view).fovy[0] / 2)))
    yield Lens(size_px=(width, height), focal_px=(focal_px, focal_px), centre_px=(width / 2, height / 2))
    with closing(mujoco.Renderer(model, height, width, max_geom=model.ngeom)) as renderer:
        while True:
            captured_s, *data.qpos[:] = positions.tolist()
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_camlight(model, data)
            renderer.update_scene(data, settings.view)
            yield renderer.render(), captured_s
            time.sleep(-time.monotonic() % (1 / settings.fps))
