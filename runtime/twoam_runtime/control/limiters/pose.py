"""The workspace box, and the hand's speeds and accelerations."""

import math

import numpy as np

from twoam import pose
from twoam.messages import Array
from twoam.pose import QUAT, XYZ
from twoam_runtime.control.limiters.motion import Dynamics
from twoam_runtime.control.limiters.track import Limiter, Notes, Track
from twoam_runtime.control.limits import Limits

FAR_OUTSIDE_M = 1.0
"""A target this far outside the workspace is no overshoot: it is in another frame or unit."""
_ON_GOAL = (1e-4, 1e-3)
_NEAR_GOAL = (0.003, 0.03)
"""Metres and radians. The second pair lets a policy's jitter be smoothed without slowing its chunk."""


class PoseLimiter(Limiter):
    def __init__(self, limits: Limits, period_s: float) -> None:
        self._limits, self._period_s = limits, period_s
        self._moving = Dynamics(limits.speed_m_s, limits.acceleration_m_s2 * period_s)
        self._turning = Dynamics(limits.rotation_rad_s, limits.rotation_rad_s2 * period_s)

    def at_rest(self, measured: Array) -> Track:
        return Track(np.concatenate([measured[XYZ], pose.normalize(measured[QUAT])]), np.zeros(6))

    def follow(self, track: Track, wanted: Array, note: Notes) -> Track:
        limits, turning = self._limits, self._turning
        inside = note("workspace", wanted[XYZ], wanted[XYZ].clip(limits.workspace_min_m, limits.workspace_max_m))
        goal = np.concatenate([inside, wanted[QUAT]])
        goals = np.stack([goal, goal if track.goal is None else track.goal])
        velocity = self._velocity(track, goals[:, XYZ], note)
        needed, lag = pose.difference(track.target[QUAT], goals[:, QUAT]) / self._period_s
        spin = turning.nudged(track.velocity[3:], turning.capped(turning.pursuit(needed, lag)))
        return self._advanced(track, velocity, note("rotation", needed, spin), goal)

    def brake(self, track: Track) -> Track:
        return self._advanced(track, self._moving.slowed(track.velocity[:3]), self._turning.slowed(track.velocity[3:]))

    def has_reached(self, track: Track, exactly: bool) -> bool:
        assert track.goal is not None
        within_m, within_rad = _ON_GOAL if exactly else _NEAR_GOAL
        if not exactly:
            within_m = max(within_m, self._moving.stopping_distance(track.velocity[:3], self._period_s))
            within_rad = max(within_rad, self._turning.stopping_distance(track.velocity[3:], self._period_s))
        is_near = math.dist(track.target[XYZ], track.goal[XYZ]) <= within_m
        return is_near and float(pose.angle(track.target[QUAT], track.goal[QUAT])) <= within_rad

    def implausible(self, wanted: Array) -> str | None:
        if self._limits.outside_workspace_m(wanted[:, XYZ]).max() > FAR_OUTSIDE_M:
            return f"a target over {FAR_OUTSIDE_M:g} m outside the workspace: check its frame and units"
        return None

    def fault(self, measured: Array, target: Array) -> str | None:
        limits = self._limits
        if (outside_m := limits.outside_workspace_m(measured[XYZ])) > limits.workspace_margin_m:
            return f"the arm is {outside_m * 1000:.0f} mm outside the workspace: reset and home it, or widen [limits]"
        if (error_m := math.dist(measured[XYZ], target[XYZ])) > limits.tracking_error_m:
            return f"tracking error: the arm is {error_m * 1000:.0f} mm from its target, so something may block it"
        error_deg = math.degrees(pose.angle(measured[QUAT], target[QUAT]))
        if error_deg > math.degrees(limits.tracking_error_rad):
            return f"tracking error: the arm is {error_deg:.0f}° from its target, so something may block it"
        return None

    def _velocity(self, track: Track, goals: Array, note: Notes) -> Array:
        """`goals` are this tick's position and the last one's."""
        limits, moving, period_s = self._limits, self._moving, self._period_s
        position, before = track.target[XYZ], track.velocity[:3]
        needed, lag = (goals - position) / period_s
        velocity = note("acceleration", needed, moving.pursuit(needed, lag))
        velocity = note("speed", velocity, moving.capped(velocity))
        # An arm that was armed just outside the box may come in, but not go further out.
        room_below = np.minimum(limits.workspace_min_m - position, 0)
        room_above = np.maximum(limits.workspace_max_m - position, 0)
        reach_s = period_s * moving.ticks_to_stop(velocity)
        velocity = note("workspace", velocity, velocity.clip(room_below / reach_s, room_above / reach_s))
        velocity = note("acceleration", velocity, moving.nudged(before, velocity))
        travel = velocity * period_s * moving.ticks_to_stop(velocity)
        if (travel < room_below - 1e-12).any() or (travel > room_above + 1e-12).any():
            return note("workspace", velocity, moving.slowed(before))
        return velocity

    def _advanced(self, track: Track, velocity: Array, spin: Array, goal: Array | None = None) -> Track:
        target, period_s = track.target, self._period_s
        orientation = pose.turn(target[QUAT], spin * period_s) if spin.any() else target[QUAT]
        target = np.concatenate([target[XYZ] + velocity * period_s, orientation])
        return Track(target, np.concatenate([velocity, spin]), goal)
