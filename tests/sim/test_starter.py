"""The shipped weights and their recipe."""

import json
import time
from contextlib import closing
from importlib.resources import files

import numpy as np
import pytest
from tokenizers import Tokenizer

from twoam import Command
from twoam.prompt import command_text
from twoam.spec import Contract
from twoam_agent import local
from twoam_agent.simple import Relay
from twoam_runtime import Policy
from twoam_runtime.run.episode import run_episode
from twoam_sim.cli import main as twoam_eval
from twoam_sim.evaluate import Conditions, SeededPolicy, play
from twoam_sim.robot import LiberoOptions, open_robot
from twoam_sim.tasks import B1, P3
from twoam_train.starter import teacher, tokens
from twoam_train.starter.source import StarterSource


@pytest.fixture(scope="module")
def starter(starter_bundle):
    with Policy.load(starter_bundle, threads=1) as policy:
        yield policy


def steer(policy, command_for):
    """The truth after a whole episode of T1's scene under one unchanging command."""
    with closing(open_robot({"task": 1, "image_size": 128}, time.monotonic)) as world:
        agent = Relay(command_for(world.truth()))
        run_episode(world, SeededPolicy(policy, np.random.default_rng(0)), agent, see_early=False)
        return world.truth()


def test_it_is_under_10_mb_and_never_drives_hardware(starter):
    assert len(files("twoam_model").joinpath("starter.pt").read_bytes()) < 10e6
    assert starter.contract.weights == "starter" and starter.contract.max_pinned > 0


def test_it_rotates_three_bowls_and_stops_under_an_agent_that_needs_only_its_views(starter):
    agent, rounds = local.open_agent({}), []

    class Watched:
        def decide(self, view):
            rounds.append((view, agent.decide(view)))
            return rounds[-1][1]

    outcome, _ = play(Conditions(bundle_hash="", agent="local"), starter, task=8, episode=0, agent=Watched())
    assert outcome.score.strict and outcome.done_step is not None
    # The world is closed by now, so nothing but the views can lead another Agent to the same decisions.
    another = local.open_agent({})
    assert [another.decide(view) for view, _ in rounds] == [decision for _, decision in rounds]


def test_it_needs_its_eyes(starter):
    outcome, _ = play(Conditions(bundle_hash="", world=LiberoOptions(blank_images=True)), starter, task=9, episode=0)
    assert not outcome.score.relaxed


@pytest.mark.parametrize("subtask", [None, "Kindly transfer yon vessel thither!"])
def test_a_grasp_and_a_place_point_together_make_the_whole_move(starter, subtask):
    assert steer(starter, lambda truth: Command(subtask, truth.point(B1), truth.point(P3))).rests_at(B1, P3)


def test_a_grasp_point_alone_lifts_and_holds(starter):
    assert steer(starter, lambda truth: Command(grasp=truth.point(B1))).lifted(B1)


def test_the_tokenizer_keeps_keywords_and_every_coordinate():
    tokenizer = Tokenizer.from_str(tokens.tokenizer())
    text = command_text(Command("Please GRAB the crème bowl, 3 times", grasp=(7, 1000), place=(412, 0), move=(55, 655)))
    expected = "pick bowl grasp_x7 grasp_y1000 place_x412 place_y0 move_x55 move_y655"
    assert tokenizer.encode(text).tokens == expected.split()


def test_samples_depend_on_the_generator_alone_and_their_labels_follow_the_point(tmp_path):
    source = StarterSource({"folder": str(tmp_path), "episodes": 1}, Contract(image_size=(64, 64), max_pinned=6))
    samples, again = (source.draw(np.random.default_rng(0), 300) for _ in range(2))
    assert (samples.actions == again.actions).all() and samples.commands() == again.commands()
    assert samples.actions.shape == (300, teacher.HORIZON, 8) and set(samples.pinned) == set(range(7))
    # With an open hand and a grasp point alone, a chunk ends as far to the right as the point is.
    reaching = np.isfinite(samples.points[:, 0, 0]) & np.isnan(samples.points[:, 1, 0]) & (samples.state[:, 7] < 0.1)
    assert np.corrcoef(samples.points[reaching, 0, 0], samples.actions[reaching, -1, 1])[0, 1] > 0.8


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_it_meets_its_targets_on_all_ten_tasks(starter_bundle, tmp_path):
    assert twoam_eval(["--bundle", str(starter_bundle), "--out", str(tmp_path), "--videos", "0"]) == 0
    overall = json.loads((tmp_path / "report.json").read_text())["overall"]
    assert overall["completion"] >= 0.9 and overall["strict"] >= 0.8
