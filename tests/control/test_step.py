"""Commands, holds, faults and the operator, through the loop on a simulated clock."""

import copy
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from support.rig import GO, START, Rig, Says, Scripted, along_y
from twoam import Command
from twoam.errors import TwoamError
from twoam.steering import Count, Decision
from twoam.wire import Unreachable
from twoam_runtime import control
from twoam_runtime.control.rules import Pacing
from twoam_runtime.recording.format import Step, encode_step
from twoam_runtime.workers import ThreadWorker

POINTED = Command("go", grasp=(100, 200), move=(300, 400))


def moving_rig(**options):
    rig = Rig(Scripted(lambda state: along_y(state, 0.0125)), **options)
    assert rig.run(16)[-1].mode == "moving"
    assert rig.arm.sent[-1][1] - rig.arm.sent[-2][1] == pytest.approx(0.0125, abs=1e-4)  # The speed limit.
    return rig


def test_the_step_is_pure():
    ticks = []
    rig = Rig(policy_s=0.2, gain=0.5, watchers=[lambda tick: ticks.append((copy.deepcopy(tick.after), tick))])
    rig.run(60)
    for snapshot, tick in reversed(ticks):
        state, outputs = control.step(rig.rules, tick.before, tick.record.inputs)
        again = type(tick.record)(inputs=tick.record.inputs, outputs=outputs)
        first = type(tick.record)(inputs=tick.record.inputs, outputs=tick.record.outputs)
        assert encode_step(Step(again, state=state)) == encode_step(Step(first, state=snapshot))


def test_a_5_s_vlm_delay_changes_no_control_tick():
    quick, slow = Rig(agent=Says(ttl_s=12)), Rig(agent=Says(ttl_s=12), agent_s=iter([0, 5, 5, 5]).__next__)
    quick.run(280), slow.run(280)
    assert len(quick.agent.views) > 30 and len(slow.agent.views) == 4
    assert [r.inputs.now_s for r in quick.records] == [r.inputs.now_s for r in slow.records]
    np.testing.assert_array_equal(quick.arm.sent, slow.arm.sent)


def test_a_stale_move_hint_is_dropped_alone_and_an_expired_command_holds():
    rig = Rig(agent=Says(POINTED, ttl_s=3, move_ttl_s=1), agent_s=iter([0.5, 99]).__next__)
    commands = [output.command for output in rig.run(80)]
    assert commands == [None] * 10 + [POINTED] * 11 + [Command("go", grasp=(100, 200))] * 40 + [None] * 19
    assert rig.records[-1].outputs.reason == "the Agent's command expired"
    np.testing.assert_array_equal(rig.arm.sent[62], rig.arm.sent[-1])


def test_the_guard_caps_a_commands_lifetime():
    rig = Rig(Scripted(lambda s: along_y(s, 0)), Says(ttl_s=60), agent_s=iter([0, 99]).__next__)
    assert rig.run(2)[-1].command == GO
    assert [output.mode for output in rig.run(301)[-2:]] == ["moving", "waiting"]  # 15 s after it came.


def test_a_command_that_is_only_a_move_hint_expires_with_it():
    rig = Rig(agent=Says(Command(move=(1, 2)), move_ttl_s=0.5), agent_s=iter([0, 99]).__next__)
    assert rig.run(12)[-1].reason == "the Agent's command expired"


def test_done_holds_for_good_and_the_operator_can_still_overrule():
    rig = moving_rig()
    rig.agent.fields = {"done": True}
    assert rig.run(400)[-1].mode == "done" and len(rig.agent.views) == 3
    np.testing.assert_array_equal(rig.arm.sent[22], rig.arm.sent[-1])
    rig.override = GO
    assert rig.run(3)[-1].mode == "moving"


def test_an_override_applies_at_once_and_ends_when_it_is_withdrawn():
    rig = Rig()
    rig.run(4)
    rig.override = POINTED
    assert rig.run(100)[0].ask_policy.command == POINTED == rig.records[-1].outputs.command
    rig.override = None
    assert any(output.ask_policy and output.ask_policy.command == GO for output in rig.run(2))


def test_a_chunk_in_flight_across_a_reset_is_dropped():
    rig = Rig(policy_s=0.5)
    rig.run(3)
    rig.policy.plan = lambda state: along_y(state, -0.001)
    rig.run(30, press=["reset"])
    assert (np.diff(np.array(rig.arm.sent)[:, 1]) <= 0).all() and rig.arm.state[1] < START[1]


@pytest.mark.parametrize("old", [{"command": GO}, {"command": None, "done": True}], ids=["a command", "done"])
def test_a_command_in_flight_across_a_reset_is_dropped(old):
    rig = Rig(agent=Says(**old), agent_s=0.5)
    rig.run(3)
    rig.agent.fields = {"command": Command("new")}
    outputs = rig.run(30, press=["reset"])
    assert {output.command for output in outputs} == {None, Command("new")}
    assert [view.episode for view in rig.agent.views[:2]] == ["run-1", "run-2"]


