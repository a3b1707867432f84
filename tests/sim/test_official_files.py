"""Our definitions against LIBERO-Mem's own task files, start states and human demonstrations."""

import re

import numpy as np
import pytest

from support.libero_mem import CHECKOUT, needs_checkout
from twoam import pose
from twoam.libero import BASE_IN_WORLD, goal_of
from twoam_sim.layouts import official_layouts, start_at_random
from twoam_sim.physics import Simulation
from twoam_sim.robot import open_robot
from twoam_sim.scoring import Scorer
from twoam_sim.tasks import BASKETS, CENTER_REGION, SCENES, TASKS

pytestmark = needs_checkout


@pytest.mark.parametrize("task", TASKS.values(), ids=lambda task: f"T{task.number}")
def test_tasks_are_the_official_ones(task):
    [path] = CHECKOUT.glob(f"libero/libero/bddl_files/libero_mem/KITCHEN_SCENE1_{task.number}_*.bddl")
    text = " ".join(path.read_text().replace("kitchen_table_", "").split())
    regions = re.findall(r"\((\w+) \(:target kitchen_table\) \(:ranges \( \(([^)]*)\)", text)
    regions = {name: tuple(map(float, corners.split())) for name, corners in regions}
    setup, goal = text.replace("_contain_region", "").split("(:goal")
    pair = r"\((?:On|In) (\w+) (\w+)\)"
    starts = {name: regions.get(at, at) for name, at in re.findall(pair, setup)}

    assert f"(:language {task.instruction})" in text
    assert tuple(tuple(re.findall(pair, branch)) for branch in goal.split("(Sequence")[1:]) == task.branches
    assert (starts.pop("wooden_cabinet_1", None) is not None) == task.scene.cabinet
    assert starts == task.scene.starts
    assert tuple(re.findall(r"\w+_\d", re.search(r"\(:objects([^)]*)", text)[1])) == task.scene.objects
    assert regions.get("the_center", CENTER_REGION) == CENTER_REGION


@pytest.mark.parametrize("scene", SCENES.values(), ids=SCENES)
def test_seeded_layouts_lie_among_the_official_ones(scene):
    official = official_layouts(CHECKOUT, scene)
    ours = start_at_random(Simulation(scene), np.random.default_rng(0))
    slack = 0.1 * np.ptp(official, axis=0) + 1e-6
    assert len(official) == 120
    assert ((official.min(axis=0) - slack <= ours) & (ours <= official.max(axis=0) + slack)).all()


def test_episode_0_is_the_first_unseen_row():
    world = open_robot({"task": 10, "layouts": str(CHECKOUT)}, lambda: 0.0)
    cheese_xy = official_layouts(CHECKOUT, BASKETS)[100, 10:12]
    assert world.truth().positions[0, :2] + BASE_IN_WORLD[:2] == pytest.approx(cheese_xy, abs=1e-3)


def replay(name, demos):
    """The score, and the hand's furthest distance from its recorded path, under the demonstration's own deltas."""
    simulation, scorer = Simulation(BASKETS), Scorer(TASKS[10])
    simulation.start(official_layouts(CHECKOUT, BASKETS)[int(name.removeprefix("demo_")) - 1])
    orientation, errors = simulation.home[pose.QUAT], []
    for action, recorded in zip(demos[f"{name}/actions"], demos[f"{name}/eef_pos"], strict=True):
        errors.append(np.linalg.norm(simulation.state[pose.XYZ] + BASE_IN_WORLD - recorded))
        target = goal_of(action[:6], action[6] > 0, simulation.state)
        # robosuite keeps its last orientation goal while the rotation input is exactly zero, as a keyboard leaves it.
        orientation = target[pose.QUAT] = target[pose.QUAT] if action[3:6].any() else orientation
        simulation.step(target)
        scorer.step(simulation.holds)
    return scorer.score, max(errors)


@pytest.mark.parametrize("count", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_human_demonstrations_replay_to_strict_success(count):
    with np.load(CHECKOUT / "t10_human_demos.npz") as demos:
        names = list(dict.fromkeys(key.partition("/")[0] for key in demos))
        scores, errors_m = zip(*(replay(name, demos) for name in names[:count]), strict=True)
    print(f"{sum(score.strict for score in scores)} of {count}; median peak error {1e3 * np.median(errors_m):.2f} mm")
    assert len(scores) == count
    assert [name for name, score in zip(names, scores, strict=False) if not score.strict] == []
    assert np.median(errors_m) < 0.002
