"""The Agent and the console with the real runtime, the starter policy and LIBERO."""

import json
import math
import os
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from support.browser import click_point, console_page
from support.runs import Run, audit, only_recording
from support.vlm import Oracle, TaskOracle, sight
from twoam_runtime import Policy
from twoam_runtime.recording import Recording
from twoam_runtime.run.episode import run_episode
from twoam_sim import scripted
from twoam_sim.robot import open_robot
from twoam_sim.tasks import B1, B2, B3, P4, TASKS
from twoam_sim.truth import Truth

pytestmark = pytest.mark.slow

EPISODES = int(os.environ.get("TWOAM_TEST_EPISODES", "10"))
"""For each task."""

# A world publishes its truth only for an Agent that asks, and the console never does.
TWOAM_RUN_WITH_TRUTH = """
from twoam_runtime.cli.run import main
from twoam_sim import robot

open_robot = robot.open_robot
robot.open_robot = lambda *arguments: (world := open_robot(*arguments)).agent_options and world
raise SystemExit(main())
"""


def published_truth(folder, task):
    """Of the one world that another process has open, with `folder` for its temporary files."""
    (path,) = folder.glob("twoam-truth-*")
    return Truth.unpack(TASKS[task].scene, np.fromfile(path))


@pytest.fixture
def libero_run(starter_bundle, tmp_path_factory, tmp_path):
    """A function that starts twoam-run on a task, and gives the run and a way to read its truth."""
    scratch = tmp_path_factory.mktemp("t")  # Short, because a socket's path has a limit.
    environment = os.environ | {"TMPDIR": str(scratch)}

    def start(task, *arguments):
        settings = [f"robot.task={task}", "policy.threads=1", "recording.min_free_gb=0"]
        arguments = ["--robot=libero", f"--bundle={starter_bundle}", *(f"--set={s}" for s in settings), *arguments]
        run = Run([sys.executable, "-c", TWOAM_RUN_WITH_TRUTH, *arguments], tmp_path, env=environment)
        return run, lambda: published_truth(scratch, task)

    return start


@pytest.mark.timeout(7200)
def test_a_vlm_that_misreports_does_as_well_as_the_scripted_agent(starter_bundle, server, open_agent):
    strict, relaxed, requests, rounds = Counter(), Counter(), Counter(), Counter()
    tasks, names = TASKS, ("scripted", "confirmation on", "confirmation off")
    with Policy.load(starter_bundle, threads=1) as policy:
        for task in tasks:
            for episode in range(EPISODES):
                with closing(open_robot({"task": task, "episode": episode, "seed": 1}, time.monotonic)) as world:
                    exact = scripted.open_agent(world.agent_options | {"hint_bias": 0})
                    for name, agent in zip(names, (exact, open_agent(), open_agent(confirm=False)), strict=True):
                        world.reset()
                        server.requests.clear()
                        server.answer = TaskOracle(world.truth, task, 0.1, 0.05, 100 * task + episode)
                        metrics = run_episode(world, policy, agent, see_early=False)
                        strict[name, task] += world.score.strict
                        relaxed[name] += world.score.relaxed
                        requests[name] += len(server.requests)
                        rounds[name] += len(metrics.ms["Agent round"])

    totals = {name: sum(strict[name, task] for task in tasks) for name in names}
    for name in names:
        by_task = ", ".join(f"T{task} {strict[name, task]}" for task in tasks)
        print(
            f"\n{name}: strict {totals[name]} of {EPISODES * len(tasks)} ({by_task}), relaxed {relaxed[name]}", end=""
        )
        print(f", {requests[name] / rounds[name]:.2f} requests a round", end="")
    assert totals["scripted"] > EPISODES * len(tasks) / 2, "the policy is too weak for the comparison to mean anything"
    assert totals["confirmation on"] >= totals["scripted"] - 0.1 * EPISODES * len(tasks)
    assert totals["confirmation off"] < totals["confirmation on"]


