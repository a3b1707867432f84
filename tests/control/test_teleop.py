"""Teaching and taking over, through the real loop on a simulated clock."""

from contextlib import closing

import numpy as np
import pytest
from msgspec.structs import replace
from scipy.spatial.transform import Rotation

from support.rig import START, Rig, Scripted, along_y, recording_to
from support.runs import broken_limits
from twoam.embodiment import Joints
from twoam.embodiment.body import Body
from twoam.operator import Jog
from twoam.trials import Mark
from twoam_runtime.control.rules import Pacing, Teaching
from twoam_runtime.control.teleop import Teleop
from twoam_runtime.recording import Recording
from twoam_runtime.recording.replay import replay

LEFT = (0.0, 1.0, 0.0, 0.0, 0.0, 0.0)


def teaching(**rules):
    return Rig(has_policy=False, has_agent=False, **rules)


def carrying(state):
    actions = along_y(state)
    actions[:, 7] = 1
    return actions


def travel_m(rig, ticks):
    before = rig.arm.state[:3].copy()
    rig.run(ticks)
    return np.linalg.norm(rig.arm.state[:3] - before)


@pytest.mark.parametrize(("facing_deg", "forward"), [(0, [1, 0, 0]), (90, [0, 1, 0]), (180, [-1, 0, 0])])
def test_the_hand_moves_and_turns_as_the_operator_faces_and_stops_when_they_let_go(facing_deg, forward):
    rig = teaching(teaching=Teaching(facing_deg=facing_deg))
    rig.jog(x=1.0, rx=0.5)
    rig.run(5)
    before = rig.arm.state.copy()
    assert {out.driver for out in rig.run(20)} == {"teaching"}
    assert rig.arm.state[:3] - before[:3] == pytest.approx(0.1 * np.array(forward), abs=1e-9)
    turn = Rotation.from_quat(rig.arm.state[3:7]) * Rotation.from_quat(before[3:7]).inv()
    assert turn.as_rotvec() == pytest.approx(0.25 * np.array(forward), abs=1e-9)
    rig.let_go()
    assert travel_m(rig, 3) < 0.1**2 / 2 / 1.5 and travel_m(rig, 20) == 0
    assert (rig.run()[0].mode, rig.run()[0].driver) == ("waiting", None) and not rig.policy.requests


def test_no_input_breaks_a_limit_and_the_recording_replays_exactly(tmp_path):
    rig, random = teaching(teaching=Teaching(speed_m_s=2, rotation_rad_s=5)), np.random.default_rng(0)
    with closing(recording_to(tmp_path / "a.mcap", rig)):
        for _ in range(20):
            rig.jog(*random.uniform(-1, 1, 6).tolist())
            rig.run(random.integers(1, 20), press=[str(random.choice(["open", "close"]))])
            if random.random() < 0.3:
                rig.let_go()
                rig.run(2)
    assert not broken_limits([START, START, *rig.arm.sent], rig.rules.limits) and not rig.events("fault")
    assert {"workspace", "speed"} <= {limit for record in rig.records for limit in record.outputs.limited}
    recording = Recording(tmp_path / "a.mcap")
    result = replay(recording.entries("none"), recording.header.rules)
    assert result.targets.actions == len(rig.records) and result.targets.max_abs == 0 and not result.other_decisions


def test_nothing_moves_without_the_dead_mans_control():
    rig = teaching()
    rig.run()
    rig.jogs["stick"] = Jog("stick", False, LEFT)
    assert travel_m(rig, 10) == 0


@pytest.mark.parametrize("first", [Jog("stick", True, LEFT), Jog("stick", False, LEFT), Jog("stick", True)])
def test_a_device_that_was_never_seen_at_rest_moves_nothing(first):
    rig = teaching()
    rig.jogs["stick"] = first
    rig.run(3)
    rig.jogs["stick"] = Jog("stick", True, LEFT)
    assert travel_m(rig, 10) == 0 and "let go of the stick and centre it" in rig.run()[0].reason
    rig.jog(y=1.0)
    assert travel_m(rig, 10) > 0.04


def test_resuming_does_not_move_an_arm_whose_device_is_still_pushed():
    rig = teaching()
    rig.jog(y=1.0)
    rig.run(5)
    rig.run(press=["hold"])
    rig.run(press=["resume"])
    assert travel_m(rig, 10) == 0


@pytest.mark.parametrize("jogs", [{}, {"stick": Jog("stick", True, LEFT, age_s=0.31)}])
def test_a_lost_or_silent_device_holds_the_arm_and_the_policy_does_not_get_it_back(jogs):
    rig = Rig()
    rig.jog(y=1.0)
    rig.run(5)
    rig.jogs = jogs
    (out,) = rig.run()
    assert (out.mode, out.target, out.reason) == ("held", None, "the stick was lost while it was moving the arm")
    rig.run(press=["resume"])
    assert travel_m(rig, 20) == 0


