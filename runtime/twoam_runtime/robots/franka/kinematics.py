"""The geometry that the FR3 and the Panda share. It needs no driver, so data readers use it too."""

import math

import numpy as np

from twoam import pose
from twoam.kinematics import Chain
from twoam.messages import Array
from twoam.pose import QUAT, XYZ

JOINTS = 7

_QUARTER = math.pi / 2
_LINKS = (
    (0.0, 0.333, 0.0, 0.0),
    (0.0, 0.0, -_QUARTER, 0.0),
    (0.0, 0.316, _QUARTER, 0.0),
    (0.0825, 0.0, _QUARTER, 0.0),
    (-0.0825, 0.384, -_QUARTER, 0.0),
    (0.0, 0.0, _QUARTER, 0.0),
    (0.088, 0.107, _QUARTER, 0.0),  # The last frame is slid along its axis to the flange.
)

FLANGE = Chain(links=_LINKS)
"""The bare arm, which Franka's descriptions call link 8."""


def with_end_effector(flange_to_tool: Array) -> Chain:
    """The arm with a tool at xyz and xyzw in the flange's frame, as libfranka's `F_T_EE` gives it."""
    x, y, z, qx, qy, qz, qw = map(float, [*flange_to_tool[XYZ], *pose.normalize(flange_to_tool[QUAT])])
    return Chain(links=_LINKS, tool=(x, y, z, qx, qy, qz, qw))


FRANKA_HAND = with_end_effector(np.array([0, 0, 0.1034, *pose.from_rotvec(np.array([0, 0, -math.pi / 4]))]))
"""Between the fingertips of the Franka Hand, as Desk sets it."""