def test_a_decision_about_another_episode_is_dropped():
    rig = Rig()
    rig.agent.decide = lambda view: Decision("yesterday", view.frame, GO)
    assert "another episode" in rig.run(5)[-1].reason and not rig.policy.requests


@pytest.mark.parametrize(("takes_hints", "hints", "notices"), [(False, True, 1), (True, False, 0)])
def test_hints_are_dropped_with_a_notice_unless_that_was_asked_for(takes_hints, hints, notices):
    rig = Rig(Scripted(takes_hints=takes_hints), Says(POINTED), hints=hints)
    rig.run(40)
    assert {command for _, command, _ in rig.policy.requests} == {GO}
    assert rig.events("notice") == ["this policy takes language only, so hints are dropped"] * notices
    rig.override = Command(grasp=(1, 2))
    assert "only points" in rig.run()[0].reason


def freeze_camera(rig):
    rig.cameras[1].frozen_s = rig.clock.now() - 0.05


def freeze_state(rig):
    rig.arm.frozen_s = rig.clock.now() - 0.05


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (freeze_camera, "the wrist_view camera is stale"),
        (lambda rig: setattr(rig.cameras[1], "frozen_s", time.time()), "the wrist_view camera is stale"),
        (freeze_state, "the robot's state is stale"),
        (lambda rig: rig.outages.update(policy="the policy server was killed"), "the policy server was killed"),
        (lambda rig: rig.outages.update(agent="the Agent was killed"), "the Agent was killed"),
    ],
)
def test_a_stale_input_holds_the_arm_within_half_a_second_names_its_source_and_recovers(spoil, cause):
    rig = moving_rig()
    spoil(rig)
    outputs = rig.run(30)
    assert outputs[-1].mode == "waiting" and cause in outputs[-1].reason
    np.testing.assert_array_equal(outputs[7].target, outputs[-1].target)  # 0.4 s.
    rig.cameras[1].frozen_s = rig.arm.frozen_s = None
    rig.outages.clear()
    assert rig.run(4)[-1].mode == "moving"


def test_a_failing_agent_is_named_once_its_command_has_expired():
    rig = Rig(agent=Says(ttl_s=1))
    rig.run(2)
    rig.agent.error = TwoamError("the VLM answered 401")
    outputs = rig.run(60)
    assert outputs[15].mode == "moving" and outputs[-1].reason == "the Agent failed: the VLM answered 401"
    assert len(rig.agent.views) <= 5


def test_an_agent_that_cannot_be_reached_takes_its_command_with_it():
    rig = Rig()
    rig.run(2)
    rig.agent.error = Unreachable("it closed the connection")
    assert rig.run(8)[-1].reason == "the Agent failed: it closed the connection"


def shove(rig):
    rig.arm.state[2] = -0.03


def twist(rig):
    rig.arm.state[3:7] = [0, 1, 0, 0]


def blank(rig):
    rig.arm.state[3:7] = 0


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda rig: setattr(rig.arm, "fault", "cartesian_reflex"), "the robot stopped: cartesian_reflex"),
        (lambda rig: setattr(rig.arm, "gain", 0), "mm from its target"),
        (lambda rig: rig.clock.wait(0.3), "the control loop stalled for 0.35 s"),
        (shove, "30 mm outside the workspace"),
        (twist, "180° from its target"),
        (blank, "not unit quaternions"),
    ],
)
def test_a_real_fault_stops_the_arm_and_latches_until_reset_and_resume(spoil, cause):
    rig = moving_rig(start_held=False)
    spoil(rig)
    assert cause in rig.run(8)[-1].reason and rig.arm.calls == ["stop"]
    rig.arm.fault, rig.arm.gain, rig.arm.state, sent = None, 1, START.copy(), len(rig.arm.sent)
    assert rig.run(100, press=["resume", "home"])[-1].mode == "fault"
    assert len(rig.arm.sent) == sent and rig.arm.calls == ["stop"] and len(rig.events("fault")) == 1
    assert rig.run(5, press=["reset"])[-1].mode == "moving" and rig.arm.calls == ["stop", "recover"]
    np.testing.assert_array_equal(rig.arm.sent[sent], START)


