"""A scripted teacher that plans a chunk from simulator truth.

It keeps nothing between plans, so any recorded moment can be labelled for any goal, mistakes included.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twoam import pose
from twoam.libero import BASE_IN_WORLD
from twoam.messages import Array
from twoam_sim.tasks import CENTER, Goal, Kind, kind_of
from twoam_sim.truth import EMPTY_CLOSURE, Truth

HORIZON = 16
LEAD_M = 0.07
"""How far a goal may be ahead of the arm, which then moves at about 0.4 m/s."""
LOWERING_LEAD_M, LOWERING_M = 0.013, 0.055
"""The last of a descent is slow, which also keeps even a low lift long enough for the scorer to count it."""
RAISING_LEAD_M = 0.045
HAND = pose.turn(np.array([1.0, 0, 0, 0]), np.array([0, -0.2, 0]))
"""Down, and tilted away from the base. Straight down, the far plates lock the elbow."""
CLOSURE_STEP = 0.125
CABINET_X, CABINET_CLEAR_Y = (0.56, 0.76), -0.116
"""Between these, a bowl that is lowered nearer to the cabinet lands on its handles."""


class Grasp(NamedTuple):
    offset_m: tuple[float, float, float]
    """From the object's origin to the grip site."""
    closure: float
    """The gripper's reading when it holds the object."""
    lift_m: float
    approach_m: float
    """The height above the grasp at which the fingers pass over the object."""
    tolerance_m: float
    slope: float = 0.3
    """How steeply the approach comes down."""


GRASPS: dict[Kind, Grasp] = {
    "bowl": Grasp((0, 0.038, 0.032), 0.92, 0.10, 0.05, 0.016),  # By the rim, on the side away from the cabinet.
    "bottle": Grasp((0, 0, 0.128), 0.80, 0.09, 0.06, 0.008),
    "cream cheese": Grasp((0, 0, 0.002), 0.46, 0.18, 0.04, 0.014, slope=1.3),  # It lies just past the baskets.
    "basket": Grasp((0, 0.070, 0.115), 0.85, 0.05, 0.06, 0.018),
}


@dataclass
class _Arm:
    """The teacher's model of the arm, which it steps while it plans. Plain floats keep a plan near 0.2 ms."""

    position: list[float]
    closure: float
    held: str | None
    velocity: tuple[float, ...] = (0.0, 0.0, 0.0)

    def follow(self, goal: list[float], closing: bool) -> None:
        # LIBERO's controller is critically damped at 12.2 rad/s. This is its exact response over one period.
        errors = [p - g for p, g in zip(self.position, goal, strict=True)]
        self.position = [g + 0.874 * e + 0.542 * v for g, e, v in zip(goal, errors, self.velocity, strict=True)]
        self.velocity = tuple(-0.203 * e + 0.210 * v for e, v in zip(errors, self.velocity, strict=True))
        self.closure = min(1.0, max(0.0, self.closure + (CLOSURE_STEP if closing else -CLOSURE_STEP)))

    def towards(self, x: float, y: float, z: float, sideways: float = 1.0, down_m: float = LEAD_M) -> list[float]:
        dx, dy, dz = x - self.position[0], y - self.position[1], z - self.position[2]
        share = sideways * min(1.0, LEAD_M / max(math.hypot(dx, dy), 1e-9))
        step = (share * dx, share * dy, min(LEAD_M, max(-down_m, dz)))
        return [p + d for p, d in zip(self.position, step, strict=True)]

    def distance(self, x: float, y: float) -> float:
        return math.hypot(x - self.position[0], y - self.position[1])


def plan(truth: Truth, goal: Goal, prefix: Array | None = None) -> Array:
    """Absolute actions [HORIZON, 8] towards `goal`, continuing from the actions in `prefix`."""
    return _Planner(truth, goal).run(np.empty((0, 8)) if prefix is None else prefix)


def grasp_position(truth: Truth, item: str) -> Array:
    return truth.position(item) + GRASPS[kind_of(item)].offset_m


def release_position(truth: Truth, item: str, place: str) -> Array:
    """Where the grip site should be to let go of `item`, as it is held now or as it would be."""
    target = truth.position(place).copy()
    if truth.scene.cabinet and kind_of(item) == "bowl" and CABINET_X[0] < target[0] < CABINET_X[1]:
        target[1] = min(target[1] + 0.024, max(target[1], CABINET_CLEAR_Y - BASE_IN_WORLD[1]))
    into_basket = place != CENTER and kind_of(place) == "basket"
    target[2] = truth.position(item)[2] - truth.height(item) + (0.125 if into_basket else 0)
    hand = truth.state[pose.XYZ] if truth.held == item else grasp_position(truth, item)
    return target + hand - truth.position(item)


