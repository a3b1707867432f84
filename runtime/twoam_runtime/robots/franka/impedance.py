"""The springs that pull the arm to its reference: one at the hand, or one in each joint."""

from typing import Any, Protocol

import franky
import numpy as np

from twoam.messages import Array
from twoam.pose import QUAT, XYZ
from twoam_runtime.robots.franka.ranges import JOINT_MAX_RAD, JOINT_MIN_RAD, SOFT_LIMIT_RAD
from twoam_runtime.robots.franka.settings import FrankaSettings
from twoam_runtime.robots.franka.spaces import SPACES

PUSH_TORQUE_NM = 8.0
"""Below the wrist joints' 12 Nm."""
WRIST = slice(4, None)
POSTURE_NM_RAD = 10.0
MAX_APPARENT_KG = 100.0
JOINT_DAMPING, HAND_DAMPING_N_S_M = 0.6, 200.0
"""The first is per root of a joint's stiffness. Damping the whole arm in its joints would take three times as much, and
set light motions such as the elbow's swing oscillating, as torques may change by only 1 Nm a millisecond."""
SHORTEST_LEVER_M = 0.05
"""Near a singularity the least torque is a great force, and a spring that allowed for all of it could not move."""
FRICTION_NM = (0.5, 0.5, 0.4, 0.4, 0.3, 0.3, 0.2)
"""Well below the joints' friction, so that compensating for it cannot drive them."""


class Impedance(Protocol):
    """Made as control starts. `model` is franky's `Model`, and `state` its newest `RobotState`."""

    def __init__(self, settings: FrankaSettings, model: Any, state: Any) -> None: ...

    def motion(self, state: Any, acceleration: Array) -> Any:
        """A new tracking motion for one target's period."""

    def reference(self, state: Any, place: Array, velocity: Array) -> Any:
        """What that motion is to track now."""


class CartesianImpedance(Impedance):
    """franky can feed an acceleration forward itself, but that force has no bound near a singularity.

    Here the spring leads the arm by the stretch that gives the acceleration, and so stays within `push_force_n`.
    """

    def __init__(self, settings: FrankaSettings, model: Any, state: Any) -> None:
        self._settings, self._model, self._posture_rad = settings, model, state.q
        self._lead = np.zeros((2, 3))

    def motion(self, state: Any, acceleration: Array) -> Any:
        settings, jacobian = self._settings, self._model.zero_jacobian(franky.Frame.EndEffector, state)
        mobility = jacobian @ np.linalg.solve(self._model.mass(state), jacobian.T) + np.eye(6) / MAX_APPARENT_KG
        wrench = np.linalg.solve(mobility, [*acceleration[0], 0, 0, 0]).reshape(2, 3)
        self._lead = wrench / [[settings.stiffness_n_m], [settings.stiffness_nm_rad]]
        return franky.CartesianImpedanceTrackingMotion(
            translational_stiffness=settings.stiffness_n_m,
            rotational_stiffness=settings.stiffness_nm_rad,
            translational_error_clip=np.full(3, settings.push_force_n / settings.stiffness_n_m),
            rotational_error_clip=np.full(3, PUSH_TORQUE_NM / settings.stiffness_nm_rad),
            posture_task=franky.PostureTask(self._posture_rad, POSTURE_NM_RAD),
            **_joint_options(),
        )

    def reference(self, state: Any, place: Array, velocity: Array) -> Any:
        if velocity.any():
            place = SPACES["pose"].shift(place, self._lead)
        return franky.CartesianReference(franky.Affine(place[XYZ], place[QUAT]), franky.Twist(*velocity))


class JointImpedance(Impedance):
    """It feeds no acceleration forward: on top of the damping, that overshoots where the targets turn sharply."""

    def __init__(self, settings: FrankaSettings, model: Any, state: Any) -> None:
        self._model, self._push_force_n = model, settings.push_force_n
        self._stiffness = np.array(settings.joint_stiffness_nm_rad)
        # As far below the reflex's torque as the push is below the reflex's force.
        push_torque_nm = settings.collision_torque_nm * settings.push_force_n / settings.collision_force_n
        self._push_torques_nm = np.full_like(self._stiffness, push_torque_nm)
        self._push_torques_nm[WRIST] = min(push_torque_nm, PUSH_TORQUE_NM)
        self._force_per_torque = np.zeros((3, len(self._stiffness)))

    def motion(self, state: Any, acceleration: Array) -> Any:
        jacobian = self._model.zero_jacobian(franky.Frame.EndEffector, state)
        damped = jacobian @ jacobian.T + SHORTEST_LEVER_M**2 * np.eye(6)
        self._force_per_torque = np.linalg.solve(damped, jacobian)[XYZ]
        return franky.JointImpedanceTrackingMotion(
            stiffness=self._stiffness,
            damping=JOINT_DAMPING * np.sqrt(self._stiffness),
            cartesian_stiffness=np.zeros(6),
            cartesian_damping=np.repeat([HAND_DAMPING_N_S_M, 0], 3),
            **_joint_options(),
        )

    def reference(self, state: Any, place: Array, velocity: Array) -> Any:
        """franky bounds these springs only at hundreds of newtons, so the reference is kept near the arm instead."""
        stretch_rad = place - state.q
        torques_nm = self._stiffness * stretch_rad
        force_n = np.abs(self._force_per_torque @ torques_nm).max()
        excess = max(1.0, force_n / self._push_force_n, *np.abs(torques_nm) / self._push_torques_nm)
        return franky.JointReference(state.q + stretch_rad / excess, velocity.ravel())


def _joint_options() -> dict[str, Any]:
    return {
        "friction": franky.FrictionCompensationParams(coulomb=FRICTION_NM),
        "lower_joint_limits": np.array(JOINT_MIN_RAD),
        "upper_joint_limits": np.array(JOINT_MAX_RAD),
        "joint_limit_activation_distance": SOFT_LIMIT_RAD,
    }
