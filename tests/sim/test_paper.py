"""The 2AM authors' protocol, the knock, and the baseline's data."""

import time
from contextlib import closing

import numpy as np
import pytest

from support.libero_mem import CHECKOUT, needs_checkout
from support.teacher_policy import TeacherPolicy
from twoam.spec import Contract
from twoam_runtime.run.episode import run_episode
from twoam_sim import render
from twoam_sim.cli import main
from twoam_sim.layouts import official_layouts, paper_layout, start_at_random, start_steadied
from twoam_sim.physics import Simulation
from twoam_sim.robot import open_robot
from twoam_sim.scripted import open_agent
from twoam_sim.tasks import B1, BOTTLE, LIFTING, P1, P2, TASKS, Move
from twoam_train.starter.baseline import WholeTaskSource

STACKED = Move(B1, P1), Move(BOTTLE, P2)


def test_steadying_sets_an_object_down_that_would_have_bounced_off():
    simulation = Simulation(LIFTING)
    layout = start_at_random(simulation, np.random.default_rng(0))
    layout[1 + simulation.model.nq + simulation.model.joint(f"{B1}_joint0").dofadr[0]] = 1.0  # Thrown sideways.
    simulation.start(layout)
    assert not simulation.holds(STACKED[0])
    start_steadied(simulation, layout)
    assert all(map(simulation.holds, STACKED)) and simulation.worst_tilt_rad < 0.05


@needs_checkout
def test_the_paper_plays_every_official_state_once_steadied_and_at_224_pixels():
    rows = official_layouts(CHECKOUT, LIFTING)
    order = [(rows == paper_layout(CHECKOUT, TASKS[1], episode)).all(axis=1).argmax() for episode in range(120)]
    assert sorted(order) == list(range(120))
    # The objects of row 108 fly off their plates when they are only dropped.
    options = {"task": 1, "layouts": str(CHECKOUT), "episode": order.index(108), "paper": True, "stock_look": False}
    with closing(open_robot(options, time.monotonic)) as world:
        assert all(map(world.simulation.holds, STACKED))
        assert [camera.latest().image.shape for camera in world.cameras] == [(224, 224, 3)] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "--layouts"),
        (["--layouts", "x", "--light-look"], "sets the look"),
        (["--layouts", "x", "--actions", "8"], "sets the look"),
    ],
)
def test_the_protocol_cannot_be_half_followed(starter_bundle, capsys, options, cause):
    assert main(["--bundle", str(starter_bundle), "--paper", *options]) == 1
    assert cause in capsys.readouterr().err


def test_a_knock_empties_a_shut_hand_once_and_the_teacher_recovers():
    with closing(open_robot({"task": 1, "disturb": True, "blank_images": True}, time.monotonic)) as world:
        seen = []
        agent = open_agent(world.agent_options)
        run_episode(world, TeacherPolicy(world), agent, watchers=[lambda _: seen.append(world.truth())])
    assert world.knocked and world.score.strict and world.task.horizon > TASKS[1].horizon
    jumps = np.linalg.norm(np.diff([truth.position(B1)[:2] for truth in seen], axis=0), axis=1)
    [at] = np.flatnonzero(jumps > 0.05)
    assert seen[at].held == B1 and seen[at + 3].held is None and seen[at + 3].state[7] > 0.9


def test_what_is_out_of_view_changes_no_pixel(monkeypatch):
    simulation = Simulation(LIFTING)
    start_at_random(simulation, rng := np.random.default_rng(1))
    for _ in range(4):
        target = np.array([*rng.uniform([0.4, -0.2, 0.1], [0.7, 0.2, 0.4]), 1, *rng.normal(0, 0.3, 3), 0])
        for _ in range(8):
            simulation.step(target)
        assert render._out_of_view(simulation, render.WRIST_VIEW).any()
        culled = [render.render(simulation, camera, 128) for camera in render.CAMERAS]
        with monkeypatch.context() as patch:
            patch.setattr(render, "_out_of_view", lambda *_: np.zeros(simulation.model.ngeom, bool))
            assert np.array_equal(culled, [render.render(simulation, camera, 128) for camera in render.CAMERAS])


def test_the_baseline_is_told_only_its_task_and_is_taught_to_lift_and_to_lower(tmp_path):
    contract = Contract(image_size=(64, 64), takes_hints=False)
    source = WholeTaskSource({"folder": str(tmp_path), "whole_tasks": 1, "pinned_share": 0}, contract)
    samples = source.draw(np.random.default_rng(0), 200)
    assert set(samples.subtasks) == {TASKS[1].instruction} and np.isnan(samples.points).all()
    rise_m = (samples.actions[:, -1, 2] - samples.state[:, 2])[samples.state[:, 7] > 0.8]
    assert rise_m.max() > 0.05 and rise_m.min() < -0.04
    # No Agent will end a wait at the top of a lift, so none may be taught.
    at_the_top = (samples.state[:, 7] > 0.8) & (samples.state[:, 7] < 0.96) & (samples.state[:, 2] > 0.11)
    assert at_the_top.any() and (samples.actions[at_the_top, -1, 2] < 0.1).all()
