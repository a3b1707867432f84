"""What stands between every policy and every robot: it limits small excesses and names real faults."""

import math

import numpy as np

from twoam import pose
from twoam.messages import Array, Message
from twoam.pose import GRIPPER, QUAT, XYZ
from twoam.spec import Contract
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.signals import Inputs

QUATERNION_TOLERANCE = 0.05
FAR_OUTSIDE_M = 1.0
"""A target this far outside the workspace is no overshoot: it is in another frame or unit."""
_ROUNDING = 1e-6


class Motion(Message, frozen=True):
    """The guard's memory of the last tick."""

    target: Array
    velocity_m_s: Array
    spin_rad_s: Array
    goal: Array | None = None
    """The pose that the policy wanted, brought inside the workspace. None at a hold."""


def at_rest(state: Array, gripper: float) -> Motion:
    return Motion(
        np.array([*state[XYZ], *pose.normalize(state[QUAT].astype(float)), gripper]), np.zeros(3), np.zeros(3)
    )


def chunk_fault(actions: Array, contract: Contract, limits: Limits) -> str | None:
    shape = (contract.horizon, contract.action_dim)
    if actions.shape != shape or actions.dtype.kind != "f":
        return f"the policy sent a {actions.dtype} chunk of shape {actions.shape}, not floats of shape {shape}"
    if not np.isfinite(actions).all():
        return "the policy sent a chunk that holds NaN or infinity"
    if contract.action_space != "absolute_pose":
        return None
    if not _are_unit(actions[:, QUAT]):
        return "the policy sent a chunk whose orientations are not unit quaternions"
    if _outside_m(actions[:, XYZ], limits) > FAR_OUTSIDE_M:
        return f"the policy sent a target over {FAR_OUTSIDE_M:g} m outside the workspace: check its frame and units"
    return None


def reading_fault(inputs: Inputs) -> str | None:
    if inputs.robot_fault is not None:
        return f"the robot stopped: {inputs.robot_fault}"
    if not (np.isfinite(inputs.state).all() and _are_unit(inputs.state[QUAT])):
        return "the robot's state is not finite, or its orientation is not a unit quaternion"
    return None


def pose_fault(state: Array, target: Array, limits: Limits) -> str | None:
    """Whether the measured pose is where it may be, and near the last target."""
    if (outside_m := _outside_m(state[XYZ], limits)) > limits.workspace_margin_m:
        return f"the arm is {outside_m * 1000:.0f} mm outside the workspace: reset and home it, or widen [limits]"
    if (error_m := math.dist(state[XYZ], target[XYZ])) > limits.tracking_error_m:
        return f"tracking error: the arm is {error_m * 1000:.0f} mm from its target, so something may block it"
    if (error_rad := float(pose.angle(state[QUAT], target[QUAT]))) > limits.tracking_error_rad:
        return f"tracking error: the arm is {math.degrees(error_rad):.0f}° from its target, so something may block it"
    return None


def is_fresh(time_s: float | None, now_s: float, age_s: float) -> bool:
    """A time in the future is from the wrong clock, and would otherwise never grow old."""
    return time_s is not None and abs(now_s - time_s) <= age_s


def stale_sensor(inputs: Inputs, contract: Contract, limits: Limits) -> str | None:
    if not is_fresh(inputs.state_s, inputs.now_s, limits.state_age_s):
        return f"the robot's state is stale: none for {limits.state_age_s:g} s"
    for name, captured_s in zip(contract.cameras, inputs.frames_s, strict=True):
        if not is_fresh(captured_s, inputs.now_s, limits.frame_age_s):
            return f"the {name} camera is stale: no frame for {limits.frame_age_s:g} s"
    return None


def brake(motion: Motion, limits: Limits, period_s: float) -> Motion:
    """Slow down along the present direction, keeping the gripper."""
    velocity = _slowed(motion.velocity_m_s, limits.acceleration_m_s2 * period_s)
    spin = _slowed(motion.spin_rad_s, limits.rotation_rad_s2 * period_s)
    return Motion(_advanced(motion.target, velocity, spin, motion.target[GRIPPER:], period_s), velocity, spin)


