import numpy as np
import pytest

from support.rig import Says, Scripted, World, along_y
from twoam import Command
from twoam.errors import TwoamError
from twoam_runtime.control.rules import Pacing
from twoam_runtime.run.episode import run_episode


@pytest.mark.parametrize("see_early", [True, False])
def test_lockstep_is_one_round_then_one_chunk_and_renders_only_for_those(see_early):
    world, policy, agent = World(64), Scripted(), Says()
    metrics = run_episode(world, policy, agent, see_early=see_early)
    assert [view.frame for view in agent.views] == [0, 16, 32, 48]
    assert metrics.modes == {"moving": 64} and world.steps == 64
    assert [camera.fetches for camera in world.cameras] == [4, 4]
    assert len(policy.seen) == 4 * see_early
    for index, (observation, _, _) in enumerate(policy.requests):
        assert observation.agent_view is agent.views[index].image
        assert not see_early or observation.wrist_view is policy.seen[index].wrist_view
    np.testing.assert_allclose(np.diff(np.array(world.sent)[:, 1]), 0.003, atol=1e-6)


def test_lockstep_can_play_part_of_each_chunk():
    agent = Says()
    run_episode(World(20), Scripted(), agent, Pacing(lockstep=True, lockstep_actions=5))
    assert [view.frame for view in agent.views] == [0, 5, 10, 15]


@pytest.mark.parametrize("command", [None, Command(grasp=(1, 2))])
def test_a_round_that_gives_nothing_to_do_lasts_a_chunk(command):
    agent = Says(command)
    assert run_episode(World(40), Scripted(), agent, hints=False).modes == {"waiting": 40}
    assert [view.frame for view in agent.views] == [0, 16, 32]


def test_lockstep_retries_a_failed_round_without_spending_the_horizon():
    agent, failures = Says(), iter([False, True, True, False, False])
    decide = agent.decide

    def flaky(view):
        agent.error = TwoamError("malformed") if next(failures) else None
        return decide(view)

    agent.decide = flaky
    assert run_episode(World(48), Scripted(), agent).modes == {"moving": 48}
    assert [view.frame for view in agent.views] == [0, 16, 16, 16, 32]


@pytest.mark.parametrize("pacing", [Pacing(), Pacing(lockstep=True)])
def test_an_agent_that_keeps_failing_is_an_error_and_not_a_score(pacing):
    agent = Says()
    agent.error = TwoamError("no such model")
    with pytest.raises(TwoamError, match="no such model"):
        run_episode(World(200), Scripted(), agent, pacing)


def test_a_broken_policy_is_an_error_and_not_a_score():
    def fail(_):
        raise TwoamError("the model gave NaN")

    with pytest.raises(TwoamError, match="the model gave NaN"):
        run_episode(World(), Scripted(fail), Says())


def test_after_a_fault_the_arm_stands_to_the_horizon():
    world = World(64)
    metrics = run_episode(world, Scripted(lambda state: along_y(state) * np.nan), Says())
    assert "NaN" in metrics.faults[0] and world.steps == 64 and not world.sent


def test_delays_in_real_time_are_simulated_time():
    metrics = run_episode(World(64), Scripted(), Says(), Pacing(), policy_delay_s=0.3, agent_delay_s=0.5)
    assert metrics.modes == {"waiting": 16, "moving": 48}
    assert metrics.ms["policy round trip"].percentile(50) >= 300
