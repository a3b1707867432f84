"""A chunk that the guard limits plays more slowly as a whole, and a policy's own pace is kept."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.libero_mem import CHECKOUT, needs_checkout
from support.rig import GO, START, Rig, Scripted, along_y
from support.runs import broken_limits
from twoam.spec import Contract
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.rules import Pacing

DROP_Y = START[1] + 0.3


def carry_and_open(state):
    """In closed loop: on to the drop at 30 cm in 0.8 s, two steps of rest, and then open."""
    actions = np.tile(state.astype(float), (16, 1))
    actions[:, 1] = np.minimum(state[1] + 0.01875 * np.arange(1, 17), DROP_Y)
    actions[:, 7] = (state[7] > 0.5) & (np.cumsum(actions[:, 1] == DROP_Y) <= 2)
    return actions


def grip_events(targets):
    targets = np.array(targets)
    return targets[1:][np.diff(targets[:, 7] > 0.5)]


@pytest.mark.parametrize("latency_s", [0, 0.15, 0.4, 0.6])
@pytest.mark.parametrize("speed_m_s", [0.02, 0.05, 0.25, 0.35, 1])
@pytest.mark.parametrize("gain", [1, 0.6])
def test_the_gripper_opens_once_where_the_chunk_put_it_at_any_limit(speed_m_s, latency_s, gain):
    rig = Rig(Scripted(carry_and_open), policy_s=latency_s, gain=gain, limits=Limits(speed_m_s=speed_m_s))
    rig.arm.state[7] = 1
    rig.run(round(6 / speed_m_s * 1.1) + 80)
    (opened,) = grip_events(rig.arm.sent)
    assert abs(opened[1] - DROP_Y) < 0.001
    assert broken_limits(rig.arm.sent, rig.rules.limits) == [] and not rig.events("fault")
    assert not rig.events("notice"), "a slow chunk is replaced before it grows stale"


@pytest.mark.parametrize("closed_for", [10, 16], ids=["opens later", "never opens"])
def test_a_chunk_from_before_the_gripper_opened_does_not_close_it_again(closed_for):
    def plan(state):
        actions = along_y(state)
        actions[:, 7] = (state[7] > 0.5) & (np.arange(16) < (closed_for if len(rig.policy.requests) > 1 else 10))
        return actions

    rig = Rig(Scripted(plan), policy_s=0.3)
    rig.arm.state[7] = 1
    rig.run(60)
    assert len(grip_events(rig.arm.sent)) == 1


def test_a_chunk_that_was_slowed_only_at_first_is_replaced_in_time():
    def plan(state):
        return state + np.eye(8)[1] * (0.1 + 0.001 * np.arange(16)[:, None])

    rig = Rig(Scripted(plan), policy_s=0.3, limits=Limits(speed_m_s=0.055))
    assert not any(output.starved for output in rig.run(200)) and not rig.events("notice")


def play(path, limits):
    """`path` as one chunk, to its end."""
    policy = Scripted(lambda _: path, horizon=len(path))
    rig = Rig(policy, limits=limits, pacing=Pacing(lockstep=True), has_agent=False)
    rig.arm.state, rig.override = path[0].copy(), GO  # An Agent's command would expire.
    while len(policy.requests) < 2:
        rig.run()
    return np.array(rig.arm.sent)


def distances_to(path, points):
    starts, ways = path[:-1, None], np.diff(path, axis=0)[:, None]
    along = (((points - starts) * ways).sum(-1) / (ways**2).sum(-1).clip(min=1e-18)).clip(0, 1)
    return np.linalg.norm(starts + along[..., None] * ways - points, axis=-1).min(axis=0)


@pytest.mark.parametrize(("speed_m_s", "within_m"), [(0.05, 0.005), (0.25, 0.02)])
def test_a_path_that_is_too_fast_keeps_its_shape(speed_m_s, within_m):
    """Corners are cut by less than the distance that braking for them would take."""
    corners = np.array([[0.4, 0, 0.1], [0.4, 0, 0.3], [0.6, 0.2, 0.3], [0.6, 0.2, 0.1], [0.6, 0.2, 0.3]])
    xyz = np.column_stack([np.interp(np.arange(33) / 8, range(5), axis) for axis in corners.T])
    path = np.hstack([xyz, np.tile(START[3:], (33, 1))])
    targets = play(path, Limits(speed_m_s=speed_m_s, chunk_age_s=100))
    assert distances_to(xyz, targets[:, :3]).max() < within_m
    assert distances_to(targets[:, :3], corners[:-1]).max() < within_m
    assert len(targets) * 0.05 < 1.25 * 0.883 / speed_m_s


def test_a_turn_holds_the_grasp_back_too():
    turned = Rotation.from_rotvec([0, 0, 1.5]) * Rotation.from_quat(START[3:7])
    path = np.array([START, np.r_[START[:3], turned.as_quat(), 1]])
    (closed,) = grip_events(play(path, Limits(chunk_age_s=100)))
    assert (Rotation.from_quat(closed[3:7]) * turned.inv()).magnitude() < 0.002


@needs_checkout
@pytest.mark.parametrize("speed_m_s", [0.05, 0.25])
def test_human_demonstrations_grip_where_the_human_did(speed_m_s):
    demos, events = np.load(CHECKOUT / "t10_human_demos.npz"), 0
    for name in [key.removesuffix("/actions") for key in demos if key.endswith("/actions")][:8]:
        closed = demos[f"{name}/actions"][:, 6] > 0
        xyz = demos[f"{name}/eef_pos"][: len(closed)] - [-0.66, 0, 0.89]
        path = np.column_stack([xyz, np.tile(START[3:7], (len(xyz), 1)), closed])
        found = grip_events(play(path, Limits(speed_m_s=speed_m_s, chunk_age_s=1000)))
        np.testing.assert_allclose(found[:, :3], grip_events(path)[:, :3], atol=0.001)
        events += len(found)
    assert events >= 16


def numbered(state):
    """Each action's place in its chunk is written in the gripper, too small to move it."""
    return np.column_stack([along_y(state, 0.001)[:, :7], np.arange(16) / 1000])