def test_killing_the_agent_holds_the_arm_and_the_restarted_one_finishes_the_count(libero_run, server, tmp_path):
    run, truth = libero_run(
        6, f"--vlm={server.url}", "--set=agent.options.image_side=64", "--real-time", "--no-console"
    )
    oracle, killed = Oracle(lambda: sight(truth(), 6)), []

    def answer(request):
        if not killed and "Repetitions complete: 2 of" in request.text and "stage: 2." in request.text:
            killed.append(run.children()["agent"])
            killed[0].kill()
        return oracle(request)

    server.answer = answer
    with run:
        run.expect("T6: strict success", 300)
        assert run.finish() == 0
    records = [entry.record for entry in Recording(only_recording(tmp_path)).entries("none")]
    outage = [record.outputs for record in records if "agent" in record.inputs.outages]
    assert {(outputs.mode, outputs.wanted) for outputs in outage} == {("waiting", None)}
    assert all((outputs.target == outage[-1].target).all() for outputs in outage[2:])
    decisions = [record.inputs.decision for record in records if record.inputs.decision]
    assert (decisions[-1].done, decisions[-1].memory[0]) == (True, "7 of 7 repetitions confirmed")
    assert sum("plan" in request.keys for request in server.requests) == 1
    assert audit(only_recording(tmp_path)) == []
    print(f"the arm held for {len(outage)} ticks")


def test_clicking_a_bowl_and_a_plate_moves_that_bowl_to_that_plate(libero_run, tmp_path):
    run, truth = libero_run(8, "--agent=console", "--no-record", "--set=robot.image_size=384")
    with run, console_page(run.expect(r"console: (http\S+)")[1]) as page:
        page.wait_for_selector("body[data-mode=waiting]")
        before = truth()
        click_point(page, before.point(B2))  # The task itself would start with another bowl.
        click_point(page, before.point(P4))
        page.click("#send")
        page.wait_for_selector(".marker.place.live", timeout=120_000)
        page.screenshot(path=tmp_path / "console.png")
        deadline = time.monotonic() + 120
        while not ((after := truth()).rests_at(B2, P4) and after.state[7] < 0.1):
            assert time.monotonic() < deadline
            time.sleep(0.1)
    for other in (B1, B3):
        assert after.position(other) == pytest.approx(before.position(other), abs=0.01)


def test_with_default_settings_a_vlm_that_takes_seconds_finishes_in_real_time(libero_run, server):
    run, truth = libero_run(1, "--real-time", f"--vlm={server.url}", "--model=m", "--no-console")
    oracle = Oracle(lambda: sight(truth(), 1))

    def slowly(request):
        answer = oracle(request)
        time.sleep(5.2)
        return answer

    server.answer = slowly
    with run:
        assert run.finish() == 0, run.lines
    (result,) = (line for line in run.lines if line.startswith("LIBERO-Mem T1"))
    print(result)
    assert "strict success" in result and TASKS[1].horizon < int(result.split()[-4]) < 20 * TASKS[1].horizon


def test_twoam_eval_runs_the_protocol_against_an_endpoint(starter_bundle, server, tmp_path):
    server.replies({"subtask": "pick up the bowl", "grasp": None, "place": None, "move": None, "done": False})
    arguments = ["--agent=vlm", f"--vlm={server.url}", "--model=m", "--tasks=1", "--episodes=1", "--json=scores.json"]
    with Run([Path(sys.executable).with_name("twoam-eval"), f"--bundle={starter_bundle}", *arguments], tmp_path) as run:
        assert run.finish() == 0, run.lines
    assert len(server.requests) == math.ceil(TASKS[1].horizon / 16)  # One round a chunk, to the horizon.
    assert all(request.body["model"] == "m" and TASKS[1].instruction in request.text for request in server.requests)
    assert json.loads((tmp_path / "scores.json").read_text())
