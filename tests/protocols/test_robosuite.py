"""The whole system through vla-eval's own client, with robosuite's stepping and rendering: `make test-vla-eval`."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.libero_clients import paper_goal
from support.libero_mem import CHECKOUT, needs_checkout
from support.runs import Run, module
from support.serving import serving
from twoam import Command
from twoam.bundle import Bundle
from twoam.embodiment import POSE_AND_GRIPPER, vectors
from twoam.libero import state_from_libero
from twoam_agent.simple import Relay
from twoam_runtime import Policy
from twoam_runtime.protocols.openpi import PAPER
from twoam_runtime.serve.episode import ServedAgent
from twoam_sim.evaluate import Conditions, Results, SeededPolicy
from twoam_sim.parallel import each
from twoam_sim.report import MEASURES, summarise

pytestmark = [pytest.mark.slow, needs_checkout]

FOLDER = Path(os.getenv("VLA_EVAL_OUT", Path(__file__).parents[2] / "out/vla-eval"))
JOBS, EPISODES = int(os.getenv("VLA_EVAL_JOBS", "1")), int(os.getenv("VLA_EVAL_EPISODES", "5"))
TASKS = os.getenv("VLA_EVAL_TASKS", "1,2,3,4,5,6,7,8,9,10")
ABSOLUTE = not os.getenv("VLA_EVAL_DELTAS")
MOST_POINTS_APART = 15


@pytest.fixture(scope="module")
def robosuite():
    return pytest.importorskip("support.robosuite_benchmark")


def play(robosuite, bundle, draw_every, inspect):
    """Two chunks and a step of a reach, with the same noise each time."""
    agent = ServedAgent("relay", lambda: Relay(Command("pick up the cream cheese", grasp=(500, 700))), actions=8)
    with Policy.load(bundle, threads=1) as policy:  # noqa: SIM117
        with serving(SeededPolicy(policy, np.random.default_rng(0)), "vla-eval", agent=agent) as address:
            return list(map(inspect, robosuite.run(address, [(9, 0)], ABSOLUTE, draw_every, max_steps=17)))


def test_drawing_only_the_pictures_that_are_read_changes_no_action(robosuite, starter_bundle):
    always, seldom = (play(robosuite, starter_bundle, every, lambda ended: ended.actions)[0] for every in (None, 8))
    assert len(always) == 17 and np.ptp(always, axis=0)[:3].max() > 0.02
    np.testing.assert_array_equal(seldom, always)


def test_the_papers_evaluator_means_the_controllers_own_frame(robosuite, starter_bundle):
    from robosuite.utils.transform_utils import quat2mat

    def inspect(ended):
        robot, problem = ended.robot, ended._env.env
        problem.sim.forward()
        robot.controller.update(force=True)
        seen = problem._get_observations(force_update=True)
        state = state_from_libero(*(seen[f"robot0_{key}"] for key in ("eef_pos", "eef_quat", "gripper_qpos")))
        site, position = robot.controller.ee_ori_mat, robot.controller.ee_pos
        np.testing.assert_allclose(quat2mat(robot.base_ori), np.eye(3), atol=1e-6)
        sent = np.concatenate([position - robot.base_pos, site[:, 0], site[:, 1], seen["robot0_gripper_qpos"]])
        read = vectors.convert(sent, PAPER.embodiment.state, POSE_AND_GRIPPER)
        assert max(error.max() for error in vectors.errors(read, state, POSE_AND_GRIPPER).values()) < 0.1
        goal = paper_goal(vectors.convert(state, POSE_AND_GRIPPER, PAPER.embodiment.action))
        np.testing.assert_allclose(goal[:3], position, atol=1e-5)
        assert Rotation.from_rotvec(goal[3:6]).approx_equal(Rotation.from_matrix(site), 2e-3)

    assert len(play(robosuite, starter_bundle, 8, inspect)) == 1


@pytest.mark.timeout(0)
def test_scores_are_near_to_twoam_evals(robosuite, starter_bundle):
    """An interrupted run resumes, and a finished one is measured again."""
    if (FOLDER / "comparison.txt").exists():
        for part in ("twoam-eval", "vla-eval"):
            shutil.rmtree(FOLDER / part, ignore_errors=True)
        (FOLDER / "comparison.txt").unlink()
    options = [f"--bundle={starter_bundle}", "--agent=local"]
    protocol = [f"--layouts={CHECKOUT}", f"--episodes={EPISODES}", f"--tasks={TASKS}", f"--jobs={JOBS}", "--videos=0"]
    command = Path(sys.executable).with_name("twoam-eval")  # In a process of its own, for its OpenGL context.
    subprocess.run([command, *options, *protocol, f"--out={FOLDER / 'twoam-eval'}"], check=True)
    direct = msgspec.json.decode((FOLDER / "twoam-eval/report.json").read_bytes())

    conditions = msgspec.convert(direct["conditions"] | {"server": f"vla-eval, absolute={ABSOLUTE}"}, Conditions)
    wanted = [(outcome["task"], outcome["episode"]) for outcome in direct["episodes"]]
    results = Results(conditions, wanted, FOLDER / "vla-eval")
    missing = sorted(set(wanted) - set(results.known()))
    by_task = [[which for which in missing if which[0] == task] for task in dict(missing)]  # Each builds its scene.
    contract = Bundle.open(starter_bundle).manifest.spec.contract
    options += ["--protocol=vla-eval", "--bind=ws://127.0.0.1:0", "--threads=1"]
    with Run(module("twoam_runtime.cli.serve", *options)) as server:
        address, chunk = server.expect(r"ready on (\S+)")[1], contract.executed or contract.horizon
        list(each(functools.partial(robosuite.score, address, results, ABSOLUTE, chunk), by_task, JOBS, "Tasks"))

    served = summarise(conditions, list(results.known().values()), len(wanted))["overall"]
    points = {name: (100 * direct["overall"][name], 100 * served[name]) for name in MEASURES}
    rows = [f"{served['episodes']} episodes: twoam-eval, vla-eval"]
    rows += [f"{name}: {ours:.1f}, {theirs:.1f}" for name, (ours, theirs) in points.items()]
    (FOLDER / "comparison.txt").write_text("\n".join(rows) + "\n")
    print(*rows, sep="\n")
    assert served["episodes"] == len(wanted)
    assert direct["overall"]["completion"] > MOST_POINTS_APART / 100, "a client that does nothing would pass"
    assert all(round(abs(ours - theirs), 6) <= MOST_POINTS_APART for ours, theirs in points.values())
