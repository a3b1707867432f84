"""What stands between every policy and every robot: it limits small excesses and names real faults."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from twoam.embodiment import Gripper, Joints, Part, vectors
from twoam.embodiment.body import Body
from twoam.messages import Array, Message
from twoam.spec import Contract
from twoam_runtime.control.limiters.gripper import GripperLimiter, grip_changes
from twoam_runtime.control.limiters.joints import JointLimiter
from twoam_runtime.control.limiters.pose import PoseLimiter
from twoam_runtime.control.limiters.track import Limiter, Notes, Track
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.signals import Inputs

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class Motion(Message, frozen=True):
    """The guard's memory of the last tick, with a track for each part of the robot's target."""

    tracks: tuple[Track, ...]

    @property
    def target(self) -> Array:
        return vectors.join([track.target for track in self.tracks])

    @property
    def goal(self) -> Array:
        return vectors.join([track.target if track.goal is None else track.goal for track in self.tracks])

    @property
    def is_at_rest(self) -> bool:
        return not any(track.velocity.any() for track in self.tracks)


class Followed(NamedTuple):
    motion: Motion
    limited: tuple[str, ...]
    """The limits that got in the way."""
    reached: bool
    """The action is done with. Until then the chunk waits for the arm, and so does the gripper."""


class Guard:
    """It keeps nothing between calls. States and targets are the robot's, and chunks the policy's."""

    def __init__(self, body: Body, limits: Limits, period_s: float) -> None:
        self._body, self._limits = body, limits
        self._spans = vectors.spans(body.target)
        self._limiters: dict[Part, Limiter] = {part: _limiter(part, body, limits, period_s) for part in body.target}
        self._grippers = [index for index, part in enumerate(body.target) if isinstance(part, Gripper)]

    def at_rest(self, state: Array, grips: Sequence[float] | None = None) -> Motion:
        """`grips` are the last ones sent, which come before what the grippers measure."""
        measured = self._body.measured(state).astype(float)
        for index, grip in zip(self._grippers, grips or (), strict=False):
            measured[self._spans[index][1]] = grip
        return Motion(tuple(self._limiters[part].at_rest(measured[span]) for part, span in self._spans))

    def grips(self, motion: Motion) -> tuple[float, ...]:
        return tuple(motion.tracks[index].target.item() for index in self._grippers)

    def gripping(self, motion: Motion, closure: float) -> Motion:
        """With that as the first gripper's target."""
        tracks, index = list(motion.tracks), self._grippers[0]
        tracks[index] = GripperLimiter().at_rest(np.array([closure]))
        return Motion(tuple(tracks))

    @property
    def has_gripper(self) -> bool:
        return bool(self._grippers)

    def follow(self, motion: Motion, wanted: Array, waits: bool = True) -> Followed:
        """One tick towards `wanted`. If it `waits`, a gripper acts only once the arms are where that is meant."""
        note, before = Notes(), motion.tracks
        pairs = zip(self._spans, before, strict=True)
        tracks = [self._limiters[part].follow(track, wanted[span], note) for (part, span), track in pairs]
        exactly = any(grip_changes(before[index].target, tracks[index].target) for index in self._grippers)
        arrivals = (
            limiter.has_reached(track, exactly) for limiter, track in zip(self._limiters.values(), tracks, strict=True)
        )
        reached = not (waits and note) or all(arrivals)
        for index in () if reached else self._grippers:
            tracks[index] = replace(tracks[index], target=before[index].target)
        return Followed(Motion(tuple(tracks)), tuple(note), reached)

    def brake(self, motion: Motion) -> Motion:
        pairs = zip(self._limiters.values(), motion.tracks, strict=True)
        return Motion(tuple(limiter.brake(track) for limiter, track in pairs))

    def chunk_fault(self, actions: Array, contract: Contract) -> str | None:
        shape = (contract.horizon, contract.action_dim)
        if actions.shape != shape or actions.dtype.kind != "f":
            return f"the policy sent a {actions.dtype} chunk of shape {actions.shape}, not floats of shape {shape}"
        if not np.abs(actions).max() <= _LARGEST_FLOAT32:
            return "the policy sent a chunk that holds NaN or infinity"
        if flaw := vectors.flaw(actions, contract.action):
            return f"the policy sent a chunk whose {flaw}"
        for part, span in vectors.spans(contract.action):
            if part.mode == "absolute" and (
                why := self._limiters[part.standard].implausible(part.decode(actions[:, span]))
            ):
                return f"the policy sent {why}"
        return None

    def reading_fault(self, inputs: Inputs) -> str | None:
        state, parts = inputs.state, self._body.state
        if inputs.robot_fault is not None:
            return f"the robot stopped: {inputs.robot_fault}"
        if state.shape != (vectors.width(parts),):
            return f"the robot's state has shape {state.shape}, and it should hold {vectors.in_words(parts)}"
        if not np.isfinite(state).all():
            return "the robot's state is not finite"
        return (flaw := vectors.flaw(state, parts)) and f"the robot's {flaw}"

    def position_fault(self, state: Array, target: Array) -> str | None:
        """Whether the robot is where it may be, and near the last target."""
        measured = self._body.measured(state)
        for part, span in self._spans:
            if fault := self._limiters[part].fault(measured[span], target[span]):
                return f"{part.arm} arm: {fault}" if part.arm else fault
        return None


def _limiter(part: Part, body: Body, limits: Limits, period_s: float) -> Limiter:
    if isinstance(part, Joints):
        return JointLimiter(limits, period_s, body.kinematics.get(part.arm))
    return GripperLimiter() if isinstance(part, Gripper) else PoseLimiter(limits, period_s)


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
