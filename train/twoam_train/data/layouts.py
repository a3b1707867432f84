"""Other people's columns to twoam's states and absolute goals."""

import numpy as np

from twoam import pose
from twoam.errors import InputError
from twoam.libero import goal_of, state_from_libero
from twoam.messages import Array
from twoam.pose import GRIPPER, QUAT
from twoam_train.data.episode import check_rows, next_poses
from twoam_train.data.settings import LeRobotSet

LIBERO_RATE_HZ = 20.0
LIBERO_ACTION_DIM = 7
CENTER = "center"
"""LIBERO-Mem's one destination that is not an object."""
GRIPPER_SLACK = 0.25


def convert(state: Array, actions: Array, settings: LeRobotSet) -> tuple[Array, Array]:
    """A LeRobot episode's states and goals."""
    steps, layout = len(state), settings.layout
    width = 7 if layout in ("rotvec", "rpy") else 8
    check_rows(settings.state, state, steps, width)
    if settings.action_holds == "gripper":
        actions = check_rows(settings.action, actions[:, -1:], steps, 1)
    else:
        check_rows(settings.action, actions, steps, LIBERO_ACTION_DIM if layout == "libero" else width)
    command = _closure(settings.action, actions[:, -1], settings.gripper)

    if layout == "libero":
        state = state_from_libero(state[:, :3], pose.from_rotvec(state[:, 3:6]), state[:, 6:])
    else:
        measured = _closure(settings.state, state[:, -1], settings.state_gripper or settings.gripper)
        state = np.column_stack([_pose(state, layout), measured])
    if np.cov(state[1:, GRIPPER], command[:-1], ddof=0)[0, 1] < -0.02:
        raise InputError(
            "the gripper opens when it is told to close. Check `gripper` and `state_gripper`: [open, closed]"
        )

    if settings.action_holds == "gripper":
        return state, next_poses(state, command)
    if layout == "libero":
        return state, libero_goals(state, actions[:, :6], command > 0.5)
    return state, np.column_stack([_pose(actions, layout), command])


def libero_goals(state: Array, deltas: Array, closed: Array) -> Array:
    """What LIBERO's controller aimed for, given its six inputs at each step."""
    goals = goal_of(deltas, closed, state)
    # Asked for no rotation at all, robosuite keeps its last goal, and does not adopt the measured orientation.
    last_turn = np.maximum.accumulate(np.where(deltas[:, 3:].any(axis=-1), np.arange(len(deltas)), 0))
    goals[:, QUAT] = goals[last_turn, QUAT]
    return goals


def _pose(rows: Array, layout: str) -> Array:
    rotation = rows[:, 3:-1]
    if layout == "wxyz":
        rotation = np.roll(rotation, -1, axis=-1)
    elif layout == "rotvec":
        rotation = pose.from_rotvec(rotation)
    elif layout == "rpy":  # About the base's fixed x, y and z, in that order.
        roll, pitch, yaw = (pose.from_rotvec(rotation * axis) for axis in np.eye(3))
        rotation = pose.multiply(yaw, pose.multiply(pitch, roll))
    return np.column_stack([rows[:, :3], rotation])


def _closure(name: str, values: Array, ends: tuple[float, float]) -> Array:
    closure = (values - ends[0]) / (ends[1] - ends[0])
    if (beyond := np.abs(closure - 0.5) > 0.5 + GRIPPER_SLACK).any():
        raise InputError(
            f"the gripper in `{name}` is {values[beyond.argmax()]:g} at step {beyond.argmax()}, far outside "
            f"{list(ends)}. Set `gripper` and `state_gripper` to [open, closed]"
        )
    return closure.clip(0, 1)
