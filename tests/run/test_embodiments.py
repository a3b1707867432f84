"""Whole runs of policies that are not twoam's own two views and eight numbers."""

import numpy as np
import pytest

from support.rig import Rig, Scripted
from twoam import Command, embodiment
from twoam.embodiment import Gripper, Joints, Pose
from twoam.embodiment.body import Body
from twoam.spec import Contract
from twoam_runtime.robots import cameras_of, ideal
from twoam_runtime.robots.fit import fit


def test_the_policy_gets_its_own_vectors_and_mirrored_views_and_the_agent_upright_ones():
    libero = embodiment.load("libero")
    policy = Scripted(lambda _: np.tile([0, 0.04, 0, 0, 0, 0, 1], (16, 1)))
    policy.contract = Contract.of(libero, image_size=(8, 8))
    rig = Rig(policy)
    rig.override = Command("go", grasp=(100, 200))
    rig.run(3)
    (observation, command, _), view = policy.requests[0], rig.agent.views[0]
    np.testing.assert_array_equal(observation.images["image"], view.image[:, ::-1])
    np.testing.assert_allclose(observation.state, [-0.16, -0.45, 1.212, np.pi, 0, 0, 0.04, -0.04], atol=1e-6)
    assert command.grasp == (900, 200) and rig.records[0].outputs.command.grasp == (100, 200)
    np.testing.assert_allclose(rig.arm.sent[-1] - rig.arm.sent[-2], 0.002 * np.eye(8)[1], atol=1e-7)


def test_each_arm_gets_its_own_numbers_whatever_order_the_robot_has():
    left, right = ((Joints(count=2, arm=arm), Gripper(arm=arm)) for arm in ("left", "right"))
    policy = Scripted(lambda _: np.tile([0.001, 0.002, 1, 0.003, 0.004, 0], (16, 1)), state=left, action=left + right)
    rig = Rig(policy, body=Body(state=right + left, target=right[::-1] + left))
    rig.arm.state = np.zeros(6)
    rig.run(3)
    np.testing.assert_allclose(rig.arm.sent[-1], [0, 0.003, 0.004, 0.001, 0.002, 1], atol=1e-7)


@pytest.mark.parametrize("name", ["libero", "droid", "so101"])
def test_the_ideal_arm_takes_on_any_embodiment(name):
    contract, arm = Contract.of(embodiment.load(name), image_size=(8, 8)), ideal.open_robot({}, lambda: 0.0)
    fit(arm, contract)
    images = {camera: source.latest().image for camera, source in cameras_of(arm).items()}
    assert contract.observe(images, arm.read().state, arm.info.body.state).state.shape == (contract.state_dim,)
    assert (Pose() in arm.info.body.target) == (name == "libero") and arm.info.rate_hz == contract.rate_hz
