"""Whether a policy may drive a robot."""

import math

from twoam.embodiment import Joints, vectors
from twoam.errors import InputError
from twoam.spec import Contract
from twoam_runtime.control.limits import Limits
from twoam_runtime.robots import Adaptable, Robot, RobotInfo


def fit(robot: Robot, contract: Contract) -> None:
    """Adapt the robot to the policy if it can be, and check the result. Nothing moves."""
    if contract.drives_robots and isinstance(robot, Adaptable):
        robot.adapt(contract.embodiment)
    check_fit(contract, robot.info)


def check_fit(contract: Contract, robot: RobotInfo) -> None:
    """Refuse a policy that would move this robot in a way that nobody meant."""
    body, words = robot.body, vectors.in_words
    if not contract.drives_robots:
        raise InputError(
            f"this policy gives {words(contract.action)}, so it drives no robot. "
            "Export it with the --embodiment, or for StarVLA the --conventions, that it was trained with"
        )
    if set(vectors.standard(contract.action)) != set(body.target):
        raise InputError(f"the policy gives {words(contract.action)}, but {robot.name} takes {words(body.target)}")
    if unmeasured := [part for part in contract.state if vectors.source(body.state, part) is None]:
        raise InputError(f"the policy's state has {words(unmeasured)}, but {robot.name} measures {words(body.state)}")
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
    if contract.simulator_only:
        raise InputError(f"this policy's actions suit a simulator's controller, not hardware. {remedy}")


def check_limits(limits: Limits, robot: RobotInfo) -> None:
    """Joints have no range that would be safe on every arm, so hardware must say its own."""
    for part in robot.body.target:
        if isinstance(part, Joints) and len(limits.joint_min_rad) not in (part.count, 0 if robot.simulated else None):
            raise InputError(f"{robot.name} has {part}. Set joint_min_rad and joint_max_rad for each under [limits]")
