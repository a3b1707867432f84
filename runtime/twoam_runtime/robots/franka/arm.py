"""The arm through franky, whose C++ thread runs the 1 kHz impedance loop."""

import os
import time
from typing import Any

import franky
import numpy as np

from twoam.errors import TwoamError
from twoam.messages import Array
from twoam.pose import QUAT, XYZ
from twoam_runtime.robots.franka.interpolator import Interpolator, separation, shift
from twoam_runtime.robots.franka.settings import JOINT_MAX_RAD, JOINT_MIN_RAD, RATE_HZ, FrankaSettings

EXPIRY_S = 0.2
RECOVERY_S = 1.0
MAX_STEP_M, MAX_STEP_RAD = 0.1, 0.5
PUSH_TORQUE_NM = 8.0
"""Below the wrist joints' 12 Nm."""
POSTURE_NM_RAD = 10.0
MAX_APPARENT_KG = 100.0
FRICTION_NM = (0.5, 0.5, 0.4, 0.4, 0.3, 0.3, 0.2)
"""Well below the joints' friction, so that compensating for it cannot drive them."""
HOME_DYNAMICS, STOP_DYNAMICS = 0.1, 0.4
"""Shares of the speed, acceleration and jerk limits. franky has the Panda's for an FR3 too, so they stay below half."""


