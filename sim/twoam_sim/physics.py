"""One LIBERO scene, stepped by MuJoCo directly."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from twoam import pose
from twoam.errors import InputError
from twoam.libero import BASE_IN_WORLD, state_from_libero
from twoam.messages import Array
from twoam_sim.build import TABLE, load_model
from twoam_sim.controller import HOME_RAD, JOINTS, Controller
from twoam_sim.mujoco_gl import mujoco
from twoam_sim.tasks import CENTER, Move, Scene, kind_of
from twoam_sim.truth import EMPTY_CLOSURE, Truth

RATE_HZ = 20
SETTLING_STEPS = 20
ON_PLATE_M = 0.03
RESTING_ARM_RAD_S, RESTING_SPEED = 3e-4, 1e-5
"""Joint friction lets the arm creep on by a fraction of a millimetre. The second bounds all else, in m/s and rad/s."""

_shared_model = functools.cache(load_model)  # Nothing changes a model, so simulations share it.


class Simulation:
    def __init__(self, scene: Scene, stock_look: bool = False) -> None:
        self.scene = scene
        self.model: Any = _shared_model(scene, stock_look)
        self.data = mujoco.MjData(self.model)
        self.bodies = {name: self.model.body(f"{name}_main").id for name in scene.objects}
        self._controller = Controller(self.model, self.data)
        self._substeps = round(1 / RATE_HZ / self.model.opt.timestep)
        self._owner = self.model.body_rootid[self.model.geom_bodyid]
        self._fingers = [
            [self.model.geom(f"gripper0_finger{side}_{part}").id for part in ("collision", "pad_collision")]
            for side in (1, 2)
        ]
        self._target, self._repeats = np.empty(0), 0
        self.data.qpos[:JOINTS] = HOME_RAD
        mujoco.mj_step1(self.model, self.data)
        self.home = self.state
        """The state at LIBERO's start posture."""

    @property
    def state(self) -> Array:
        return state_from_libero(*self.sensors)

    @property
    def sensors(self) -> tuple[Array, Array, Array]:
        """robosuite's `robot0_eef_pos`, `robot0_eef_quat` and `robot0_gripper_qpos`."""
        position, hand = self.data.site("gripper0_grip_site").xpos, self.data.body("robot0_right_hand").xquat
        return position, hand[[1, 2, 3, 0]], self.data.qpos[JOINTS : JOINTS + 2]

    @property
    def flat_state(self) -> Array:
        return np.concatenate([[self.data.time], self.data.qpos, self.data.qvel])

    @property
    def worst_tilt_rad(self) -> float:
        """The furthest that any object leans from upright."""
        return float(np.arccos(self.data.xmat[list(self.bodies.values()), 8].min().clip(-1, 1)))

    def restore(self, flat_state: Array, gripping: bool = False) -> None:
        """Jump to one of robosuite's flat states: time, joint positions, joint velocities.

        It lacks the fingers' set point, so an object in mid-carry stays held only with `gripping`.
        """
        positions, size = self.model.nq, 1 + self.model.nq + self.model.nv
        if flat_state.shape != (size,) or not np.isfinite(flat_state).all():
            raise InputError(f"a state of the {self.scene.name} scene is {size} finite numbers, not {flat_state.shape}")
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos, self.data.qvel = flat_state[1 : 1 + positions], flat_state[1 + positions :]
        mujoco.mj_step1(self.model, self.data)
        self._controller.reset(gripping)
        self._repeats = 0

    def start(self, flat_state: Array) -> None:
        """Restore a start state and let its objects land, under the idle action that LIBERO-Mem uses for that."""
        self.restore(flat_state)
        for step in range(SETTLING_STEPS):
            self.idle(first=not step)

    def idle(self, first: bool = False) -> None:
        """On its `first` step, robosuite's controller still believes that the arm is at home."""
        self.step(np.concatenate([(self.home if first else self.state)[pose.XYZ], self.home[pose.QUAT], [0]]))

    def step(self, target: Array) -> None:
        """Track an absolute target for one control period."""
        self._repeats = self._repeats + 1 if np.array_equal(target, self._target) else 0
        self._target = target.copy()
        if self._repeats > RATE_HZ and self._at_rest():
            return  # Half of an evaluation is the wait for the horizon, with nothing moving.
        self._controller.aim(target)
        for _ in range(self._substeps):
            self._controller.actuate()
            mujoco.mj_step2(self.model, self.data)
            mujoco.mj_step1(self.model, self.data)  # Last, so that poses and contacts are those of the new state.

    def object_pose(self, name: str) -> Array:
        """World xyz, and wxyz."""
        return self.data.joint(f"{name}_joint0").qpos.copy()

    def put(self, name: str, object_pose: Array, offset_m: ArrayLike = 0.0) -> None:
        """Set an object at rest, `offset_m` from a pose."""
        joint = self.data.joint(f"{name}_joint0")
        joint.qpos, joint.qvel = object_pose, 0
        joint.qpos[:3] += offset_m
        mujoco.mj_step1(self.model, self.data)
        self._repeats = 0

    def holds(self, move: Move) -> bool:
        """LIBERO's `On` and `In` predicates."""
        position = self.data.xpos[self.bodies[move.item]]
        if move.place == CENTER:
            zone = self.model.site(f"{TABLE}_{CENTER}")
            offset = position - self.data.site_xpos[zone.id]
            return bool((abs(offset[:2]) < zone.size[:2]).all() and -0.005 < offset[2] - zone.size[2] < 0.1)
        if kind_of(move.place) == "basket":
            zone = self.model.site(f"{move.place}_contain_region")
            offset = position - self.data.site_xpos[zone.id]
            half = abs(self.data.site_xmat[zone.id].reshape(3, 3) @ zone.size)
            return bool((offset < half).all() and (offset > -half - [0, 0, 0.01]).all())
        offset = position - self.data.xpos[self.bodies[move.place]]
        touched = self._touched_by(self._owner == self.bodies[move.item])
        return bool(offset[2] >= 0 and np.hypot(*offset[:2]) < ON_PLATE_M and self.bodies[move.place] in touched)

    def truth(self) -> Truth:
        geoms = np.arange(self.model.ngeom)
        left, right = (self._touched_by((geoms == finger) | (geoms == pad)) for finger, pad in self._fingers)
        state = self.state
        # Contacts flicker, so one finger's is enough while something keeps the two from closing.
        blocked = self._controller.gripping and state[pose.GRIPPER] < EMPTY_CLOSURE
        touched = left & right or (left | right if blocked else set())
        held = next((name for name, body in self.bodies.items() if body in touched), None)
        return Truth(self.scene, state, self.data.xpos[list(self.bodies.values())] - BASE_IN_WORLD, held)

    def _at_rest(self) -> bool:
        speeds = abs(self.data.qvel)
        return bool(speeds[:JOINTS].max() < RESTING_ARM_RAD_S and speeds[JOINTS:].max() < RESTING_SPEED)

    def _touched_by(self, geoms: Array) -> set[int]:
        """The root bodies in contact with a mask of geoms."""
        pairs = self.data.contact.geom
        return set(self._owner[pairs[:, ::-1][geoms[pairs]]].tolist())
