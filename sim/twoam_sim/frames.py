"""The table and the cameras in the robot's base frame. Nothing here needs MuJoCo."""

import math

import numpy as np

from twoam import pose
from twoam.calibration import Calibration, Lens
from twoam.libero import BASE_IN_WORLD
from twoam.messages import Array

TABLE_Z = 0.9 - BASE_IN_WORLD[2]


def _square_lens(fov_deg: float) -> Lens:
    """Views are rendered at any size, so the picture is one unit wide."""
    focal = 0.5 / math.tan(math.radians(fov_deg) / 2)
    return Lens(size_px=(1, 1), focal_px=(focal, focal), centre_px=(0.5, 0.5))


_FROM_MUJOCO = np.array([1.0, 0, 0, 0])
"""Its cameras look along their −z, with y up."""
_WRIST_LENS = _square_lens(75)
_WRIST_MOUNT = pose.multiply(np.eye(4), pose.from_rotvec(np.array([0, 0, math.pi / 2])))
"""The quaternion product as a matrix, since training asks for it on every sample."""

AGENT_CAMERA = _square_lens(45).at(
    np.array([0.658613, 0.0, 1.61035]) - BASE_IN_WORLD,
    pose.multiply(np.array([0.30485, 0.30485, 0.638018, 0.638018]), _FROM_MUJOCO),
)


def wrist_camera(state: Array) -> Calibration:
    position_m = state[pose.XYZ] + pose.to_matrix(state[pose.QUAT]) @ [0.05, 0.0, -0.097]
    return _WRIST_LENS.at(position_m, state[pose.QUAT] @ _WRIST_MOUNT)
