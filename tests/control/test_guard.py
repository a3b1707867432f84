import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.rig import START, Rig, Scripted, along_y
from support.runs import broken_limits
from twoam.embodiment import Joints, Numbers
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS
from twoam.spec import Contract
from twoam_runtime.control.guard import Guard
from twoam_runtime.control.limits import Limits
from twoam_runtime.robots import RobotInfo
from twoam_runtime.robots.fit import check_fit

LIMITS, CONTRACT = Limits(), Contract(image_size=(32, 32))
MIDDLE = np.array([0.5, 0, 0.35, 1, 0, 0, 0, 0.0])


def guarded(path, start=MIDDLE, limits=LIMITS):
    guard = Guard(Body(), limits, 0.05)
    motion, targets, limited = guard.at_rest(start), [start, start], set()
    for wanted in path:
        motion, names, _ = guard.follow(motion, np.asarray(wanted, float))
        targets.append(motion.target)
        limited.update(names)
    return np.array(targets), limited


def test_a_path_inside_the_limits_passes_unchanged():
    t = np.arange(1, 200)[:, None] * 0.05
    turns = Rotation.from_rotvec((1 - np.cos(2 * t)) * [0.1, 0, 0.45]) * Rotation.from_quat(MIDDLE[3:7])
    path = np.hstack([MIDDLE[:3] + 0.1 * (1 - np.cos(2 * t)) * [1, 0.5, 0], turns.as_quat(), t > 3])
    targets, limited = guarded(path)
    assert not limited
    np.testing.assert_allclose(targets[2:, [0, 1, 2, 7]], path[:, [0, 1, 2, 7]], atol=1e-12)
    assert (Rotation.from_quat(targets[2:, 3:7]) * turns.inv()).magnitude().max() < 1e-9


def test_a_distant_first_target_is_approached_within_limits_and_not_overshot():
    goal = MIDDLE + np.eye(8)[1] * 0.3
    targets, limited = guarded([goal] * 32)
    assert broken_limits(targets, LIMITS) == []
    assert limited == {"speed", "acceleration"}
    assert targets[:, 1].max() == pytest.approx(0.3, abs=1e-9) == targets[-1, 1]


def test_q_and_minus_q_are_one_orientation_and_a_turn_goes_the_short_way():
    assert guarded([MIDDLE * [1, 1, 1, -1, -1, -1, -1, 1]])[1] == set()
    start, goal = (np.r_[MIDDLE[:3], Rotation.from_rotvec([0, 0, angle]).as_quat(), 0] for angle in (3.1, -3.1))
    targets, _ = guarded([goal] * 5, start)
    turned = (Rotation.from_quat(targets[:, 3:7]) * Rotation.from_quat(start[3:7]).inv()).magnitude()
    assert turned.max() == pytest.approx(2 * np.pi - 6.2) == turned[-1]


def test_a_path_through_a_wall_slides_along_it():
    path = [MIDDLE + np.r_[0, 0.004 * k, -0.01 * k, [0] * 5] for k in range(80)]
    targets, limited = guarded(path)
    assert broken_limits(targets, LIMITS) == [] and "workspace" in limited
    np.testing.assert_allclose(targets[-1, :3], [0.5, path[-1][1], 0], atol=1e-6)


def test_an_arm_armed_just_outside_the_box_comes_in_gently():
    start = np.r_[0.5, 0, -0.015, MIDDLE[3:]]
    targets, _ = guarded([start - np.eye(8)[2]] * 10, start)
    assert broken_limits(targets, LIMITS) == ["workspace"]
    assert (np.diff(targets[:, 2]) >= 0).all() and targets[-1, 2] == pytest.approx(0, abs=1e-12)


def hostile_chunk(rng, here, limits):
    low, high = np.array(limits.workspace_min_m), np.array(limits.workspace_max_m)
    chunk = rng.normal(size=(16, 8))
    chunk[:, 3:7] *= rng.uniform(0.96, 1.04, (16, 1)) / np.linalg.norm(chunk[:, 3:7], axis=1, keepdims=True)
    kind, steps = rng.integers(10), np.arange(1, 17)[:, None]
    if kind < 2:  # Jumps all over the box, and beyond it.
        chunk[:, :3] = rng.uniform(low - 0.9, high + 0.9, (16, 3))
    elif kind < 4:  # Full speed into a corner.
        chunk[:, :3] = np.where(rng.random(3) < 0.5, low, high) + rng.normal(0, 0.01, 3)
    elif kind < 6:  # A straight line, at anything from a crawl to many times the limit.
        chunk[:, :3] = here + steps * rng.normal(size=3) * 10 ** rng.uniform(-5, -1.7)
    else:  # A shake.
        chunk[:, :3] = here + (-1) ** steps * rng.normal(size=3) * 10 ** rng.uniform(-4, -1)
    if kind == 8:
        chunk[rng.integers(16), rng.integers(8)] = rng.choice([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45])
    if kind == 9:
        chunk[rng.integers(16), 3:7] *= rng.choice([0, 0.5, 1e20])
    return chunk.astype(np.float32)


