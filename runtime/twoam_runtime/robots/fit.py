"""Whether a policy may drive a robot."""

import math

from twoam.codec import ACTION_FEATURES
from twoam.errors import InputError
from twoam.messages import STATE_DIM
from twoam.spec import Contract
from twoam_runtime.robots import RobotInfo


def check_fit(contract: Contract, robot: RobotInfo) -> None:
    """Refuse a policy that would move this robot in a way that nobody meant."""
    width = {"absolute_pose": STATE_DIM, "libero_delta": ACTION_FEATURES}.get(contract.action_space)
    if width != contract.action_dim:
        raise InputError(
            f"this policy's action space ({contract.action_space}, {contract.action_dim} numbers) drives no robot. "
            "Export it with the --conventions that it was trained with"
        )
    if contract.frame != robot.frame:
        raise InputError(f"the policy acts in the frame `{contract.frame}`, but {robot.name} takes `{robot.frame}`")
    if not math.isclose(contract.rate_hz, robot.rate_hz, rel_tol=1e-3):
        raise InputError(
            f"the policy's rate is {contract.rate_hz:g} Hz, but {robot.name} runs at {robot.rate_hz:g} Hz. "
            "Train it on demonstrations at the robot's rate"
        )
    if robot.simulated:
        return
    remedy = "Train on this arm's demonstrations with twoam-train. If the arm is simulated, say so under [robot]"
    if contract.weights != "trained":
        raise InputError(f"{contract.weights} weights may not drive hardware. {remedy}")
    if contract.action_space == "libero_delta":
        raise InputError(f"the action space libero_delta suits LIBERO's controller, not hardware. {remedy}")
