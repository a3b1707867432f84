"""Joint targets through the guard, on an arm with the Franka's geometry."""

import numpy as np
import pytest
from msgspec.structs import replace

from support.kinematics import hand_poses
from support.rig import Rig, Scripted
from support.runs import broken_joint_limits
from twoam import embodiment
from twoam.embodiment import Gripper, Joints
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.spec import Contract
from twoam_runtime.control.guard import Guard
from twoam_runtime.control.limits import Limits
from twoam_runtime.robots import RobotInfo
from twoam_runtime.robots.fit import check_limits
from twoam_runtime.robots.franka.kinematics import FRANKA_HAND as CHAIN
from twoam_runtime.robots.franka.settings import JOINT_MAX_RAD, JOINT_MIN_RAD, READY_RAD

PARTS = (Joints(count=7), Gripper())
BODY = Body(state=PARTS, target=PARTS, kinematics={"": CHAIN})
LIMITS = Limits(joint_min_rad=JOINT_MIN_RAD, joint_max_rad=JOINT_MAX_RAD)
START, PERIOD_S = np.array([*READY_RAD, 0]), 1 / 15
DROID = embodiment.load("droid")


def guarded(path, start=START, limits=LIMITS):
    guard = Guard(BODY, limits, PERIOD_S)
    motion, targets, limited = guard.at_rest(start), [start, start], set()
    for wanted in path:
        motion, names, _ = guard.follow(motion, wanted)
        targets.append(motion.target)
        limited.update(names)
    return np.array(targets), limited


def test_a_path_inside_the_limits_passes_unchanged():
    path = START + (1 - np.cos(np.arange(1, 100)[:, None] / 10)) * [0.1, 0.1, -0.1, 0.1, 0.2, 0.1, 0.2, 0.02]
    targets, limited = guarded(path)
    assert not limited
    np.testing.assert_allclose(targets[2:], path, atol=1e-12)


@pytest.mark.parametrize(("joint", "limit"), [(0, "speed"), (6, "joint speed")])
def test_a_distant_target_is_reached_at_nearly_full_speed_and_not_overshot(joint, limit):
    goal = START + np.eye(8)[joint] * 0.8
    targets, limited = guarded([goal] * 20)
    assert broken_joint_limits(targets, LIMITS, CHAIN, PERIOD_S) == [] and limit in limited
    assert targets[:, joint].max() == pytest.approx(goal[joint], abs=1e-9) == targets[-1, joint]


def test_an_arm_that_starts_outside_the_box_may_only_come_in():
    limits = replace(LIMITS, workspace_max_m=(0.8, 0.5, hand_poses(CHAIN, START[None, :7])[0, 2] - 0.015))
    heights = [
        hand_poses(CHAIN, guarded([START + np.eye(8)[3] * way] * 20, limits=limits)[0][:, :7])[:, 2]
        for way in (0.3, -0.3)
    ]
    assert max(heights[0].max(), heights[1].max()) <= heights[0][0] + 1e-12
    assert heights[1][-1] < limits.workspace_max_m[2] - 0.05


def hostile_chunk(rng, here, velocities):
    kind, steps = rng.integers(8), np.arange(1, 16)[:, None]
    if velocities:
        chunk = rng.normal(size=(15 if kind < 3 else 1, 8)) * 10 ** rng.uniform(-2, 3) + 0 * steps
    elif kind < 2:  # Jumps all over the joints' range, and beyond it.
        chunk = rng.uniform(np.r_[JOINT_MIN_RAD, 0] - 1, np.r_[JOINT_MAX_RAD, 1] + 1, (15, 8))
    elif kind < 4:  # Full speed into the ends of the range.
        chunk = np.where(rng.random(8) < 0.5, np.r_[JOINT_MIN_RAD, 0], np.r_[JOINT_MAX_RAD, 1]) + 0 * steps
    elif kind < 6:  # A straight line, at anything from a crawl to many times the limit.
        chunk = here + steps * rng.normal(size=8) * 10 ** rng.uniform(-4, -1.3)
    else:  # A shake.
        chunk = here + (-1) ** steps * rng.normal(size=8) * 10 ** rng.uniform(-3, -0.5)
    if kind == 7:
        chunk[rng.integers(15), rng.integers(7)] = rng.choice([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45])
    return chunk.astype(np.float32)


SMALL_BOX = {"workspace_min_m": (0.25, -0.06, 0.42), "workspace_max_m": (0.37, 0.06, 0.54), "speed_m_s": 1.0}


