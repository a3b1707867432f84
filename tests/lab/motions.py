"""How the lab's engineer moves the hand. Each motion yields where they want it, or a button, until it is done.

`look()` gives a `Sight`: the engineer sees the table as it truly is.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from lab import table

DOWN = Rotation.from_quat([1, 0, 0, 0])
HOME_M = np.array([0.465, 0.0, 0.29])
CARRY_M = 0.11
OPEN_M = 0.07

# The hand's position in metres, and how it is turned from pointing down, as a rotation vector. Low and far out, tilting
# it outwards would straighten the wrist, and the arm would then turn slowly.
CALIBRATION_POSES = [
    ((0.44, 0.00, 0.20), (0.0, -0.3, 0.0)),
    ((0.44, 0.11, 0.16), (0.3, -0.1, 0.0)),
    ((0.44, 0.13, 0.07), (0.3, 0.2, 0.0)),
    ((0.53, 0.11, 0.06), (0.0, 0.3, -0.3)),
    ((0.58, 0.09, 0.14), (0.0, 0.0, -0.3)),
    ((0.58, 0.00, 0.20), (-0.3, 0.1, -0.1)),
    ((0.58, -0.08, 0.12), (-0.3, 0.1, 0.3)),
    ((0.53, -0.11, 0.06), (0.0, 0.3, 0.3)),
    ((0.43, -0.12, 0.07), (0.0, 0.2, 0.0)),
    ((0.44, -0.10, 0.17), (-0.3, -0.1, -0.1)),
]


class Sight(NamedTuple):
    hand_m: np.ndarray
    turn: Rotation
    width_m: float
    cubes_m: np.ndarray

    @property
    def is_success(self):
        return table.is_on_pad(self.cubes_m[0]) and not table.is_on_pad(self.cubes_m[1]) and self.width_m > OPEN_M


class Aim(NamedTuple):
    position_m: np.ndarray
    turn: Rotation = DOWN


def reach(look, position_m, rotvec=(0, 0, 0)):
    aim = Aim(np.array(position_m), Rotation.from_rotvec(rotvec) * DOWN)
    while np.linalg.norm((seen := look()).hand_m - aim.position_m) > 0.03 or not seen.turn.approx_equal(aim.turn, 0.15):
        yield aim


def pick_and_place(look):
    cube_m = look().cubes_m[0]
    yield from _come_down_on(look, cube_m, 0.006)
    yield "close"
    while look().width_m > 2 * table.CUBE_HALF_M + 0.004:
        yield Aim(cube_m)
    yield from _rise(look, cube_m)
    landing_m = table.PAD_M + np.array([0, 0, table.CUBE_HALF_M])
    yield from _come_down_on(look, landing_m, 0.012)
    yield "open"
    while look().width_m < OPEN_M:
        yield Aim(landing_m)
    yield from _rise(look, landing_m)


def random_start(rng, cube_m):
    """Half of the demonstrations begin just off the cube, to teach what a policy must do when it arrives there."""
    if rng.random() < 0.5:
        return HOME_M + rng.uniform(-1, 1, 3) * [0.08, 0.1, 0.05]
    return cube_m + rng.uniform([-0.04, -0.04, 0.05], [0.04, 0.04, 0.12])


def _come_down_on(look, goal_m, within_m):
    """Down a funnel, so that the fingers clear the cubes until they are over the goal."""
    while np.linalg.norm(gap_m := goal_m - look().hand_m) > within_m:
        above_m = np.clip(4 * (np.hypot(*gap_m[:2]) - within_m), 0, CARRY_M - goal_m[2])
        yield Aim(goal_m + np.array([0, 0, above_m]))


def _rise(look, from_m):
    while look().hand_m[2] < CARRY_M - 0.02:
        yield Aim(np.array([*from_m[:2], CARRY_M + 0.03]))
