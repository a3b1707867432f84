import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.kinematics import hand_poses
from twoam.kinematics import Chain


@pytest.mark.parametrize("joints", [1, 5, 7])
def test_poses_and_the_jacobian_of_any_chain(joints):
    rng = np.random.default_rng(joints)
    tool = (*rng.normal(size=3), *Rotation.random(rng=rng).as_quat())
    chain, angles = Chain(tuple(map(tuple, rng.normal(size=(joints, 4)))), tool), rng.uniform(-3, 3, (50, joints))
    found, expected = chain.pose(angles), hand_poses(chain, angles)
    np.testing.assert_allclose(found[:, :3], expected[:, :3], atol=1e-12)
    np.testing.assert_allclose(np.abs((found[:, 3:] * expected[:, 3:]).sum(axis=1)), 1)

    nudged = hand_poses(chain, angles[0] + 1e-7 * np.eye(joints))
    turns = (Rotation.from_quat(nudged[:, 3:]) * Rotation.from_quat(expected[0, 3:]).inv()).as_rotvec()
    np.testing.assert_allclose(
        chain.jacobian(angles[0]).T, np.hstack([nudged[:, :3] - expected[0, :3], turns]) / 1e-7, atol=1e-5
    )
