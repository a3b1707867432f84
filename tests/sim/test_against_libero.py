"""We step MuJoCo ourselves, so the same episode is also run through LIBERO and robosuite, and compared."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.serving import Witness
from twoam import Chunk, embodiment, pose
from twoam.libero import goal_of, state_from_libero
from twoam.spec import Contract
from twoam_runtime.run.episode import run_episode
from twoam_sim.controller import HOME_RAD
from twoam_sim.layouts import start_at_random
from twoam_sim.physics import Simulation
from twoam_sim.render import AGENT_VIEW, WRIST_VIEW, render
from twoam_sim.robot import open_robot
from twoam_sim.scripted import Script, open_agent
from twoam_sim.tasks import TASKS
from twoam_train.starter import teacher

CHUNK = 50
DRAWN = [0, 50, 100, 150]
LEROBOT = Path(__file__).parents[2] / ".cache/lerobot-0.7.1/bin/python"


def wild_actions():
    """Past ±1, reversing on every step, with no turn at all, far over the table's edge, and turned past half a turn."""
    rng = np.random.default_rng(0)
    actions = rng.normal(0, 0.3, (4 * CHUNK, 7))
    actions[5:25, :6] = 1.5 * (-1) ** np.arange(20)[:, None]
    actions[30:40, 3:6] = 0
    actions[50:100, 5] = rng.uniform(0.8, 1.2, 50)
    actions[110:, 1] += 1
    actions[:, 6] *= 0.01 + (np.arange(len(actions)) % 3)
    return actions.astype(np.float32)


def run_libero_policy(task):
    """A policy of the `libero` embodiment, through the control loop: its inputs, and each step's state and target."""
    run = SimpleNamespace(actions=wild_actions(), seen=[], states=[], readings=[], targets=[])

    class Wild(Witness):
        def predict(self, observation, command, noise=None, pinned=None):
            run.seen.append(observation)
            return Chunk(run.actions[(len(run.seen) - 1) % 4 * CHUNK :][:CHUNK], 0.0)

    policy = Wild()
    policy.contract = contract = Contract.of(embodiment.load("libero"), image_size=(8, 8), horizon=CHUNK)
    with closing(open_robot({"task": task.number}, time.monotonic)) as world:
        advance = world.advance

        def noted():
            run.states.append(world.simulation.flat_state)
            run.readings.append(contract.observe(policy.views, world.read().state, world.info.body.state).state)
            run.targets.append(world._target.copy())
            advance()

        policy.views, world.advance = dict.fromkeys(contract.cameras, np.zeros((4, 4, 3), np.uint8)), noted
        run.metrics = run_episode(world, policy, open_agent(world.agent_options), see_early=False)
    for name in ("states", "readings", "targets"):
        setattr(run, name, np.array(getattr(run, name)[: len(run.actions)]))
    return run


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
    probe = run_libero_policy(task)
    given |= {"probe_states": probe.states, "probe_actions": probe.actions, "probe_views": DRAWN}
    if task.scene.cabinet:
        cabinet = simulation.model.body("wooden_cabinet_1_main")
        given["cabinet"] = np.concatenate([cabinet.pos, cabinet.quat])
    np.savez(folder / "given.npz", **given)
    command = [sys.executable, Path(__file__).with_name("libero_oracle.py"), folder]
    oracle = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert oracle.returncode == 0, oracle.stderr
    ours = {"states": np.array(states), "holds": np.array(holds), "views": views, "model": simulation.model}
    ours["probe"] = probe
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


def test_a_libero_policy_is_given_robosuites_own_state(episode):
    probe, theirs = episode.probe, episode.libero["policy_states"]
    assert (theirs[:, 3] < -0.1).any() and abs(theirs[:, 6] + theirs[:, 7]).max() > 1e-4  # The hard cases occur.
    np.testing.assert_allclose(probe.readings, theirs, atol=1e-6, rtol=0)
    np.testing.assert_array_equal([seen.state for seen in probe.seen[:4]], probe.readings[DRAWN])


def test_a_libero_policy_sees_liberos_own_look_turned_half_a_turn(episode):
    ours = np.array([[seen.images["image"], seen.images["wrist_image"]] for seen in episode.probe.seen[:4]])
    difference = abs(ours - episode.libero["frames"][:, :, ::-1, ::-1].astype(float)).mean(axis=(2, 3, 4))
    print(f"mean differences of 255: {difference.round(4).tolist()}")
    assert difference.max() < 0.01


def test_a_libero_policys_actions_give_robosuites_goals_untouched_by_the_guard(episode):
    targets, theirs = episode.probe.targets, episode.libero
    assert not episode.probe.metrics.faults and targets[:, 1].max() > 0.6
    np.testing.assert_allclose(targets[:, :3] + [-0.66, 0, 0.912], theirs["goal_positions"], atol=1e-6, rtol=0)
    np.testing.assert_allclose(
        Rotation.from_quat(targets[:, 3:7]).as_matrix(), theirs["goal_rotations"], atol=1e-5, rtol=0
    )
    np.testing.assert_array_equal(targets[:, 7], theirs["closing"])


@pytest.mark.slow
@pytest.mark.skipif(not LEROBOT.exists(), reason="make test-libero installs the real lerobot")
def test_a_libero_policy_is_given_what_lerobots_own_code_makes_of_robosuites_observations(episode, tmp_path):
    np.savez(tmp_path / "given.npz", sensors=episode.libero["sensors"], frames=episode.libero["frames"])
    subprocess.run([LEROBOT, Path(__file__).with_name("lerobot_oracle.py"), tmp_path], check=True)
    theirs, probe = np.load(tmp_path / "answer.npz"), episode.probe
    print(f"states differ by {abs(probe.readings - theirs['states']).max():.1e}")
    np.testing.assert_allclose(probe.readings, theirs["states"], atol=1e-5, rtol=0)
    for name, camera in (("image", "image"), ("image2", "wrist_image")):
        assert abs(np.array([seen.images[camera] for seen in probe.seen[:4]]) - 255 * theirs[name]).mean() < 1


@pytest.mark.slow
def test_the_stock_look_is_liberos_own(episode):
    simulation = Simulation(episode.scene, stock_look=True)
    simulation.start(episode.layout)
    views = np.array([render(simulation, camera, 128) for camera in (AGENT_VIEW, WRIST_VIEW)])
    difference = abs(views - episode.libero["views"][:, ::-1].astype(float)).mean()
    print(f"mean difference {difference:.2f} of 255 with the stock look")
    assert difference < 1
