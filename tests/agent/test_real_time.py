"""The VLM Agent in the real loop, in real time on a simulated clock, where each reply takes seconds."""

import time
from contextlib import closing

import pytest

from support.rig import Rig, Scripted, along_y
from support.table import ELSEWHERE, PLATE, Table
from support.vlm import Oracle, sight
from twoam import Command
from twoam.grip import Grip
from twoam.operator import OperatorInput
from twoam.steering import Count
from twoam_runtime import Policy
from twoam_runtime.clock import SimulatedClock
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.rules import Pacing
from twoam_runtime.operator.console.clicked_move import LIFT_M
from twoam_runtime.robots import Reading, cameras_of
from twoam_runtime.run.episode import episode_rules
from twoam_runtime.run.loop import Loop, Peers
from twoam_runtime.run.runner import THINKING_HORIZONS
from twoam_runtime.workers import InlineWorker
from twoam_sim.robot import open_robot

TICKS_A_MOVE = 8


def round_time(server, reply_s):
    """A function that gives the time that the requests since its last call would have taken."""

    def round_s():
        requests, server.requests = server.requests, []
        return reply_s * len(requests)

    return round_s


class TableRig(Rig):
    """The table makes one move for every `TICKS_A_MOVE` in which a command is in force."""

    def __init__(self, table, agent, round_s):
        policy, limits = Scripted(lambda state: along_y(state, 0)), Limits(tracking_error_m=1)
        super().__init__(policy, agent, agent_s=round_s, watchers=[self.play], limits=limits)
        self.table, self.ticks = table, 0
        self.arm.read = lambda: Reading(table.view().state, self.clock.now())

    def play(self, tick):
        self.ticks += tick.record.outputs.mode == "moving"
        if self.ticks == TICKS_A_MOVE:
            self.ticks = 0
            self.table.play(tick.record.outputs.command)

    def finish(self):
        """The count, once the Agent says done."""
        self.loop.run(lambda tick: tick.after.steering.done or tick.after.time_s > 600)
        assert self.records[-1].outputs.mode == "done"
        return self.loop.state.steering.count

    def overrule(self, grasp=PLATE, place=PLATE):
        """One move by the operator, in 1.6 s, who then hands back."""
        for self.override in (Command("pick", grasp=grasp), Command("place", place=place)):
            self.ticks = 0
            self.run(2 * TICKS_A_MOVE + 1)
        self.override = None


@pytest.fixture
def table_rig(server, open_agent):
    def start(table, reply_s):
        server.answer = Oracle(table.look)
        return TableRig(table, open_agent(instruction=table.instruction), round_time(server, reply_s))

    return start


@pytest.mark.parametrize("reply_s", [1, 5, 10])
def test_a_slow_vlm_finishes_with_the_right_count(table_rig, reply_s):
    table = Table(times=2, air_grasps=[2])
    assert (table_rig(table, reply_s).finish(), table.returns) == (Count(2, 2), 2)


@pytest.mark.parametrize(("reply_s", "start_ticks"), [(1, 1), (1, 7), (1, 14), (10, 1)])
def test_a_repetition_that_the_operator_does_between_two_rounds_counts(table_rig, reply_s, start_ticks):
    rig = table_rig(table := Table(times=2), reply_s)
    rig.run(start_ticks)
    rig.overrule()
    assert table.returns == 1
    assert (rig.finish(), table.returns) == (Count(2, 2), 2)


def test_a_repetition_counts_when_the_operator_ends_what_the_agent_has_not_yet_seen_begin(table_rig):
    rig = table_rig(table := Table(times=2), 5)
    rig.loop.run(lambda _: table.look().held)
    rig.run(2)
    rig.override = Command("place", place=PLATE)
    rig.loop.run(lambda _: table.returns == 1)
    rig.override = None
    assert (rig.finish(), table.returns) == (Count(2, 2), 2)


@pytest.mark.parametrize("move", [{"grasp": ELSEWHERE}, {"place": ELSEWHERE}], ids=["no bowl", "not to the plate"])
def test_another_move_by_the_operator_does_not_count(table_rig, move):
    rig = table_rig(table := Table(times=2), 1)
    rig.run()
    rig.overrule(**move)
    assert table.returns == 0
    assert (rig.finish(), table.returns) == (Count(2, 2), 2)


def test_the_operator_raises_the_count_and_lowers_it_after_done(table_rig):
    rig = table_rig(table := Table(times=3), 1)
    rig.run(22)
    rig.run(corrected_count=2)
    assert (rig.finish(), table.returns) == (Count(3, 3), 1)
    rig.run(corrected_count=1)
    assert (rig.finish(), table.returns) == (Count(3, 3), 3)


def test_a_question_holds_the_arm_with_its_reason_until_the_operator_resumes(table_rig):
    rig = table_rig(table := Table(times=1, drops=range(1, 5)), 1)
    rig.loop.run(lambda tick: tick.after.steering.question is not None)
    rig.run(100)
    outputs = [record.outputs for record in rig.records]
    assert {(each.mode, each.wanted) for each in outputs[-100:]} == {("waiting", None)}
    assert outputs[-1].reason.startswith('the Agent needs help: "place the bowl on the plate": failed 4 times')
    assert [event.text for each in outputs for event in each.events].count(outputs[-1].reason) == 1
    rig.run(press=["resume"])
    assert (rig.finish(), table.releases) == (Count(1, 1), 5)


class Clicks:
    """An operator who clicks the bowl and its plate at the start, and hands back as the fingers let go."""

    def __init__(self, world):
        seen = sight(world.truth(), world.task.number)
        self.world, self.grip, self.steps = world, Grip(), [Command(grasp=seen.bowl), Command(place=seen.plate)]

    def __call__(self):
        self.grip = self.grip.after(self.world.read().state, self.world.steps)
        if self.grip.lifted(LIFT_M) if len(self.steps) == 2 else self.grip.released:
            self.steps = self.steps[1:]
        return OperatorInput(override=self.steps[0] if self.steps else None)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("episode", range(3))
@pytest.mark.parametrize(("reply_s", "clicks"), [(1, False), (5, False), (10, False), (1, True), (10, True)])
def test_the_starter_lifts_the_bowl_three_times(starter_bundle, server, open_agent, reply_s, clicks, episode):
    clock = SimulatedClock()
    with (
        Policy.load(starter_bundle, threads=1) as policy,
        closing(open_robot({"task": 3, "episode": episode}, time.monotonic)) as world,
    ):
        world.extend_horizon(THINKING_HORIZONS)
        server.answer = Oracle(lambda: sight(world.truth(), 3))
        peers = Peers(policy, InlineWorker(clock, 0.1), open_agent(), InlineWorker(clock, round_time(server, reply_s)))
        operator = Clicks(world) if clicks else OperatorInput
        rules = episode_rules(world, policy, Pacing())
        loop = Loop(rules, world, cameras_of(world), peers, clock, world.instruction, operator)
        last = loop.run(lambda tick: tick.after.steering.done or world.finished)
        print(f"\n{reply_s} s a reply{', with clicks' * clicks}: {world.score} after {clock.now():.0f} s", end="")
        assert (world.score.strict, last.after.steering.count) == (True, Count(3, 3))