class _Planner:
    def __init__(self, truth: Truth, goal: Goal) -> None:
        self._truth = truth
        self._arm = _Arm(truth.state[pose.XYZ].tolist(), float(truth.state[pose.GRIPPER]), None)
        self._item, self._place = goal
        if truth.held is not None and kind_of(truth.held) in GRASPS:
            self._item = self._arm.held = truth.held
        elif self._item is not None and self._place is not None and truth.rests_at(self._item, self._place):
            self._item = None
        self._rest = [*self._arm.position[:2], max(self._arm.position[2], 0.08)]
        if self._item is not None:
            self._grasp = GRASPS[kind_of(self._item)]
            self._start = (truth.state[pose.XYZ] if self._arm.held else grasp_position(truth, self._item)).tolist()
            self._floor_z = self._start[2] - truth.height(self._item)
            self._end = release_position(truth, self._item, self._place).tolist() if self._place else None
            # A chunk runs blind, so one that starts far off ends above its target, and the next looks again.
            x, y, z = self._start
            far_m = self._arm.distance(x, y) + 0.3 * max(0.0, self._arm.position[2] - z - 0.08)
            self._reach_floor_m = min(self._grasp.approach_m, max(0.0, far_m - 4 * self._grasp.tolerance_m))
            far_m = self._arm.distance(*self._end[:2]) if self._end else 0.0
            self._carry_floor_m = min(LOWERING_M, max(0.0, 0.5 * (far_m - 0.08)))

    def run(self, prefix: Array) -> Array:
        actions, pinned = np.empty((HORIZON, 8)), len(prefix)
        actions[:pinned], actions[pinned:, pose.QUAT] = prefix, HAND
        for step in range(HORIZON):
            if step < pinned:
                goal, closing = prefix[step, pose.XYZ].tolist(), bool(prefix[step, pose.GRIPPER] > 0.5)
                if self._arm.held and not closing:
                    self._item, self._arm.held = None if self._place else self._item, None
            else:
                goal, closing = self._act()
                actions[step, pose.XYZ], actions[step, pose.GRIPPER] = goal, closing
            self._arm.follow(goal, closing)
        return actions

    def _act(self) -> tuple[list[float], bool]:
        arm = self._arm
        if self._item is None:  # Let go, and then draw back.
            x, y, z = self._rest
            return arm.towards(x, y, z if arm.closure < 0.5 else arm.position[2]), False
        if arm.held is None:
            return self._reach()
        if self._end is None:
            z = min(self._floor_z + self._grasp.lift_m, arm.position[2] + RAISING_LEAD_M)
            return arm.towards(self._start[0], self._start[1], z), True
        return self._carry(*self._end)

    def _reach(self) -> tuple[list[float], bool]:
        arm, grasp, (x, y, z) = self._arm, self._grasp, self._start
        away, above = arm.distance(x, y), arm.position[2] - z
        slack = 1.5 if arm.closure > 0.2 else 1.0  # Once closing, finish.
        missed = self._truth.state[pose.GRIPPER] > EMPTY_CLOSURE and arm.closure > 0.4
        if away < slack * grasp.tolerance_m and above < slack * 0.018 and not missed:
            if arm.closure >= min(1.0, grasp.closure + CLOSURE_STEP):
                arm.held = self._item
            return arm.towards(x, y, z), True
        # A funnel: the further off, the higher. Below it, rise before moving across.
        clear = min(grasp.approach_m, 3 * max(0.0, away - grasp.tolerance_m))
        clear = min(0.2, clear + grasp.slope * max(0.0, away - 0.04))
        clear = max(clear, grasp.approach_m if arm.closure > 0.3 and above > 0.03 else self._reach_floor_m)
        sideways = min(1.0, max(0.1, 1 + (above - min(clear, grasp.approach_m)) / 0.03))
        return arm.towards(x, y, z + clear, sideways), False

    def _carry(self, x: float, y: float, z: float) -> tuple[list[float], bool]:
        arm = self._arm
        away, above = arm.distance(x, y), arm.position[2] - z
        if away < 0.018 and above < 0.006:
            self._item = arm.held = None
            self._rest = [x, y, max(z, 0.08)]
            return arm.towards(x, y, z), False
        travel = self._floor_z + self._grasp.lift_m - z
        clear = min(travel, max(self._carry_floor_m, 3 * (away - 0.015)))
        sideways = min(1.0, max(0.0, 1 + (above - 0.8 * clear) / (0.5 * travel)))
        down_m = LOWERING_LEAD_M + max(0.0, above - LOWERING_M)
        return arm.towards(x, y, z + clear - 0.008 * (clear == 0), sideways, down_m), True
