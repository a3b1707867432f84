"""How far the joints may turn."""

import numpy as np

from twoam_runtime.control.limits import Limits

# The range that the FR3 and the Panda both have.
JOINT_MIN_RAD = (-2.7437, -1.7628, -2.8973, -3.0421, -2.8065, 0.5445, -2.8973)
JOINT_MAX_RAD = (2.7437, 1.7628, 2.8973, -0.1518, 2.8065, 3.7525, 2.8973)
SOFT_LIMIT_RAD = 0.1
"""This near either end, the controller pushes a joint back."""

# An FR3 stops with a reflex if a joint nears its end faster than sqrt(2 × deceleration × distance) - offset.
_DECELERATION_RAD_S2 = np.array([6.0, 2.585, 3.5, 4.0, 17.0, 5.5, 17.0])
_OFFSET_RAD_S = np.array([0.3, 0.2, 0.2, 0.3, 0.35, 0.35, 0.35])


def default_limits() -> Limits:
    """The guard's, with ranges in all of which a joint may turn at the guard's full speed."""
    braking_rad = (Limits().joint_speed_rad_s + _OFFSET_RAD_S) ** 2 / (2 * _DECELERATION_RAD_S2)
    margin_rad = np.maximum(braking_rad, SOFT_LIMIT_RAD)
    low, high = (JOINT_MIN_RAD + margin_rad).round(2), (JOINT_MAX_RAD - margin_rad).round(2)
    return Limits(joint_min_rad=tuple(low), joint_max_rad=tuple(high))
