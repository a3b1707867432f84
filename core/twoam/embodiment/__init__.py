"""What a policy and a robot exchange: named cameras, a rate, and a state and an action that are made of parts."""

from twoam.embodiment.description import Embodiment, load
from twoam.embodiment.parts import Gripper, Joints, Numbers, Part, Pose
from twoam.embodiment.vectors import POSE_AND_GRIPPER, Parts
from twoam.embodiment.wording import Wording

__all__ = [
    "POSE_AND_GRIPPER",
    "Embodiment",
    "Gripper",
    "Joints",
    "Numbers",
    "Part",
    "Parts",
    "Pose",
    "Wording",
    "load",
]
