"""The Agent's count, and the operator's correction of it, through the loop on a simulated clock."""

from support.rig import GO, Rig, Says
from twoam.errors import TwoamError
from twoam.steering import Count


def corrections(rig):
    return [view.correction and view.correction.done for view in rig.agent.views]


def test_a_correction_voids_the_command_and_the_round_in_flight_and_reaches_the_agent_once():
    rig = Rig(agent=Says(count=Count(0, 2)), agent_s=1.0)
    assert rig.run(30)[-1].command == GO and rig.loop.state.steering.count == Count(0, 2)
    rig.agent.fields["count"] = Count(1, 2)
    assert {output.command for output in rig.run(29, corrected_count=1)} == {None}
    assert rig.loop.state.steering.count == Count(1, 2)
    assert rig.run(30)[-1].command == GO and corrections(rig) == [None, None, 1, None, None]


def test_a_correction_reopens_a_task_that_was_done_and_outlasts_a_hold_and_a_failed_round():
    rig = Rig(agent=Says(None, done=True, count=Count(2, 2)))
    assert rig.run(5)[-1].mode == "done"
    rig.run(20, press=["hold"], corrected_count=1)
    rig.agent.error = TwoamError("the VLM is down")
    rig.run(5, press=["resume"])
    rig.agent.error, rig.agent.fields = None, {"command": GO, "count": Count(1, 2)}
    assert rig.run(20)[-1].mode == "moving" and corrections(rig) == [None, 1, 1]


def test_the_count_outlasts_the_agent_and_ends_with_the_episode():
    rig = Rig(agent=Says(count=Count(1, 2)))
    rig.run(5)
    rig.outages["agent"] = "the Agent was killed"
    rig.run(5, corrected_count=7)
    assert rig.loop.state.steering.count == Count(2, 2)
    rig.run(press=["reset"])
    assert (rig.loop.state.steering.count, rig.loop.state.steering.correction) == (None, None)