def follow(motion: Motion, wanted: Array, limits: Limits, period_s: float) -> tuple[Motion, tuple[str, ...]]:
    """One tick towards `wanted`, and the limits that got in the way. A path inside all of them passes unchanged.

    Every result can still brake to rest inside the workspace, so no limit ever has to give way to another.
    """
    limited: list[str] = []

    def note(name: str, before: Array, after: Array) -> Array:
        if name not in limited and math.dist(before, after) > _ROUNDING:
            limited.append(name)
        return after

    inside = note("workspace", wanted[XYZ], wanted[XYZ].clip(limits.workspace_min_m, limits.workspace_max_m))
    goal = np.concatenate([inside, wanted[QUAT]])
    goals = np.stack([goal, goal if motion.goal is None else motion.goal])

    position, change = motion.target[XYZ], limits.acceleration_m_s2 * period_s
    needed, lag = (goals[:, XYZ] - position) / period_s
    velocity = note("acceleration", needed, _pursuit(needed, lag, change))
    velocity = note("speed", velocity, _shortened(velocity, limits.speed_m_s))
    # An arm that was armed just outside the box may come in, but not go further out.
    room_below = np.minimum(limits.workspace_min_m - position, 0)
    room_above = np.maximum(limits.workspace_max_m - position, 0)
    reach_s = period_s * _ticks_to_stop(_length(velocity), change)
    velocity = note("workspace", velocity, velocity.clip(room_below / reach_s, room_above / reach_s))
    velocity = note("acceleration", velocity, _nudged(motion.velocity_m_s, velocity, change))
    travel = velocity * period_s * _ticks_to_stop(_length(velocity), change)
    if (travel < room_below - 1e-12).any() or (travel > room_above + 1e-12).any():
        velocity = note("workspace", velocity, _slowed(motion.velocity_m_s, change))

    change = limits.rotation_rad_s2 * period_s
    needed, lag = pose.difference(motion.target[QUAT], goals[:, QUAT]) / period_s
    spin = _shortened(_pursuit(needed, lag, change), limits.rotation_rad_s)
    spin = note("rotation", needed, _nudged(motion.spin_rad_s, spin, change))

    gripper = note("gripper", wanted[GRIPPER:], wanted[GRIPPER:].clip(0, 1))
    return Motion(_advanced(motion.target, velocity, spin, gripper, period_s), velocity, spin, goal), tuple(limited)


def _advanced(target: Array, velocity: Array, spin: Array, gripper: Array, period_s: float) -> Array:
    orientation = pose.turn(target[QUAT], spin * period_s) if spin.any() else target[QUAT]
    return np.concatenate([target[XYZ] + velocity * period_s, orientation, gripper])


def _pursuit(needed: Array, lag: Array, change: float) -> Array:
    """Move as the goal moves, and make up lost ground no faster than the arm could stop at the end of it.

    `needed` would reach this tick's goal in one tick, and `lag` the last tick's.
    """
    return needed - lag + _shortened(lag, _speed_to_stop_within(_length(lag), change))


def _ticks_to_stop(speed: float, change: float) -> float:
    """The distance of one tick at `speed` and of braking by `change` on each later one, in ticks at `speed`."""
    braking = speed // change
    return (braking + 1) * (1 - change * braking / (2 * speed)) if braking else 1.0


def _speed_to_stop_within(speed_sum: float, change: float) -> float:
    """The speed for which `speed * _ticks_to_stop(speed)` is `speed_sum`."""
    braking = (math.sqrt(1 + 8 * speed_sum / change) - 1) // 2
    return speed_sum / (braking + 1) + change * braking / 2


def _length(vector: Array) -> float:
    return math.hypot(*vector.tolist())


def _shortened(vector: Array, limit: float) -> Array:
    length = _length(vector)
    return vector if length <= limit else vector * (limit / length)


def _nudged(velocity: Array, towards: Array, change: float) -> Array:
    return velocity + _shortened(towards - velocity, change)


def _slowed(velocity: Array, change: float) -> Array:
    return _nudged(velocity, np.zeros(3), change)


def _are_unit(quaternions: Array) -> bool:
    return bool((np.abs(np.linalg.norm(quaternions.astype(float), axis=-1) - 1) <= QUATERNION_TOLERANCE).all())


def _outside_m(positions: Array, limits: Limits) -> float:
    return float(np.maximum(limits.workspace_min_m - positions, positions - limits.workspace_max_m).max())
