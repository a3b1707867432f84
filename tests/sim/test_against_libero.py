"""We step MuJoCo ourselves, so the same episode is also run through LIBERO and robosuite, and compared."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from twoam import pose
from twoam.libero import goal_of, state_from_libero
from twoam_sim.controller import HOME_RAD
from twoam_sim.layouts import start_at_random
from twoam_sim.physics import Simulation
from twoam_sim.render import AGENT_VIEW, WRIST_VIEW, render
from twoam_sim.scripted import Script
from twoam_sim.tasks import TASKS
from twoam_train.starter import teacher


@pytest.fixture(scope="module", params=[1, pytest.param(10, marks=pytest.mark.slow)], ids=lambda task: f"T{task}")
def episode(request, tmp_path_factory):
    """The teacher solves a task through LIBERO's delta actions here, and LIBERO is then given the same actions."""
    task, folder = TASKS[request.param], tmp_path_factory.mktemp("oracle")
    simulation, rng = Simulation(task.scene), np.random.default_rng(1)
    layout = start_at_random(simulation, rng)
    views = [render(simulation, camera, 128) for camera in (AGENT_VIEW, WRIST_VIEW)]
    script, actions, states, flat_states, holds = Script(simulation.truth().plan(task)), [], [], [], []
    while (goal := script.next_goal(simulation.truth())) and len(actions) < task.horizon:
        for target in teacher.plan(simulation.truth(), goal):
            state = simulation.state
            offset = (target - state)[pose.XYZ] / 0.05
            turn = pose.difference(state[pose.QUAT], target[pose.QUAT]) / 0.5 + rng.normal(0, 0.03, 3)
            delta = np.concatenate([offset, turn, [1 - target[pose.GRIPPER]]])
            simulation.step(goal_of(delta[:6], delta[6] <= 0.5, state))
            actions.append([*delta[:6], 1 - 2 * delta[6]])
            states.append(simulation.state)
            flat_states.append(simulation.flat_state)
            holds.append([simulation.holds(move) for branch in task.branches for move in branch])

    given = {"task": task.number, "layout": layout, "home": HOME_RAD, "actions": actions, "states": flat_states}
    if task.scene.cabinet:
        cabinet = simulation.model.body("wooden_cabinet_1_main")
        given["cabinet"] = np.concatenate([cabinet.pos, cabinet.quat])
    np.savez(folder / "given.npz", **given)
    command = [sys.executable, Path(__file__).with_name("libero_oracle.py"), folder]
    oracle = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert oracle.returncode == 0, oracle.stderr
    ours = {"states": np.array(states), "holds": np.array(holds), "views": views, "model": simulation.model}
    return SimpleNamespace(**ours, scene=task.scene, layout=layout, libero=dict(np.load(folder / "answer.npz")))


def test_deltas_made_absolute_reproduce_robosuites_delta_control(episode):
    theirs = state_from_libero(*np.split(episode.libero["readings"], [3, 7], axis=1))
    error_m = np.linalg.norm((episode.states - theirs)[:, pose.XYZ], axis=1).max()
    print(f"{len(theirs)} steps, at most {1e3 * error_m:.3f} mm apart")
    assert np.ptp(theirs[:, 2]) > 0.2 and np.ptp(theirs[:, pose.GRIPPER]) > 0.8
    assert error_m < 1e-3
    assert pose.angle(episode.states[:, pose.QUAT], theirs[:, pose.QUAT]).max() < 0.005
    assert abs(episode.states - theirs)[:, pose.GRIPPER].max() < 0.03


def test_predicates_are_liberos(episode):
    assert episode.holds.any() and not episode.holds.all()
    assert (episode.holds == episode.libero["holds"]).all()


def test_lighter_meshes_keep_the_official_masses(episode):
    assert episode.model.body_mass == pytest.approx(episode.libero["masses"], rel=1e-4)


def test_views_are_liberos_turned_upright_and_not_mirrored(episode):
    for ours, raw in zip(episode.views, episode.libero["views"].astype(float), strict=True):
        upright, mirrored, bgr = (abs(ours - view).mean() for view in (raw[::-1], raw[::-1, ::-1], raw[::-1, :, ::-1]))
        print(f"mean difference {upright:.1f} of 255; mirrored {mirrored:.1f}; BGR {bgr:.1f}")
        assert upright < 10  # Lighter meshes and no antialiasing show most on the baskets' weave.
        assert upright < min(mirrored, bgr) / 1.5


@pytest.mark.slow
def test_the_stock_look_is_liberos_own(episode):
    simulation = Simulation(episode.scene, stock_look=True)
    simulation.start(episode.layout)
    views = np.array([render(simulation, camera, 128) for camera in (AGENT_VIEW, WRIST_VIEW)])
    difference = abs(views - episode.libero["views"][:, ::-1].astype(float)).mean()
    print(f"mean difference {difference:.2f} of 255 with the stock look")
    assert difference < 1
