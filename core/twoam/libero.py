"""LIBERO's state and actions. The simulator, the trainer and the adapters for LIBERO clients share them."""

import numpy as np

from twoam import embodiment
from twoam.embodiment import Gripper, Parts, Pose
from twoam.messages import Array

LIBERO = embodiment.load("libero")
(_HAND, FINGERS), (_DELTA, _) = LIBERO.state, LIBERO.action
assert isinstance(_HAND, Pose) and isinstance(_DELTA, Pose)

HAND: Pose = _HAND
"""The grip site's position in the world, and the hand's rotation vector."""
DELTA: Pose = _DELTA
"""The six inputs of the arm's controller."""
BINARY_DELTAS: Parts = (DELTA, Gripper(open=1.0, closed=0.0, binary=True))
"""LIBERO's actions with a gripper that is 1 when open, as StarVLA and GR00T have them."""
GRIP_SITE_RAD = (0.0, 0.0, -np.pi / 2)
"""The turn from the hand, which robosuite's sensors report, to the grip site, which its controller moves."""
BASE_IN_WORLD = np.array(_HAND.base_m)
"""The robot's base in the kitchen scenes. Its axes are the world's."""
STIFFNESS = 150.0
"""Of the arm's controller, per second squared. It is critically damped."""


def state_from_libero(eef_pos: Array, eef_quat: Array, gripper_qpos: Array) -> Array:
    """robosuite's `robot0_eef_pos`, `robot0_eef_quat` (xyzw) and `robot0_gripper_qpos` as states [..., 8]."""
    return np.concatenate([eef_pos - BASE_IN_WORLD, eef_quat, FINGERS.decode(gripper_qpos).clip(0, 1)], axis=-1)


def policy_state(eef_pos: Array, eef_quat: Array, gripper_qpos: Array) -> Array:
    """Those three as `LIBERO.state`, which keeps the quaternion's sign and each finger's own position."""
    axis, cosine = eef_quat[:3], eef_quat[3]
    half_angle = np.arctan2(np.linalg.norm(axis), cosine)
    return np.concatenate([eef_pos, 2 * axis / np.sinc(half_angle / np.pi), gripper_qpos])


def goal_of(deltas: Array, closed: Array, state: Array) -> Array:
    """The absolute targets [..., 8] that the controller makes of its inputs [..., 6], each from its own `state`."""
    return np.concatenate([DELTA.advance(state, DELTA.change(deltas)), np.asarray(closed)[..., None]], axis=-1)
