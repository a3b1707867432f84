"""The robot's side of an embodiment."""

import numpy as np

from twoam.config import Settings
from twoam.embodiment import vectors
from twoam.embodiment.parts import Gripper, Joints, Pose
from twoam.embodiment.vectors import POSE_AND_GRIPPER, Parts
from twoam.errors import InputError
from twoam.kinematics import Chain
from twoam.messages import Array

_NO_POSE = np.array([0.0, 0, 0, 0, 0, 0, 1])


class Body(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """What a robot measures and what it tracks."""

    state: Parts = POSE_AND_GRIPPER
    """Of each reading. It holds whatever `target` does, in any form, and may hold more."""
    target: Parts = POSE_AND_GRIPPER
    """Of each target, in the standard forms."""
    kinematics: dict[str, Chain] = {}
    """By arm. With it, the guard keeps the workspace and the hand's speed limits for joint targets too."""

    def __post_init__(self) -> None:
        if not self.target or self.target != vectors.standard(self.target):
            raise InputError("a robot's targets must be absolute and in the standard forms. Convert them in `send`")
        if unmeasured := [part for part in self.target if vectors.source(self.state, part) is None]:
            raise InputError(f"a robot must measure what it tracks, and this one lacks {vectors.in_words(unmeasured)}")

    @property
    def arms(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(part.arm for part in self.target))

    def measured(self, state: Array) -> Array:
        """A reading's state as the target that would keep the robot there."""
        return vectors.convert(state, self.state, self.target)

    def pose(self, values: Array, parts: Parts, arm: str) -> Array | None:
        """An arm's end effector in `values` of `parts`: as given, or by kinematics. None if neither can say."""
        if vectors.source(parts, Pose(arm=arm)):
            return vectors.convert(values, parts, (Pose(arm=arm),))
        chain = self.kinematics.get(arm)
        if chain is None or not vectors.source(parts, joints := Joints(count=len(chain.links), arm=arm)):
            return None
        return chain.pose(vectors.convert(values, parts, (joints,)))

    def hand(self, state: Array) -> Array:
        """The first arm's xyz, xyzw and gripper, as the Agent is shown them. What is not known is at the origin."""
        place, gripper = self.pose(state, self.state, self.arms[0]), Gripper(arm=self.arms[0])
        closure = vectors.convert(state, self.state, (gripper,)) if vectors.source(self.state, gripper) else np.zeros(1)
        return vectors.join([_NO_POSE if place is None else place, closure]).astype(np.float32)
