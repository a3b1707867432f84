"""Forward kinematics by scipy, one elementary motion after another, as Craig's book defines them."""

import numpy as np
from scipy.spatial.transform import Rotation


def hand_poses(chain, angles):
    """xyz and xyzw for each row of `angles`."""
    position, turn = np.zeros((len(angles), 3)), Rotation.identity(len(angles))
    for (a, d, alpha, offset), angle in zip(chain.links, np.transpose(angles), strict=True):
        position += turn.apply([a, 0, 0])
        turn = turn * Rotation.from_rotvec([alpha, 0, 0]) * Rotation.from_rotvec(np.outer(angle + offset, [0, 0, 1]))
        position += turn.apply([0, 0, d])
    return np.hstack([position + turn.apply(chain.tool[:3]), (turn * Rotation.from_quat(chain.tool[3:])).as_quat()])