@pytest.mark.parametrize("chunks", [2_000, pytest.param(25_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("velocities", [False, True], ids=["positions", "velocities"])
@pytest.mark.parametrize(
    ("limits", "period_s"),
    [(LIMITS, PERIOD_S), (replace(LIMITS, joint_speed_rad_s=2, rotation_rad_s=2.5, **SMALL_BOX), 0.02)],
    ids=["default", "fast in a small box"],
)
def test_no_limit_breaks_under_hostile_chunks(limits, period_s, velocities, chunks):
    """The slow cases add up to 100,000. As at a splice, a few actions of each play, from anywhere in it."""
    contract = Contract(image_size=(8, 8), horizon=15, action=DROID.action if velocities else PARTS)
    rng, guard, (joints, _) = np.random.default_rng(chunks), Guard(BODY, limits, period_s), contract.action
    motion, targets, refused = guard.at_rest(START), [START, START], 0
    for _ in range(chunks):
        chunk = hostile_chunk(rng, motion.target, velocities)
        if guard.chunk_fault(chunk, contract):
            refused += 1
            motion = guard.brake(motion)
            targets.append(motion.target)
            continue
        for action in (chunk if rng.random() < 0.05 else chunk[rng.integers(15), None]).astype(float):
            wanted = joints.target(action[:7], motion.target[:7], motion.goal[:7], period_s)
            motion = guard.follow(motion, np.r_[wanted, action[7]]).motion
            targets.append(motion.target)
    assert broken_joint_limits(targets, limits, CHAIN, period_s) == []
    assert 0.04 < refused / chunks < 0.15
    hands = hand_poses(CHAIN, np.array(targets)[:, :7])[:, :3]
    assert limits.outside_workspace_m(hands).max() > -0.001, "the chunks never reached a wall, so they tested little"


def joint_rig(plan, action=DROID.action, **options):
    rig = Rig(
        Scripted(plan, state=PARTS, action=action, rate_hz=15, horizon=15), body=BODY, **{"limits": LIMITS} | options
    )
    rig.arm.state = START.copy()
    rig.arm.send = lambda target: (rig.arm.sent.append(target), setattr(rig.arm, "state", target))
    return rig


def test_velocities_are_in_radians_a_second_however_the_arm_lags():
    rig = joint_rig(lambda _: np.tile([0.2, 0, 0, 0, 0, 0, -0.3, 1], (15, 1)), policy_s=0.2)
    rig.arm.send = lambda target: (rig.arm.sent.append(target), setattr(rig.arm, "state", (rig.arm.state + target) / 2))
    rig.run(60)
    np.testing.assert_allclose((rig.arm.sent[-1] - rig.arm.sent[-16]), [0.2, 0, 0, 0, 0, 0, -0.3, 0], atol=1e-6)
    assert rig.arm.sent[-1][7] == 1


def test_velocities_into_the_floor_slide_along_it_and_leave_it_at_once():
    velocity = np.array([0.1, 0.3, 0, 0, 0, 0.3, 0, 0])
    limits = replace(LIMITS, workspace_min_m=(0.2, -0.5, 0.45))
    rig = joint_rig(lambda _: np.tile(velocity, (15, 1)), limits=limits)
    rig.run(75)
    assert hand_poses(CHAIN, np.array(rig.arm.sent)[-10:, :7])[:, 2] == pytest.approx(0.45, abs=0.003)
    assert rig.arm.sent[-1][0] > 0.4
    velocity *= -1
    rig.run(30)
    assert hand_poses(CHAIN, rig.arm.sent[-1][None, :7])[0, 2] > 0.47
    assert broken_joint_limits(rig.arm.sent, limits, CHAIN, PERIOD_S) == []


def test_a_goal_far_beyond_the_box_does_not_stall_its_chunk():
    goal = START + np.array([0, 0.9, 0, 0, 0, 0, 0, 1])
    rig = joint_rig(lambda _: np.tile(goal, (15, 1)), PARTS, limits=replace(LIMITS, workspace_min_m=(0.2, -0.5, 0.4)))
    rig.run(60)
    assert len(rig.policy.requests) > 2 and rig.arm.sent[-1][7] == 1 and not rig.events("notice")


@pytest.mark.parametrize(
    ("moved", "cause"),
    [
        ((6, 0.4), "joint 7 is 23° from its target"),
        ((0, 0.2), "61 mm from its target"),
        ((5, 2.3), "joint 6 is 7° outside"),
    ],
)
def test_an_arm_that_is_not_where_it_should_be_latches(moved, cause):
    rig = joint_rig(lambda _: np.zeros((15, 8)))
    rig.run(5)
    rig.arm.state = START + np.eye(8)[moved[0]] * moved[1]
    assert cause in rig.run()[0].reason


def test_degrees_that_are_taken_for_radians_latch():
    rig = joint_rig(lambda state: np.tile(np.degrees(state), (15, 1)), PARTS)
    assert "check its units" in rig.run(5)[-1].reason


def test_hardware_must_say_the_range_of_its_joints():
    check_limits(Limits(), RobotInfo("the arm", True, Limits(), body=BODY))
    for limits, simulated in ((Limits(), False), (Limits(joint_min_rad=(0,), joint_max_rad=(1,)), True)):
        with pytest.raises(InputError, match="Set joint_min_rad and joint_max_rad"):
            check_limits(limits, RobotInfo("the arm", simulated, limits, body=BODY))