def test_a_stuck_key_stops_moving_the_arm_and_a_living_hand_goes_on():
    rig = teaching()
    for tick in range(150):
        rig.jog(y=0.1 + tick % 2 / 350)
        assert rig.run()[0].driver == "teaching"
    rig.run(105)
    assert travel_m(rig, 20) == 0 and "may be stuck" in rig.run()[0].reason


def test_two_inputs_at_once_stop_the_arm_and_neither_carries_on():
    rig = teaching()
    rig.jog(y=1.0)
    rig.jog(z=1.0, device="pad")
    rig.run(3)
    assert travel_m(rig, 5) == 0 and "both held" in rig.run()[0].reason
    rig.let_go("pad")
    assert travel_m(rig, 5) == 0


def test_a_frozen_camera_stops_a_demonstration():
    rig = teaching()
    rig.jog(y=1.0)
    rig.cameras[0].frozen_s = rig.clock.now()
    rig.run(8)
    assert travel_m(rig, 5) == 0 and rig.run()[0].driver is None


def test_pushing_against_an_obstacle_is_no_fault_and_the_way_back_is_free():
    rig = teaching(gain=0.0)
    rig.jog(z=-1.0)
    rig.run(60)
    assert not rig.events("fault") and 0.025 <= START[2] - rig.arm.sent[-1][2] < 0.04
    rig.jog(z=1.0)
    assert rig.run(8)[-1].target[2] > START[2] - 0.01


@pytest.mark.parametrize("pacing", [Pacing(), Pacing(lockstep=True)])
def test_taking_over_keeps_the_grip_and_only_handing_back_returns_the_arm(pacing, tmp_path):
    rig = Rig(Scripted(carrying), policy_s=0 if pacing.lockstep else 0.1, pacing=pacing)
    with closing(recording_to(tmp_path / "a.mcap", rig)):
        rig.run(20)
        rig.jog(z=1.0)
        rig.arm.state[7] = 0.3  # The fingers are on something wide.
        corrected = rig.run(10)
        rig.run(press=["hand_back"])
        rig.let_go()
        rig.run(5)
        asked = len(rig.policy.requests)
        assert travel_m(rig, 30) == 0 and len(rig.policy.requests) == asked
        rig.run(press=["hand_back"])
        assert "policy" in [out.driver for out in rig.run(15)]
        rig.run(press=[Mark("success")])
    assert {(out.driver, out.command, out.target[7]) for out in corrected} == {("correction", None, 1)}
    assert rig.policy.requests[asked][0].state[2] > START[2] + 0.04  # Nothing from before the correction plays.
    recording = Recording(tmp_path / "a.mcap")
    assert [trial.corrections for trial in recording.trials()] == [1]
    assert replay(recording.entries("none"), recording.header.rules).is_within(0)


def test_opening_takes_over_from_a_policy_that_would_close_again():
    rig = Rig(Scripted(carrying))
    rig.run(10)
    outputs = rig.run(30, press=["open"])
    assert {out.target[7] for out in outputs} == {0}
    assert [out.driver for out in outputs] == ["correction"] * 20 + [None] * 10


def test_the_gripper_opens_in_a_hold_and_in_a_fault_and_stays_open():
    rig = teaching(grips_alone=True)
    rig.run(press=["close"])
    rig.run(press=["hold", "open"])
    assert rig.arm.calls == ["stop", "grip 0"] and rig.run(press=["resume"])[0].target[7] == 0
    rig.arm.fault = "reflex"
    rig.run(2, press=["close"])
    rig.run(press=["open"])
    assert rig.arm.calls[2:] == ["stop", "grip 0"] and rig.events("notice") == [
        "close is refused until the fault is cleared"
    ]


def test_a_guided_arm_is_sent_nothing_but_its_grip_and_may_be_anywhere():
    rig = teaching(guided=True, grips_alone=True)
    rig.jogs["stick"] = Jog("stick", True, LEFT)
    rig.run(press=["close"])
    rig.arm.state[[2, 7]] = 0.9, 0.3
    (out,) = rig.run()
    assert (out.driver, out.target[2], out.target[7]) == ("guiding", 0.9, 1)
    assert rig.run(press=[Mark("success")])[0].driver is None
    assert rig.run(press=["start"])[0].trial.number == 2
    assert not rig.arm.sent and rig.arm.calls == ["grip 1"]


def test_a_device_stops_a_policy_of_joints_and_says_why_it_moves_nothing():
    parts = (Joints(count=7),)
    rules = replace(Rig().rules, body=Body(state=parts, target=parts))
    teleop = Teleop(rested=("stick",)).heard((Jog("stick", True, LEFT),), 0.0, True, rules)
    assert teleop.taken_over and not any(teleop.twist) and "targets are joints" in teleop.refusal
