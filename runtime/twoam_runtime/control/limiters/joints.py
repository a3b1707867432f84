"""The joints' range, speed and acceleration and, through kinematics, the workspace box and the hand's speeds.

The box is no simple shape in joint space. So a velocity is taken only if every tick of braking from it keeps every
limit. When none does, the arm brakes, along the very ticks that were checked on the tick before.
"""

import math

import numpy as np

from twoam.kinematics import Chain
from twoam.messages import Array
from twoam_runtime.control.limiters.motion import Dynamics, euclidean, largest
from twoam_runtime.control.limiters.pose import PoseLimiter
from twoam_runtime.control.limiters.track import Limiter, Notes, Track
from twoam_runtime.control.limits import Limits

FAR_OUTSIDE_RAD = math.pi / 2
"""A target this far outside a joint's range is no overshoot: it is in another unit."""
RANGE_MARGIN_RAD = 0.05
"""How far outside its range a joint may be measured."""
_ON_GOAL_RAD, _NEAR_GOAL_RAD = 2e-4, 0.01
_SHARES = np.array([1, 0.9, 0.75, 0.5, 0.25, 0.1])[:, None]
"""The velocities that are tried, as shares of the way from braking to the one that is wanted."""
_HEADROOM, _WALL_GAP_M, _DAMPING = 0.98, 1e-3, 1e-4
"""The hand is aimed a little inside its limits, because it moves on arcs and is aimed along straight lines."""


