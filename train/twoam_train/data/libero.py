"""What LIBERO's data needs beyond its embodiment's parts."""

import numpy as np

from twoam.libero import BASE_IN_WORLD, goal_of
from twoam.messages import Array
from twoam.pose import QUAT

LIBERO_ACTION_DIM = 7
CENTER = "center"
"""LIBERO-Mem's one destination that is not an object."""

START_M = np.array([0.45, 0.0, 0.255])
"""Every scene starts with the same joint angles, which put the hand within 5 cm of here in the base frame."""
BASES_M = {"kitchen": BASE_IN_WORLD, "living room": np.array([-0.51, 0, 0.42]), "floor": np.array([-0.6, 0, 0])}
STUDY_BASE_M, STUDY_TOLERANCE_M = np.array([-0.75, 0, 0.912]), np.array([0.045, 0.07, 0.07])


def base_in_world(first_position: Array) -> Array:
    """Where the robot stood. Published sets mix scenes and name none, so the hand's first position must tell."""
    base = first_position - START_M
    # The study differs from the kitchen by 9 cm alone, which an episode with a trimmed start could also do.
    if (np.abs(base - STUDY_BASE_M) < STUDY_TOLERANCE_M).all():
        return STUDY_BASE_M
    return min(BASES_M.values(), key=lambda known: abs(known[2] - base[2]))


def libero_goals(state: Array, deltas: Array, closed: Array) -> Array:
    """What LIBERO's controller aimed for, given its six inputs at each step."""
    goals = goal_of(deltas, closed, state)
    # Asked for no rotation at all, robosuite keeps its last goal, and does not adopt the measured orientation.
    last_turn = np.maximum.accumulate(np.where(deltas[:, 3:].any(axis=-1), np.arange(len(deltas)), 0))
    goals[:, QUAT] = goals[last_turn, QUAT]
    return goals