class Arm:
    """One thread uses it. After a method raises, call `brake`."""

    def __init__(self, settings: FrankaSettings) -> None:
        self._settings = settings
        self._normal = _scheduling()
        try:
            self._robot = franky.Robot(
                settings.address,
                default_torque_threshold=settings.collision_torque_nm,
                default_force_threshold=settings.collision_force_n,
                realtime_config=franky.RealtimeConfig.Ignore if settings.simulator else franky.RealtimeConfig.Enforce,
            )
            self._realtime = _scheduling()  # libfranka has raised this thread, and every later one would inherit it.
        finally:
            os.sched_setscheduler(0, *self._normal)
        self.homing = False
        self._interpolator: Interpolator | None = None
        self._motion: Any = None
        self._lead = np.zeros((2, 3))
        self._ordered_s = 0.0
        self._state = self._robot.state
        self._posture_rad = self._state.q
        self.measured_s = time.monotonic()

    @property
    def pose(self) -> Array:
        measured = self._state.O_T_EE
        return np.concatenate([measured.translation, measured.quaternion])

    @property
    def mode(self) -> str:
        return self._state.robot_mode.name

    def update(self) -> None:
        """Read the state, raise whatever has ended control, and move the reference on."""
        ended = not self._robot.is_in_control
        if ended:
            self.homing = False
            self._robot.poll_motion()
        state = self._robot.state
        if state.time.to_msec() != self._state.time.to_msec():  # During control franky repeats the last that came.
            self._state, self.measured_s = state, time.monotonic()
        if self._interpolator is not None:
            self._check_alive(ended)
            self._motion.set_reference(self._reference(self._interpolator))

    def track(self, target: Array) -> None:
        step_m, step_rad = np.linalg.norm(
            separation(self._interpolator.target if self._interpolator else self.pose, target), axis=1
        )
        if not (step_m <= MAX_STEP_M and step_rad <= MAX_STEP_RAD):  # franky has no speed limit. NaN ends here too.
            raise TwoamError(f"a target jumped by {step_m:.2f} m and {step_rad:.2f} rad, so it did not pass a guard")
        if self.homing:
            raise TwoamError("a target came while the arm was homing")
        now_s = time.monotonic()
        if self._interpolator is None:
            self._interpolator, self._posture_rad, self._ordered_s = (
                Interpolator(self.pose, 1 / RATE_HZ),
                self._state.q,
                now_s,
            )
            ended = False
        else:
            ended = not self._robot.is_in_control
        self._check_alive(ended)  # After an expiry, `move` would start control again without a word.
        self._interpolator.aim(target, now_s)
        self._lead = self._stretch_for(self._interpolator.acceleration_m_s2)
        self._motion = self._expiring_motion()
        self._motion.set_reference(self._reference(self._interpolator))
        self._move(self._motion)
        self._check_alive(ended)  # This process may have stalled since the first check.
        self._ordered_s = now_s

    def brake(self) -> None:
        """Begin to stop, without waiting."""
        stop = franky.JointStopMotion(STOP_DYNAMICS) if self.homing else _torque_stop() if self._interpolator else None
        self._interpolator, self.homing = None, False
        if stop is not None and self._robot.is_in_control:
            self._move(stop)

    def halt(self) -> None:
        """Stop, and wait until control has ended."""
        self.brake()
        self._robot.join_motion()

    def home(self) -> None:
        self.halt()
        self._move(franky.JointMotion(list(self._settings.home_rad), relative_dynamics_factor=HOME_DYNAMICS))
        self.homing = True

    def recover(self) -> None:
        self.halt()
        self._robot.recover_from_errors()  # Its result comes from a state that may predate the recovery.
        deadline_s = time.monotonic() + RECOVERY_S
        while self._robot.has_errors:  # Each read waits for the next state.
            if time.monotonic() > deadline_s:
                raise TwoamError("the arm still reports an error. Desk shows what to do")

    def _check_alive(self, ended: bool) -> None:
        if ended:
            self._robot.poll_motion()  # A reflex is the better explanation.
        if ended or time.monotonic() - self._ordered_s > EXPIRY_S:
            raise TwoamError(f"the command expired: the control loop sent no target for {EXPIRY_S} s")

    def _stretch_for(self, acceleration_m_s2: Array) -> Array:
        """How far the spring must lead the arm to accelerate it without turning it.

        franky can feed an acceleration forward itself, but that force has no bound near a singularity. As a stretch
        of the spring it stays within `push_force_n`.
        """
        model = self._robot.model
        jacobian = model.zero_jacobian(franky.Frame.EndEffector, self._state)
        mobility = jacobian @ np.linalg.solve(model.mass(self._state), jacobian.T) + np.eye(6) / MAX_APPARENT_KG
        wrench = np.linalg.solve(mobility, [*acceleration_m_s2, 0, 0, 0]).reshape(2, 3)
        return wrench / [[self._settings.stiffness_n_m], [self._settings.stiffness_nm_rad]]

    def _reference(self, interpolator: Interpolator) -> Any:
        place, twist = interpolator.at(time.monotonic())
        if twist.any():
            place = shift(place, self._lead)
        return franky.CartesianReference(franky.Affine(place[XYZ], place[QUAT]), franky.Twist(*twist))

    def _expiring_motion(self) -> Any:
        """A new motion for each target, because only a new motion restarts `REL_TIME`."""
        settings = self._settings
        motion = franky.CartesianImpedanceTrackingMotion(
            translational_stiffness=settings.stiffness_n_m,
            rotational_stiffness=settings.stiffness_nm_rad,
            translational_error_clip=np.full(3, settings.push_force_n / settings.stiffness_n_m),
            rotational_error_clip=np.full(3, PUSH_TORQUE_NM / settings.stiffness_nm_rad),
            posture_task=franky.PostureTask(self._posture_rad, POSTURE_NM_RAD),
            friction=franky.FrictionCompensationParams(coulomb=FRICTION_NM),
            lower_joint_limits=np.array(JOINT_MIN_RAD),
            upper_joint_limits=np.array(JOINT_MAX_RAD),
        )
        motion.add_reaction(franky.TorqueReaction(franky.Measure.REL_TIME > EXPIRY_S, _torque_stop()))
        return motion

    def _move(self, motion: Any) -> None:
        """franky's control thread takes its priority from the thread that starts it, so only this call is raised."""
        os.sched_setscheduler(0, *self._realtime)
        try:
            self._robot.move(motion, asynchronous=True)
        finally:
            os.sched_setscheduler(0, *self._normal)


def _scheduling() -> tuple[int, os.sched_param]:
    return os.sched_getscheduler(0), os.sched_getparam(0)


def _torque_stop() -> Any:
    return franky.TorqueStopMotion(ramp_duration=0.05, max_duration=0.5)