class JointLimiter(Limiter):
    def __init__(self, limits: Limits, period_s: float, chain: Chain | None) -> None:
        self._limits, self._period_s, self._chain = limits, period_s, chain
        self._low, self._high = np.array(limits.joint_min_rad or -np.inf), np.array(limits.joint_max_rad or np.inf)
        self._dynamics = Dynamics(limits.joint_speed_rad_s, limits.joint_acceleration_rad_s2 * period_s, largest)

    def at_rest(self, measured: Array) -> Track:
        return Track(measured, np.zeros(len(measured)))

    def follow(self, track: Track, wanted: Array, note: Notes) -> Track:
        dynamics, period_s = self._dynamics, self._period_s
        goal = note("joint range", wanted, wanted.clip(self._low, self._high))
        jacobian = None if self._chain is None else self._chain.jacobian(track.target)
        if jacobian is not None:
            goal = note("workspace", goal, self._inside_box(goal, jacobian))
        needed, lag = (np.stack([goal, goal if track.goal is None else track.goal]) - track.target) / period_s
        velocity = note("joint acceleration", needed, dynamics.pursuit(needed, lag))
        velocity = note("joint speed", velocity, dynamics.capped(velocity))
        if jacobian is not None:
            velocity = self._within_hand_speeds(velocity, jacobian, note)
        velocity = note("joint acceleration", velocity, dynamics.nudged(track.velocity, velocity))
        velocity = self._safest(track, velocity, note)
        is_blocked = not (velocity.any() or track.velocity.any())  # Then a chunk must not wait for it to get there.
        return Track(track.target + velocity * period_s, velocity, track.target if is_blocked else goal)

    def brake(self, track: Track) -> Track:
        velocity = self._dynamics.slowed(track.velocity)
        return Track(track.target + velocity * self._period_s, velocity)

    def has_reached(self, track: Track, exactly: bool) -> bool:
        assert track.goal is not None
        near_rad = max(_NEAR_GOAL_RAD, self._dynamics.stopping_distance(track.velocity, self._period_s))
        return largest(track.goal - track.target) <= (_ON_GOAL_RAD if exactly else near_rad)

    def implausible(self, wanted: Array) -> str | None:
        if self._outside_rad(wanted).max() > FAR_OUTSIDE_RAD:
            return f"a target over {math.degrees(FAR_OUTSIDE_RAD):g}° outside a joint's range: check its units"
        return None

    def fault(self, measured: Array, target: Array) -> str | None:
        if (outside := self._outside_rad(measured)).max() > RANGE_MARGIN_RAD:
            place = f"joint {outside.argmax() + 1} is {math.degrees(outside.max()):.0f}° outside its range"
            return f"{place}: reset and home the arm, or widen [limits]"
        if (error := np.abs(measured - target)).max() > self._limits.tracking_error_joint_rad:
            place = f"joint {error.argmax() + 1} is {math.degrees(error.max()):.0f}° from its target"
            return f"tracking error: {place}, so something may block it"
        if self._chain is None:
            return None
        return PoseLimiter(self._limits, self._period_s).fault(*self._chain.pose(np.stack([measured, target])))

    def _outside_rad(self, angles: Array) -> Array:
        return np.maximum(self._low - angles, angles - self._high)

    def _inside_box(self, goal: Array, jacobian: Array) -> Array:
        """A goal just beyond a wall, moved back with the hand's orientation kept, so that the arm slides along it."""
        assert self._chain is not None
        limits, position = self._limits, self._chain.frames(goal)[-1, :3, 3]
        if not 0 < limits.outside_workspace_m(position) <= limits.tracking_error_m:
            return goal
        inside = position.clip(
            np.add(limits.workspace_min_m, _WALL_GAP_M), np.add(limits.workspace_max_m, -_WALL_GAP_M)
        )
        way = np.linalg.solve(jacobian @ jacobian.T + _DAMPING * np.eye(6), [*(inside - position), 0, 0, 0])
        return (goal + jacobian.T @ way).clip(self._low, self._high)

    def _within_hand_speeds(self, velocity: Array, jacobian: Array, note: Notes) -> Array:
        limits = self._limits
        for name, rows, limit in (
            ("speed", jacobian[:3], limits.speed_m_s),
            ("rotation", jacobian[3:], limits.rotation_rad_s),
        ):
            if (speed := euclidean(rows @ velocity)) > limit:
                velocity = note(name, velocity, velocity * (_HEADROOM * limit / speed))
        return velocity

    def _safest(self, track: Track, wanted: Array, note: Notes) -> Array:
        """The velocity nearest to `wanted` from which the arm can brake within every limit."""
        braking = self._dynamics.slowed(track.velocity)
        for shares in (_SHARES[:1], _SHARES[1:]):  # Most ticks need only the first.
            velocities = wanted + (1 - shares) * (braking - wanted)
            broken = self._broken_limits(self._braking_paths(track.target, velocities))
            note.extend(name for name, by in broken.items() if by[0] and name not in note)
            if (is_safe := ~np.any(list(broken.values()), axis=0)).any():
                return velocities[is_safe.argmax()]
        return braking

    def _braking_paths(self, start: Array, velocities: Array) -> Array:
        """[velocities, ticks, joints]: `start`, one tick at each velocity, and then the ticks of `brake` to rest."""
        speeds, change = np.abs(velocities).max(axis=-1, keepdims=True), self._dynamics.change
        left = (speeds - change * np.arange(speeds.max() // change + 1)).clip(min=0) / np.maximum(speeds, 1e-300)
        ticks = np.concatenate([0 * speeds, left.cumsum(axis=-1)], axis=-1)
        return start + ticks[..., None] * velocities[:, None] * self._period_s

    def _broken_limits(self, paths: Array) -> dict[str, Array]:
        """For each limit, which paths break it. An arm that starts outside one may come in, but go no further out."""

        def worsens(excess: Array) -> Array:
            return np.asarray((excess > excess[:, :1].clip(min=0)).any(axis=(1, 2)))

        broken = {"joint range": worsens(self._outside_rad(paths))}
        if self._chain is None:
            return broken
        limits, hands = self._limits, self._chain.frames(paths)[..., -1, :3, :]
        positions, rotations = hands[..., 3], hands[..., :3]
        moved_m = np.linalg.norm(np.diff(positions, axis=1), axis=-1)
        turned_rad = 2 * np.arcsin(
            (np.linalg.norm(np.diff(rotations, axis=1), axis=(-2, -1)) / math.sqrt(8)).clip(max=1)
        )
        return broken | {
            "workspace": worsens(np.maximum(limits.workspace_min_m - positions, positions - limits.workspace_max_m)),
            "speed": (moved_m > limits.speed_m_s * self._period_s).any(axis=1),
            "rotation": (turned_rad > limits.rotation_rad_s * self._period_s).any(axis=1),
        }
