"""The teacher and the scripted Agent, through the real control loop."""

import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from support.teacher_policy import TeacherPolicy
from twoam import plugins
from twoam.errors import InputError
from twoam.steering import AgentView
from twoam_runtime.control.rules import Pacing
from twoam_runtime.run.episode import run_episode
from twoam_sim.robot import open_robot
from twoam_sim.scripted import Script, open_agent
from twoam_sim.tasks import B1, CHEESE, P1, P3, Goal
from twoam_train.starter import teacher


def opened(task, episode=0):
    return closing(open_robot({"task": task, "episode": episode, "blank_images": True, "image_size": 64}, time.time))


@pytest.mark.parametrize(
    ("task", "delay_s"),
    [(3, 0), (2, 0.1), (10, 0), *(pytest.param(task, 0, marks=pytest.mark.slow) for task in (1, 4, 5, 6, 7, 8, 9))],
)
def test_the_teacher_succeeds_with_time_to_spare_and_the_guard_leaves_it_alone(task, delay_s):
    with opened(task) as world:
        agent = plugins.find("agent", "scripted")(world.agent_options)
        metrics = run_episode(world, TeacherPolicy(world), agent, Pacing(lockstep=not delay_s), policy_delay_s=delay_s)
    assert world.score.strict
    assert metrics.modes["done"] > 0.25 * world.task.horizon
    assert not metrics.faults and not metrics.limited


def test_a_plan_depends_on_its_arguments_alone_and_keeps_its_prefix():
    with opened(1) as world:
        truth = world.truth()
    first = teacher.plan(truth, Goal(B1))
    prefix = teacher.plan(truth, Goal())[:3]
    assert (teacher.plan(truth, Goal(B1), prefix)[:3] == prefix).all()
    assert (teacher.plan(truth, Goal(B1)) == first).all()
    assert first[-1, :2] == pytest.approx(teacher.grasp_position(truth, B1)[:2], abs=0.005)
    # The bowl is on that plate already.
    assert teacher.plan(truth, Goal(B1, P1))[-1, :3] == pytest.approx(truth.state[:3])


def test_a_dropped_bowl_is_picked_up_again_and_only_a_placed_one_counts():
    with opened(1) as world:
        resting = world.truth()
    script = Script(world.task.branches[0])

    def bowl_at(position, held):
        return replace(resting, positions=np.vstack([position, resting.positions[1:]]), held=held)

    lifted = bowl_at(resting.position(B1) + np.array([0, 0, 0.1]), B1)
    moments = [
        resting,
        replace(resting, held=B1),
        resting,
        lifted,
        bowl_at(resting.position(P3), None),
        lifted,
        resting,
    ]
    pick, place = Goal(item=B1), Goal(place=P1)
    assert [script.next_goal(moment) for moment in moments] == [pick, pick, pick, place, pick, place, None]


def test_a_bowl_that_is_seen_falling_into_place_still_counts():
    with opened(1) as world:
        resting = world.truth()
    script = Script(world.task.branches[0])
    lifted = replace(resting, positions=resting.positions + np.array([[0, 0, 0.1]] + [[0, 0, 0]] * 4), held=B1)
    assert [script.next_goal(moment) for moment in (lifted, replace(lifted, held=None), resting)][-1] is None


def test_the_hint_bias_lasts_an_episode_and_has_its_stated_size():
    with opened(9) as world:
        view = AgentView("a", 0, world.instruction, np.zeros((8, 8, 3), np.uint8), world.read().state)
        agents = [open_agent(world.agent_options | {"seed": [0, episode]}) for episode in range(300)]
        biases = np.array([agent.decide(view).command.grasp for agent in agents]) - world.truth().point(CHEESE)
        assert agents[0].decide(view) == agents[0].decide(view)
        assert "not the paper's deployment contract" in agents[0].decide(view).memory[0]
    assert biases.std(axis=0) == pytest.approx([15, 15], rel=0.15)


def test_the_scripted_agent_needs_a_simulator():
    with pytest.raises(InputError, match="--robot libero"):
        open_agent({})
