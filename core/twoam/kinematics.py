"""Forward kinematics of a serial arm, from plain data that a recording can hold."""

import functools

import numpy as np

from twoam import pose
from twoam.config import Settings
from twoam.messages import Array

Link = tuple[float, float, float, float]


class Chain(Settings, frozen=True):
    """Revolute joints in Craig's modified Denavit-Hartenberg form. Angles are arrays [..., joints] in radians."""

    links: tuple[Link, ...]
    """For each joint: a in metres, d in metres, alpha in radians, and what is added to its angle."""
    tool: tuple[float, float, float, float, float, float, float] = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0)
    """The end effector in the last joint's frame, as xyz and xyzw."""

    def frames(self, angles: Array) -> Array:
        """[..., joints + 1, 4, 4]: each joint's frame, which turns about its z, and then the end effector's."""
        offsets, along_cos, along_sin, fixed = _terms(self)
        turned = np.concatenate([angles + offsets, np.zeros((*angles.shape[:-1], 1))], axis=-1)[..., None, None]
        frames = np.cos(turned) * along_cos + np.sin(turned) * along_sin + fixed
        for joint in range(1, len(fixed)):
            frames[..., joint, :, :] = frames[..., joint - 1, :, :] @ frames[..., joint, :, :]
        return frames

    def pose(self, angles: Array) -> Array:
        """The end effector in the base frame, as xyz and xyzw."""
        hand = self.frames(angles)[..., -1, :, :]
        return np.concatenate([hand[..., :3, 3], pose.from_matrix(hand[..., :3, :3])], axis=-1)

    def jacobian(self, angles: Array) -> Array:
        """[6, joints]: the end effector's linear and angular velocity for a unit speed of each joint."""
        frames = self.frames(angles)
        axes, levers = frames[:-1, :3, 2], frames[-1, :3, 3] - frames[:-1, :3, 3]
        return np.concatenate([np.cross(axes, levers), axes], axis=1).T


@functools.lru_cache
def _terms(chain: Chain) -> tuple[Array, Array, Array, Array]:
    """A link's transform is linear in the cosine and the sine of its angle. The tool is a link that never turns."""
    origins = np.tile(np.eye(4), (len(chain.links) + 1, 1, 1))
    for origin, (a, d, alpha, _) in zip(origins, chain.links, strict=False):
        origin[:3, :3] = pose.to_matrix(pose.from_rotvec(np.array([alpha, 0, 0])))
        origin[:3, 3] = origin[:3, :3] @ [a, 0, d]
    origins[-1, :3, :3], origins[-1, :3, 3] = pose.to_matrix(np.array(chain.tool[3:])), chain.tool[:3]
    quarter_turn = np.zeros((4, 4))
    quarter_turn[1, 0], quarter_turn[0, 1] = 1, -1
    offsets = np.array([link[3] for link in chain.links])
    return offsets, origins * [1, 1, 0, 0], origins @ quarter_turn, origins * [0, 0, 1, 1]
