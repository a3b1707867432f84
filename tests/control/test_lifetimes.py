"""How long the arm follows an Agent that is slow or hung, through the loop on a simulated clock."""

import pytest

from support.rig import GO, PERIOD_S, Rig, Says, Scripted, along_y
from twoam import Command
from twoam.errors import TwoamError
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.steering import MAX_QUEUED_ROUNDS

NEVER_S = 1e6


def slow_rig(rounds_s, agent=None, **rules):
    """The Agent's rounds take these times, and then it hangs."""
    left = iter(rounds_s)
    return Rig(Scripted(lambda state: along_y(state, 0)), agent, agent_s=lambda: next(left, NEVER_S), **rules)


def commanded_s(rig, seconds):
    """When a command was first and last in force, which it must have been throughout."""
    ticks = [output.tick for output in rig.run(round(seconds / PERIOD_S)) if output.command]
    assert ticks == list(range(ticks[0], ticks[-1] + 1))
    return pytest.approx((ticks[0] * PERIOD_S, ticks[-1] * PERIOD_S), abs=1.5 * PERIOD_S)


@pytest.mark.parametrize(("round_s", "silence_s"), [(1, 6), (5, 10), (10, 15), (30, 15)])
def test_a_slow_agent_is_followed_and_holds_the_arm_within_15_s_of_hanging(round_s, silence_s):
    rounds = 2 if round_s < silence_s else 1
    last_answer_s = rounds * round_s
    assert commanded_s(slow_rig([round_s] * rounds), last_answer_s + 16) == (round_s, last_answer_s + silence_s)


def test_failing_rounds_do_not_prolong_a_command():
    rig = slow_rig([10, 3, 3, 3, 3, 3])
    rig.run()
    rig.agent.error = TwoamError("the VLM did not answer")
    assert commanded_s(rig, 30) == (10, 25)


@pytest.mark.parametrize(("round_s", "ttl_s", "limit"), [(6, 5, "5 s"), (61, None, "60 s")])
def test_a_command_that_expires_on_its_way_is_never_followed_and_the_reason_says_so(round_s, ttl_s, limit):
    rig = slow_rig([round_s], Says(ttl_s=ttl_s))
    assert f"a round takes over {limit}" in rig.run(20 * round_s + 5)[-1].reason
    assert not rig.policy.requests


def test_version_1_keeps_its_5_s_from_the_frame():
    assert commanded_s(slow_rig([2], version=1), 8) == (2, 5)


@pytest.mark.parametrize("interruption", ["hold", "home", "override"])
def test_no_command_from_before_the_operator_stepped_in_is_followed_after(interruption):
    rig = slow_rig([4, 4, 4])
    assert rig.run(90)[-1].command == GO  # And the second round is in flight.
    rig.agent.fields["command"] = fresh = Command("what the scene needs now")
    rig.override = Command("nudge") if interruption == "override" else None
    rig.run(5, press=[] if rig.override else [interruption])
    rig.override = None
    commands = [output.command for output in rig.run(160, press=["resume"])]
    assert set(commands) == {None, fresh}


def test_a_hung_agent_is_queued_a_bounded_number_of_the_operators_moves():
    rig = slow_rig([], limits=Limits(tracking_error_m=1))
    rig.override = GO
    rig.arm.send = lambda _: None
    for _ in range(MAX_QUEUED_ROUNDS):
        for height_m, closure in [(0.265, 1), (0.335, 1), (0.33, 1), (0.3, 0)]:
            rig.arm.state[[2, 7]] = height_m, closure
            rig.run()
        rig.run(2)
    assert rig.loop.state.fault is None and len(rig.agent.views) == 1 + MAX_QUEUED_ROUNDS
