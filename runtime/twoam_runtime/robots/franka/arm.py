"""The arm through franky, whose C++ thread runs the 1 kHz impedance loop."""

import os
import time
from dataclasses import dataclass
from typing import Any

import franky
import numpy as np

from twoam.errors import TwoamError
from twoam.messages import Array
from twoam_runtime.robots.franka.impedance import CartesianImpedance, Impedance, JointImpedance
from twoam_runtime.robots.franka.interpolator import Interpolator
from twoam_runtime.robots.franka.settings import FrankaSettings
from twoam_runtime.robots.franka.spaces import SPACES, SpaceName

OVERDUE_S, SHORTEST_EXPIRY_S = 0.15, 0.2
"""A target expires when the next is this late, and never sooner than the second after it came."""
RECOVERY_S = 1.0
HOME_DYNAMICS, STOP_DYNAMICS = 0.1, 0.4
"""Shares of the speed, acceleration and jerk limits. franky has the Panda's for an FR3 too, so they stay below half."""
LEAST_SHARE = 0.01

_IMPEDANCES: dict[SpaceName, type[Impedance]] = {"pose": CartesianImpedance, "joints": JointImpedance}


@dataclass
class _Tracking:
    """From the first target until the arm brakes."""

    interpolator: Interpolator
    impedance: Impedance
    expiry_s: float
    ordered_s: float
    motion: Any = None

    def refer(self, state: Any) -> None:
        self.motion.set_reference(self.impedance.reference(state, *self.interpolator.at(time.monotonic())))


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
        limits = (self._robot.joint_velocity_limit, self._robot.joint_acceleration_limit, self._robot.joint_jerk_limit)
        self._joint_limits = [(limit, limit.get().min()) for limit in limits]
        self.homing = False
        self._tracking: _Tracking | None = None
        self._state = self._robot.state
        self.measured_s = time.monotonic()
        self.tool = _as_pose(self._state.F_T_EE)
        """The end effector that Desk defines, in the flange's frame."""

    @property
    def pose(self) -> Array:
        return _as_pose(self._state.O_T_EE)

    @property
    def joints_rad(self) -> Array:
        return np.array(self._state.q)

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
        if self._tracking is not None:
            self._check_alive(self._tracking, ended)
            self._tracking.refer(self._state)

    def track(self, space: SpaceName, target: Array, period_s: float) -> None:
        """Go to `target` over one period. The space and the period may change only after `brake`."""
        ended = self._tracking is not None and not self._robot.is_in_control
        tracking, now_s = self._tracking or self._start(space, period_s), time.monotonic()
        SPACES[space].check_step(tracking.interpolator.target, target, period_s)
        if self.homing:
            raise TwoamError("a target came while the arm was homing")
        self._tracking = tracking
        self._check_alive(tracking, ended)  # After an expiry, `move` would start control again without a word.
        tracking.interpolator.aim(target, now_s)
        # A new motion for each target, because only a new motion restarts `REL_TIME`.
        tracking.motion = tracking.impedance.motion(self._state, tracking.interpolator.acceleration)
        tracking.motion.add_reaction(franky.TorqueReaction(tracking.expiry_s < franky.Measure.REL_TIME, _torque_stop()))
        tracking.refer(self._state)
        self._move(tracking.motion)
        self._check_alive(tracking, ended)  # This process may have stalled since the first check.
        tracking.ordered_s = now_s

    def brake(self) -> None:
        """Begin to stop, without waiting."""
        stop = franky.JointStopMotion(STOP_DYNAMICS) if self.homing else _torque_stop() if self._tracking else None
        self._tracking, self.homing = None, False
        if stop is not None and self._robot.is_in_control:
            self._move(stop)

    def halt(self) -> None:
        """Stop, and wait until control has ended."""
        self.brake()
        self._robot.join_motion()

    def home(self) -> None:
        """Along a straight line in joint space, which is the path that has been checked against the workspace."""
        self.halt()
        home_rad = self._settings.home_rad
        # franky only makes the joints arrive together. With limits in proportion to their ways, they keep in step too.
        ways_rad = np.abs(home_rad - self._robot.state.q)
        shares = (ways_rad / max(ways_rad.max(), 1e-9)).clip(min=LEAST_SHARE)
        for limit, lowest in self._joint_limits:
            limit.set(shares * lowest)
        self._move(franky.JointMotion(list(home_rad), relative_dynamics_factor=HOME_DYNAMICS))
        self.homing = True

    def recover(self) -> None:
        self.halt()
        self._robot.recover_from_errors()  # Its result comes from a state that may predate the recovery.
        deadline_s = time.monotonic() + RECOVERY_S
        while self._robot.has_errors:  # Each read waits for the next state.
            if time.monotonic() > deadline_s:
                raise TwoamError("the arm still reports an error. Desk shows what to do")

    def _start(self, space: SpaceName, period_s: float) -> _Tracking:
        return _Tracking(
            Interpolator(SPACES[space], self.pose if space == "pose" else self.joints_rad, period_s),
            _IMPEDANCES[space](self._settings, self._robot.model, self._state),
            expiry_s=max(period_s + OVERDUE_S, SHORTEST_EXPIRY_S),
            ordered_s=time.monotonic(),
        )

    def _check_alive(self, tracking: _Tracking, ended: bool) -> None:
        if ended:
            self._robot.poll_motion()  # A reflex is the better explanation.
        if ended or time.monotonic() - tracking.ordered_s > tracking.expiry_s:
            raise TwoamError(f"the command expired: the control loop sent no target for {tracking.expiry_s:.2g} s")

    def _move(self, motion: Any) -> None:
        """franky's control thread takes its priority from the thread that starts it, so only this call is raised."""
        os.sched_setscheduler(0, *self._realtime)
        try:
            self._robot.move(motion, asynchronous=True)
        finally:
            os.sched_setscheduler(0, *self._normal)


def _as_pose(affine: Any) -> Array:
    return np.concatenate([affine.translation, affine.quaternion])


def _scheduling() -> tuple[int, os.sched_param]:
    return os.sched_getscheduler(0), os.sched_getparam(0)


def _torque_stop() -> Any:
    return franky.TorqueStopMotion(ramp_duration=0.05, max_duration=0.5)