def test_clearing_a_fault_keeps_the_episode_and_the_grip_and_leaves_hardware_held():
    rig = Rig(Scripted(lambda state: along_y(np.r_[state[:7], 1])), Says(count=Count(3, 5)), start_held=True)
    rig.run(20, press=["resume", "clear"])
    assert rig.events("notice") == ["there is no fault to clear"] and rig.arm.calls == []
    rig.arm.fault, rig.arm.state[7] = "cartesian_reflex", 0.25
    assert rig.run(3)[-1].mode == "fault"
    sent = len(rig.arm.sent)
    assert rig.run(50, press=["clear"])[-1].mode == "held"
    assert rig.arm.calls == ["stop", "recover"] and len(rig.arm.sent) == sent
    assert rig.loop.state.steering.count == Count(3, 5)
    outputs = rig.run(5, press=["resume"])
    assert (outputs[0].command, outputs[0].target[7], outputs[-1].mode) == (None, 1, "moving")
    assert {view.episode for view in rig.agent.views} == {"run-1"}


def test_a_fault_whose_cause_is_still_there_latches_again():
    rig = moving_rig()
    rig.arm.fault, rig.arm.recover = "the user stop is pressed", lambda: None
    rig.run(2)
    sent = len(rig.arm.sent)
    assert rig.run(5, press=["clear", "resume"])[-1].mode == "fault"
    assert len(rig.events("fault")) == 2 and len(rig.arm.sent) == sent


def hang(rig):
    rig.agent_s = 1e9


def keep_failing(rig):
    rig.agent.error = TwoamError("the VLM answered 500")


@pytest.mark.parametrize("spoil", [hang, keep_failing, lambda rig: rig.outages.update(agent="the Agent was killed")])
def test_in_lockstep_the_operator_is_obeyed_whatever_befalls_the_agent(spoil):
    rig = Rig(Scripted(lambda state: along_y(state, 1e-4)), agent_s=lambda: rig.agent_s, pacing=Pacing(lockstep=True))
    rig.agent_s = 0
    rig.run(10)
    spoil(rig)
    waiting = rig.run(11)[-1]
    assert (waiting.mode, waiting.paused) == ("waiting", True) and "the Agent" in waiting.reason
    rig.override, sent = POINTED, len(rig.arm.sent)
    rig.run(170)
    assert len(rig.arm.sent) - sent == 160 and rig.policy.requests[-1][1] == POINTED and not rig.events("fault")


def test_hardware_starts_held_and_is_held_again_after_a_reset():
    rig = Rig(start_held=True)
    assert rig.run(50)[-1].mode == "held" and not (rig.arm.sent or rig.agent.views or rig.policy.requests)
    assert rig.run(5, press=["resume"])[-1].mode == "moving"
    assert rig.run(50, press=["reset"])[-1].mode == "held" and len(rig.arm.sent) == 5


def test_hold_stops_at_once_and_resume_starts_from_the_measured_pose_with_the_same_grip():
    rig = Rig(Scripted(lambda state: along_y(np.r_[state[:7], 1])), start_held=True)
    rig.run(10, press=["resume"])
    assert rig.run(press=["hold"])[0].target is None and rig.arm.calls == ["stop"]
    rig.arm.state = np.r_[0.6, 0.1, 0.2, START[3:7], 0.25]  # Guided by hand, with something wide in its grip.
    rig.run(press=["reset"])
    np.testing.assert_array_equal(rig.run(press=["resume"])[0].target, np.r_[0.6, 0.1, 0.2, START[3:7], 1])


def test_home_stops_the_arm_first_and_a_failure_latches():
    rig = moving_rig()
    assert rig.run(5, press=["home"])[-1].mode == "held" and rig.arm.calls == ["stop", "home"]

    def refuse():
        raise TwoamError("the brakes are locked")

    rig.arm.home = refuse
    assert "home failed: the brakes are locked" in rig.run(5, press=["home"])[-1].reason


def test_the_loop_ticks_on_while_the_arm_homes_and_hold_interrupts_it():
    stopped = threading.Event()
    with closing(ThreadWorker("routines")) as routines:
        rig = Rig(start_held=True, routines=routines)
        rig.arm.home, rig.arm.stop = lambda: rig.arm.calls.append("home") or stopped.wait(60), stopped.set
        outputs = rig.run(20, press=["home", "home", "resume"])
        assert {output.reason for output in outputs} == {"recovering, resetting or homing"}
        while not rig.arm.calls:  # A hold that came before the homing began would cancel it.
            time.sleep(0.001)
        rig.run(press=["hold"])
        assert stopped.is_set()
        while rig.run()[0].reason != "waiting for the operator to resume":
            time.sleep(0.001)
    assert rig.arm.calls == ["home"] and not rig.arm.sent


def test_a_crash_anywhere_in_the_loop_stops_the_arm():
    rig = moving_rig()
    rig.policy.plan = lambda state: 1 / 0
    with pytest.raises(ZeroDivisionError):
        rig.loop.run(lambda tick: False)
    assert rig.arm.calls == ["stop"]