@pytest.mark.parametrize(
    "limits",
    [LIMITS, Limits(workspace_min_m=(0.45, -0.05, 0.3), workspace_max_m=(0.55, 0.05, 0.4), speed_m_s=1.0)],
    ids=["default", "fast in a small box"],
)
def test_no_limit_breaks_under_100_000_hostile_chunks(limits):
    """Half of them for each set of limits. As at a splice, a few actions of each play, from anywhere in it."""
    guard = Guard(Body(), limits, 0.05)
    rng, motion, targets, refused = np.random.default_rng(6), guard.at_rest(MIDDLE), [MIDDLE, MIDDLE], 0
    for _ in range(50_000):
        chunk = hostile_chunk(rng, motion.target[:3], limits)
        if guard.chunk_fault(chunk, CONTRACT):
            refused += 1
            motion = guard.brake(motion)
            targets.append(motion.target)
            continue
        for action in chunk if rng.random() < 0.03 else chunk[rng.integers(16), None]:
            motion = guard.follow(motion, action.astype(float)).motion
            targets.append(motion.target)
    assert broken_limits(targets, limits) == []
    assert 5_000 < refused < 10_000
    reached = np.array(targets)[:, :3]
    assert min((reached - limits.workspace_min_m).min(), (limits.workspace_max_m - reached).min()) < 1e-6


@pytest.mark.parametrize("chunks", [500, pytest.param(100_000, marks=pytest.mark.slow)])
def test_no_limit_breaks_when_hostile_chunks_go_through_the_whole_loop(chunks):
    rng = np.random.default_rng(7)
    policy = Scripted(lambda state: hostile_chunk(rng, state[:3], LIMITS))
    rig, faults, run = Rig(policy, policy_s=lambda: rng.uniform(0, 0.6)), 0, [START, START]
    while chunks > 0:
        (outputs,) = rig.run()
        run.append(outputs.target)
        chunks -= outputs.ask_policy is not None
        if outputs.mode == "fault":
            assert outputs.target is None and "the policy sent" in outputs.reason
            assert broken_limits(run[:-1], LIMITS) == []
            rig.run(press=["reset"])
            faults, run = faults + 1, [rig.arm.state] * 2
            for history in (rig.records, rig.arm.sent, rig.agent.views, policy.requests):
                history.clear()
    assert broken_limits(run, LIMITS) == [] and faults > 20


def spoiled(index, value):
    def plan(state):
        chunk = along_y(state)
        chunk[index] = value
        return chunk

    return plan


@pytest.mark.parametrize(
    ("plan", "cause"),
    [
        (spoiled((15, 0), np.nan), "NaN"),
        (spoiled((3, slice(3, 7)), 0), "unit quaternions"),
        (spoiled((0, 0), 500), "frame and units"),
        (lambda state: along_y(state)[:, :7], "shape (16, 7)"),
    ],
)
def test_a_faulty_chunk_never_reaches_the_arm_and_latches(plan, cause):
    rig = Rig(Scripted(plan))
    rig.run(5)
    rig.policy.plan = along_y
    last = rig.run(40, press=["resume"])[-1]
    assert last.mode == "fault" and cause in last.reason
    assert rig.arm.calls == ["stop"]
    np.testing.assert_array_equal(rig.arm.state, START)


@pytest.mark.parametrize(
    ("contract", "simulated", "cause"),
    [
        ({"weights": "starter"}, False, "starter weights may not drive hardware"),
        ({"weights": "random"}, False, "random weights"),
        ({"action": BINARY_DELTAS, "simulator_only": True}, False, "simulator's controller"),
        ({"action": (Numbers(count=8),)}, True, "drives no robot"),
        ({"action": (Joints(count=7),)}, True, "gives 7 joints, but the arm takes a pose, a gripper"),
        ({"state": (Joints(count=7),)}, True, "state has 7 joints"),
        ({"rate_hz": 10.0}, True, "10 Hz"),
        ({"frame": "world"}, True, "`world`"),
    ],
)
def test_an_unfit_policy_is_refused(contract, simulated, cause):
    with pytest.raises(InputError, match=cause):
        check_fit(Contract(image_size=(32, 32), **contract), RobotInfo("the arm", simulated, LIMITS))
