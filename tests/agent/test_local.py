"""The local Agent. Stand-ins take the place of its eyes, so these test what it makes of their answers."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from support.eyes import NoisyEyes
from support.table import DECOYS, ELSEWHERE, HIGH_M, LOW_M, PLATE, Table
from support.teacher_policy import TeacherPolicy
from support.vlm import stage
from twoam import Command, plugins
from twoam.errors import InputError
from twoam.steering import Count
from twoam_agent import local
from twoam_agent.eyes import Candidate, Sight
from twoam_agent.plan_file import read_plan, shipped_plan
from twoam_runtime.control.rules import Pacing
from twoam_runtime.run import processes
from twoam_runtime.run.config import Config, changed
from twoam_runtime.run.episode import run_episode
from twoam_runtime.run.runner import Options, Runner
from twoam_sim.robot import open_robot
from twoam_sim.tasks import TASKS

PICK, PLACE = "pick up the bowl", "place the bowl on the plate"
PLAN = f"""\
version = 1
repeat = 2

[[stages]]
do = "pick"
say = "{PICK}"

[[stages]]
do = "place"
say = "{PLACE}"
at = "origin of 1"
"""


class SetEyes(NoisyEyes):
    """They see what the test last set: objects and destinations as `{point: reached}`."""

    def __init__(self, objects=(), destinations=(), holding=False):
        self.objects, self.destinations, self.holding = dict(objects), dict(destinations), holding

    def look(self, image, state, subtasks):
        found = [self.objects if subtask.startswith("pick") else self.destinations for subtask in subtasks]
        return [Sight(tuple(Candidate(p, 1 / len(each), each[p]) for p in each), self.holding) for each in found]


class TableEyes(SetEyes):
    def __init__(self, table):
        self.table = table

    def look(self, *view):
        seen = self.table.look()
        self.objects, self.holding = {seen.bowl: seen.gripped}, seen.gripped
        self.destinations = dict.fromkeys(DECOYS, False) | {PLATE: seen.on_plate}
        return super().look(*view)


def view(frame, closure=0.0, height_m=LOW_M, task=3):
    state = [0.5, 0, height_m, 1, 0, 0, 0, closure]
    return replace(Table().view(), frame=frame, state=state, instruction=TASKS[task].instruction)


@pytest.fixture
def plan(tmp_path):
    (path := tmp_path / "plan.toml").write_text(PLAN)
    return path


def play(task, episode=0, lockstep=True, **options):
    """The score, and the last decision."""
    options |= {"task": task, "episode": episode, "blank_images": True, "image_size": 16}
    ticks = []
    with closing(open_robot(options, time.monotonic)) as world:
        agent = local.open_agent({}, NoisyEyes(world.truth, seed=100 * task + episode))
        run_episode(
            world, TeacherPolicy(world), agent, Pacing(lockstep=lockstep), see_early=False, watchers=[ticks.append]
        )
        assert world.knocked == options.get("disturb", False)
        return world.score, ticks[-1].after.steering.decision


@pytest.mark.parametrize(
    ("task", "how"), [(2, {"disturb": True}), (8, {}), (10, {"lockstep": False})], ids=["knocked", "T8", "real time"]
)
def test_the_teacher_solves_a_task_under_the_local_agent(task, how):
    score, decision = play(task, **how)
    assert (score.strict, decision.done, decision.memory[-1]) == (True, True, local.CAVEAT)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{}, {"lockstep": False}, {"disturb": True}], ids=["lockstep", "real time", "knocked"])
def test_the_shipped_plans_solve_all_ten_tasks_through_noisy_eyes(how):
    solved = [play(task, episode, **how)[0].strict for task in TASKS for episode in range(3)]
    print(f"\n{how}: strict success in {sum(solved)} of {len(solved)}", end="")
    assert sum(solved) >= 0.9 * len(solved)


def test_it_counts_with_no_idle_round_and_through_restarts(tmp_path):
    table = Table(times=3)
    while not table.run(local.open_agent({"memory": str(tmp_path)}, TableEyes(table)), rounds=1).done:
        assert table.rounds <= 12
    assert (table.returns, table.rounds) == (3, 12)


def test_a_bottle_goes_back_to_its_own_plate_and_not_the_one_behind_it():
    bottle, behind = (300, 530), (305, 490)
    eyes = SetEyes({bottle: False}, {behind: False, PLATE: True})
    agent = local.open_agent({}, eyes)
    assert agent.decide(view(0, task=2)).command == Command("pick up the bottle", grasp=bottle)
    eyes.objects, eyes.destinations, eyes.holding = (
        {(300, 430): True},
        {behind: False},
        True,
    )  # The arm hides its plate.
    for frame in (16, 32):
        command = agent.decide(view(frame, 0.8, HIGH_M, task=2)).command
        assert command == Command("place the bottle on the plate", place=PLATE)


def test_a_hidden_object_is_not_swapped_for_its_twin_and_a_knocked_one_is_followed():
    twin, empty = DECOYS
    eyes = SetEyes({twin: False, PLATE: False}, {twin: True, PLATE: True, empty: False})
    agent = local.open_agent({}, eyes)
    agent.decide(view(0, task=7))
    eyes.objects = {twin: False}
    assert {agent.decide(view(frame, task=7)).command.grasp for frame in (1, 2, 3)} == {PLATE}
    eyes.objects = {twin: False, (100, 950): False}
    assert [agent.decide(view(frame, task=7)).command.grasp for frame in (4, 5)][-1] == (100, 950)


def test_a_twin_in_the_gripper_does_not_pass_for_the_object():
    twin, empty = DECOYS
    eyes = SetEyes({twin: False, PLATE: False}, {twin: True, PLATE: True, empty: False})
    agent = local.open_agent({}, eyes)
    agent.decide(view(0, task=7))
    eyes.objects, eyes.holding = {twin: False, (300, 500): True}, True
    agent.decide(view(16, 0.92, HIGH_M, task=7))
    eyes.objects, eyes.destinations, eyes.holding = {twin: False, empty: False}, {empty: True}, False
    assert agent.decide(view(32, 0.6, task=7)).command == Command(PICK, grasp=twin)
    eyes.objects, eyes.holding = {twin: False, (520, 280): True}, True
    assert agent.decide(view(64, 0.92, HIGH_M, task=7)).command == Command(PICK, grasp=twin)


def test_cheese_on_the_table_is_not_in_the_basket_whatever_the_baskets_flag_says():
    eyes = SetEyes({ELSEWHERE: False}, {PLATE: False})
    agent = local.open_agent({}, eyes)
    agent.decide(view(0, task=9))
    eyes.objects, eyes.holding = {ELSEWHERE: True}, True
    agent.decide(view(16, 0.46, HIGH_M, task=9))
    eyes.objects, eyes.destinations, eyes.holding = {(550, 800): False}, {PLATE: True}, False
    commands = [agent.decide(view(frame, task=9)).command for frame in (32, 48)]
    assert commands[-1] == Command("pick up the cream cheese", grasp=(550, 800))


def test_on_every_tick_a_flicker_is_no_success_and_a_fall_is_no_miss():
    eyes = SetEyes({PLATE: False}, {PLATE: True})
    agent = local.open_agent({}, eyes)
    agent.decide(view(0))
    eyes.objects, eyes.holding = {PLATE: True}, True
    agent.decide(view(16, 0.92, HIGH_M))
    eyes.objects, eyes.holding = {ELSEWHERE: False}, False
    for frame in range(17, 31):
        eyes.destinations = {PLATE: frame % 3 == 0}
        assert agent.decide(view(frame)).command.subtask == PLACE
    eyes.objects, eyes.destinations = {PLATE: False}, {PLATE: True}
    assert [agent.decide(view(frame)).count.done for frame in (31, 32)] == [0, 1]


def test_it_holds_and_then_asks_when_nothing_fits():
    agent = local.open_agent({}, eyes := SetEyes())
    decisions = [agent.decide(view(frame)) for frame in (0, 16, 32, 48)]
    assert [decision.command for decision in decisions] == [None] * 4
    assert decisions[-1].question.startswith(f'"{PICK}": nothing in view fits')
    eyes.objects = {PLATE: False}
    assert agent.decide(view(64)).command is None
    assert agent.decide(replace(view(80), answered=64)).command == Command(PICK, grasp=PLATE)


def test_a_mended_plan_file_is_taken_up_on_resuming_with_the_count(plan):
    table = Table(drops=[2])
    agent = local.open_agent({"plan": str(plan), "retries": 0}, TableEyes(table))
    decision = table.run(agent, rounds=12)
    plan.write_text("version = [")
    decision = agent.decide(replace(table.view(), answered=decision.frame))
    assert "not valid UTF-8 TOML" in decision.question
    plan.write_text(PLAN.replace("repeat = 2", "repeat = 4"))
    table.play(None)
    table.play((decision := agent.decide(replace(table.view(), answered=decision.frame))).command)
    assert (decision.count, table.run(agent).done, table.returns) == (Count(1, 4), True, 4)


def test_under_a_vlms_plan_the_eyes_do_every_round(server):
    table = Table(times=2)
    server.replies({"plan": [stage("pick", PICK), stage("place", PLACE, at="origin of 1")], "repeat": 2})
    agent = local.open_agent({"url": server.url, "image_side": 64}, TableEyes(table))
    decision = table.run(agent)
    assert (decision.done, table.returns, table.rounds, len(server.requests)) == (True, 2, 8, 1)
    assert "plans were written" not in decision.memory[-1] and "eyes were trained" in decision.memory[-1]


def test_a_vlm_follows_a_plan_file_and_is_asked_for_no_other(server, open_agent, plan):
    server.replies({"seen": False, "grasp": PLATE})
    decision = open_agent(plan=str(plan)).decide(replace(Table().view(), instruction=""))
    assert (decision.command, decision.count) == (Command(PICK, grasp=PLATE), Count(0, 2))
    assert not {"plan", "replan"} & {*server.requests[0].keys}


def test_without_hints_the_subtask_goes_alone():
    assert local.open_agent({"hints": False}, SetEyes({PLATE: False})).decide(view(0)).command == Command(PICK)


def test_plans_are_found_by_their_instruction_however_it_is_typed():
    for task in TASKS.values():
        plan = shipped_plan(f" {task.instruction.upper().replace(' ', '  ')}.")
        assert plan.length == 2 * len(task.branches[0])
    with pytest.raises(InputError, match=r"no plan for \"make tea\"\. Give --plan"):
        local.open_agent({"instruction": "make tea"}, SetEyes())


def test_the_manuals_plan_is_the_one_that_ships(plan):
    manual = (Path(__file__).parents[2] / "docs/plans.md").read_text()
    plan.write_text(manual.split("```toml")[1].split("```")[0])
    assert read_plan(plan) == (shipped_plan(TASKS[7].instruction), TASKS[7].instruction)


def test_a_plan_reads_the_same_however_it_is_saved_and_typed(plan):
    usual = read_plan(plan)
    plan.write_bytes(b"\xef\xbb\xbf" + PLAN.replace("\n", "\r\n").replace('"pick"', '"Pick "').encode())
    assert read_plan(plan) == usual


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "", "has no version"),
        ("version = 1", "version = 2", "has version 2"),
        ("repeat", "repeats", "Did you mean `repeat`"),
        ('"place"', '"put"', "Choose from: pick, place, grasp"),
        ('at = "origin of 1"', 'which = "left"', "Did you mean `leftmost`"),
        ("origin of 1", "origin 1", "must be `object of N`"),
        ("origin of 1", "destination of 1", "not an earlier place"),
        ('at = "origin of 1"', "at = [300, 600]", "stages"),
        ('do = "place"', 'do = "pick"', "gripper is full"),
        ('repeat = 2\n\n[[stages]]\ndo = "pick"', '[[stages]]\ndo = "other"', "not an earlier pick"),
        (PLAN[PLAN.index("repeat") :], f'[[stages]]\ndo = "pick"\nsay = "{PICK}"', "ends_holding = true"),
        ("the bowl", "the cup", "not trained on `cup`"),
    ],
)
def test_a_mistake_in_a_plan_is_named_as_the_agent_opens(plan, old, new, message):
    plan.write_text(PLAN.replace(old, new))
    with pytest.raises(InputError, match=message):
        local.open_agent({"plan": str(plan)}, SetEyes())


def test_the_instruction_agent_passes_the_sentence_on():
    agent = plugins.find("agent", "instruction")({})
    decision = agent.decide(view(5000))
    assert (decision.command, decision.done) == (Command(TASKS[3].instruction), False)


@pytest.mark.parametrize("name", ["local", "vlm", "instruction", "someones-plug-in", "scripted"])
def test_a_run_tells_only_the_scripted_agent_where_the_truth_is(monkeypatch, tmp_path, name):
    class Started(Exception):
        pass

    def child(title, arguments, log, environment):
        raise Started([*arguments, *environment.values()], list(tmp_path.glob("twoam-truth-*")))

    monkeypatch.setattr(processes, "Child", child)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    changes = {"robot.name": "libero", "agent.name": name, "policy.address": f"ipc://{tmp_path}/policy"}
    with pytest.raises(Started) as started:
        Runner(changed(Config(), changes | {"console.enabled": False}), Options(keys=False)).run()
    told, files = started.value.args
    assert ("truth_file" in str(told)) == bool(files) == (name == "scripted")


def test_the_local_agent_takes_no_truth_and_its_package_imports_no_simulator():
    with pytest.raises(InputError, match="truth_file"):
        local.open_agent({"truth_file": "x"}, SetEyes())
    program = """
import importlib, pkgutil, sys, twoam_agent
for module in pkgutil.iter_modules(twoam_agent.__path__):
    importlib.import_module(f"twoam_agent.{module.name}")
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "twoam_agent" in loaded
    assert not loaded & {"twoam_sim", "twoam_runtime", "mujoco", "libero", "robosuite", "torch"}
