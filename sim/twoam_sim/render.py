"""Upright RGB views of a simulation, drawn when asked for."""

import atexit
import functools
import itertools
from typing import Any

import numpy as np

from twoam.errors import TwoamError
from twoam.messages import Array
from twoam_sim.mujoco_gl import GL_ADVICE, mujoco
from twoam_sim.physics import Simulation

CAMERAS = AGENT_VIEW, WRIST_VIEW = "agentview", "robot0_eye_in_hand"
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


def render(simulation: Simulation, camera: str, size: int) -> Array:
    """uint8 [size, size, 3]."""
    return _draw(simulation, camera, size, segments=False)


def object_boxes(simulation: Simulation, size: int = 256, camera: str = AGENT_VIEW) -> Array:
    """[objects, 4]: the box round each object's visible pixels as x, y, width, height in [0, 1], or NaN if none."""
    geoms = _draw(simulation, camera, size, segments=True)[..., 0]
    owners = np.where(geoms < 0, -1, simulation.model.body_rootid[simulation.model.geom_bodyid[geoms]])
    boxes = np.full((len(simulation.bodies), 4), np.nan)
    for box, body in zip(boxes, simulation.bodies.values(), strict=True):
        rows, columns = (owners == body).nonzero()
        if len(rows):
            box[:] = np.array([columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1]) / size
    return boxes


def _draw(simulation: Simulation, camera: str, size: int, segments: bool) -> Array:
    renderer = _renderer(simulation.model, size)
    if segments:
        renderer.enable_segmentation_rendering()
    else:
        renderer.disable_segmentation_rendering()
    renderer.update_scene(simulation.data, camera, _visual_only())
    unseen = _out_of_view(simulation, camera)
    for geom in renderer.scene.geoms[: renderer.scene.ngeom]:
        if unseen[geom.objid]:
            geom.type = mujoco.mjtGeom.mjGEOM_NONE
    return np.ascontiguousarray(renderer.render())


def _out_of_view(simulation: Simulation, camera: str) -> Array:
    """For each geom, whether its box is wholly past one edge of the picture. MuJoCo would draw it all the same."""
    model, data = simulation.model, simulation.data
    eye, lens = data.camera(camera), model.camera(camera)
    corners = model.geom_aabb[:, None, :3] + _CORNERS * model.geom_aabb[:, None, 3:]
    corners = corners @ data.geom_xmat.reshape(-1, 3, 3).swapaxes(1, 2) + data.geom_xpos[:, None]
    x, y, z = ((corners - eye.xpos) @ eye.xmat.reshape(3, 3)).T
    edge = -z * np.tan(np.radians(lens.fovy) / 2)
    return (np.array([x, -x, y, -y]) > edge).all(axis=1).any(axis=0)


@functools.cache  # Uploading a scene costs as much as many frames, so episodes share a renderer.
def _renderer(model: Any, size: int) -> Any:
    model.vis.global_.offwidth = model.vis.global_.offheight = size
    model.vis.quality.shadowsize = 0  # No light casts a shadow, and the unused map is most of a renderer's memory.
    try:
        renderer = mujoco.Renderer(model, size, size, max_geom=model.ngeom)
    except Exception as error:  # EGL, OSMesa and GLFW each have their own.
        raise TwoamError(f"MuJoCo cannot render here: {error}. {GL_ADVICE}") from None
    atexit.register(renderer.close)  # Later, EGL is already gone and the destructor prints a traceback.
    return renderer


@functools.cache
def _visual_only() -> Any:
    option = mujoco.MjvOption()
    option.geomgroup[0] = 0  # robosuite's collision shapes.
    option.sitegroup[:] = 0
    return option
