"""Chunk-rate timing, on a simulated clock."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.rig import START, Rig, Says, Scripted, along_y
from support.runs import broken_limits
from twoam import Command
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS
from twoam.wire import RemoteError, Unreachable
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.rules import Pacing

LOOSE = Limits(
    speed_m_s=50,
    acceleration_m_s2=5000,
    rotation_rad_s=500,
    rotation_rad_s2=5e4,
    tracking_error_m=1,
    tracking_error_rad=4,
)
LATENCIES_S = [0, 0.02, 0.1, 0.25, 0.39, 0.4, 0.45, 0.6, 0.8, 1.2, 1.6]


def played(outputs):
    return np.array([output.wanted for output in outputs if output.wanted is not None])


@pytest.mark.parametrize("latency_s", LATENCIES_S)
def test_the_splice_neither_skips_nor_repeats_an_action(latency_s):
    """A policy that steps 2 mm on from where it sees the arm. Blending is off, so it can hide nothing."""
    rig = Rig(Scripted(lambda s: along_y(s, 0.002)), policy_s=latency_s, limits=LOOSE, pacing=Pacing(blend_ticks=0))
    outputs = rig.run(200)
    path = np.r_[START[1], played(outputs)[:, 1]]
    np.testing.assert_allclose(np.diff(path), 0.002, atol=1e-6)
    assert len(path) > 40
    assert any(output.starved for output in outputs) == (latency_s > 0.4)


@pytest.mark.parametrize("latency_s", LATENCIES_S)
@pytest.mark.parametrize("agent_s", [0, 2])
def test_seams_stay_bounded_with_a_lagging_arm(latency_s, agent_s):
    """The arm trails its target by 7 mm, so each chunk starts that far behind the one before."""
    rig = Rig(policy_s=latency_s, agent_s=agent_s, gain=0.3)
    outputs = rig.run(240)
    steps_m = np.diff(played(outputs)[:, 1])
    assert 0 < steps_m.min() < 0.0029 and steps_m.max() < 0.0045
    assert broken_limits([START, *rig.arm.sent], rig.rules.limits) == []
    assert len(rig.arm.sent) == 240
    np.testing.assert_allclose([record.inputs.now_s for record in rig.records], np.arange(240) * 0.05, atol=1e-6)


def test_jittery_inference_inside_half_a_chunk_starves_nothing():
    rng = np.random.default_rng(0)
    rig = Rig(Scripted(lambda s: along_y(s, 0.0002)), policy_s=lambda: rng.uniform(0.2, 0.4))
    assert not any(output.starved for output in rig.run(1500))


def test_the_request_goes_early_by_the_measured_latency_and_no_earlier():
    asked = {}
    for latency_s in (0.05, 0.25):
        ticks = [output.tick for output in Rig(policy_s=latency_s).run(120) if output.ask_policy]
        asked[latency_s] = set(np.diff(ticks[1:]))
    assert asked == {0.05: {13}, 0.25: {9}}


@pytest.mark.parametrize("closes", [False, True])
def test_a_seam_is_blended_by_slerp_unless_that_would_move_a_grasp(closes):
    chunks = iter(range(99))

    def plan(_):
        index = next(chunks)
        turn = Rotation.from_rotvec([0, 0, 0.5 * index]) * Rotation.from_quat(START[3:7])
        grip = index % 2 * (1 if closes else 0.05)
        return np.tile(np.r_[START[0] + 0.01 * index, START[1:3], (-1) ** index * turn.as_quat(), grip], (16, 1))

    actions = played(Rig(Scripted(plan), policy_s=0.1, limits=LOOSE).run(26))
    seam = int(np.argmax(actions[:, 7] > 0))
    blend = actions[seam - 1 : seam + 5]
    angles = (Rotation.from_quat(blend[:, 3:7]) * Rotation.from_quat(START[3:7]).inv()).as_rotvec()[:, 2]
    shares = np.array([0, 1, 1, 1, 1, 1]) if closes else np.linspace(0, 1, 6)
    np.testing.assert_allclose(blend[:, 0] - START[0], 0.01 * shares, atol=1e-6)
    np.testing.assert_allclose(angles, 0.5 * shares, atol=1e-6)
    assert len(set(blend[1:, 7])) == 1  # The gripper is never blended.


def test_a_starved_arm_brakes_holds_and_carries_on():
    latencies = iter([0, 1.5, 0, 0, 0, 0])
    rig = Rig(Scripted(lambda s: along_y(s, 0.003)), policy_s=lambda: next(latencies))
    outputs = rig.run(60)
    starved = [output for output in outputs if output.starved]
    assert len(starved) > 20 and {(o.mode, o.reason) for o in starved} == {
        ("waiting", "waiting for the policy's chunk")
    }
    np.testing.assert_array_equal(starved[1].target, starved[-1].target)
    assert outputs[-1].mode == "moving"


def test_a_chunk_older_than_its_limit_never_plays():
    rig = Rig(policy_s=2.6)
    assert len(played(rig.run(150))) == 0 and "chunk_age_s" in rig.events("notice")[0]
    assert len(played(Rig(policy_s=2.2).run(70))) == 7  # From 2.2 s to 2.5 s after its observation.
    outputs = Rig(policy_s=2.0).run(100)
    assert outputs[49].ask_policy and outputs[52].starved and outputs[89].mode == "moving"  # Its successor is kept.


def test_a_new_subtask_is_asked_for_at_once_and_a_shifted_point_is_not():
    rig = Rig(agent=Says(Command("go", grasp=(1, 1))), policy_s=0.05)
    rig.run(3)
    rig.agent.fields["command"] = Command("go", grasp=(2, 2))
    assert not any(output.ask_policy for output in rig.run(10))
    rig.run(10)
    rig.agent.fields["command"] = Command("turn")
    first = next(output for output in rig.run(10) if output.command.subtask == "turn")
    assert first.ask_policy.command == Command("turn")


def test_a_delta_counts_from_the_pose_measured_on_its_own_tick():
    policy = Scripted(lambda _: np.tile([0, 0.1, 0, 0, 0, 0, 0], (16, 1)), action=BINARY_DELTAS, simulator_only=True)
    rig = Rig(policy, gain=0.5, limits=LOOSE)
    rig.run(40)
    moving = [record for record in rig.records if record.outputs.wanted is not None]
    offsets = [record.outputs.target[:3] - record.inputs.state[:3] for record in moving]
    np.testing.assert_allclose(offsets, [[0, 0.005, 0]] * 38, atol=1e-6)
    assert moving[0].outputs.target[7] == 1  # StarVLA's 0 means closed.


@pytest.mark.parametrize(("error", "then"), [(Unreachable, "moving"), (InputError, "moving"), (RemoteError, "fault")])
def test_a_failing_policy_stops_the_arm_at_once_and_only_a_broken_one_latches(error, then):
    def fail(_):
        raise error("the cause")

    rig = Rig(policy_s=0.2)
    rig.run(8)
    rig.policy.plan = fail
    rig.run(40)
    failed = next(index for index, record in enumerate(rig.records) if record.inputs.failures)
    assert {record.outputs.reason for record in rig.records[failed:]} == {"the policy failed: the cause"}
    assert len(rig.policy.requests) <= 6
    rig.policy.plan = along_y
    assert rig.run(14)[-1].mode == then