@pytest.mark.parametrize("lockstep", [True, False])
def test_no_more_actions_play_than_a_checkpoint_says_while_the_policy_keeps_up(lockstep):
    rig = Rig(Scripted(numbered, executed=6), policy_s=0 if lockstep else 0.1, pacing=Pacing(lockstep=lockstep))
    outputs = [output for output in rig.run(200) if output.wanted is not None]
    assert len(outputs) > 100 and 4 <= max(round(1000 * output.wanted[7]) for output in outputs) <= 5


def test_the_rest_of_a_chunk_covers_for_a_late_one():
    rig = Rig(Scripted(numbered, executed=4), policy_s=0.35)
    assert not any(output.starved for output in rig.run(200))


@pytest.mark.parametrize(("rate_hz", "horizon"), [(5, 16), (15, 50), (50, 50)])
def test_default_limits_suit_any_rate_and_chunk(rate_hz, horizon):
    def plan(state):
        return state + np.arange(1, horizon + 1)[:, None] * np.eye(8)[1] * 0.02 / rate_hz

    limits = Limits().for_policy(Contract(image_size=(8, 8), rate_hz=rate_hz, horizon=horizon))
    rig = Rig(Scripted(plan, rate_hz=rate_hz, horizon=horizon), policy_s=0.2, limits=limits)
    rig.loop.tick(), rig.clock.wait(0.02)  # Ticks jitter.
    outputs = rig.run(10 * rate_hz)
    assert {output.mode for output in outputs[rate_hz:]} == {"moving"} and not rig.events("notice")
    assert limits.tick_gap_s <= 1 / rate_hz + 0.18 + 1e-9
