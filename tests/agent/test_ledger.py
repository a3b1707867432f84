import itertools

import pytest
from msgspec.structs import replace

from support.table import PLATE, Table
from support.vlm import Oracle
from twoam import Command
from twoam.steering import Correction, Count

PICK, PLACE = "pick up the bowl", "place the bowl on the plate"


class MisreadsOnce(Oracle):
    def __init__(self, look, which):
        super().__init__(look)
        self.which, self.readings = which, itertools.count()

    def misreads(self):
        return next(self.readings) == self.which


def test_it_counts_stops_and_spends_no_round_on_confirmation(server, open_agent):
    table, agent = Table(times=7), open_agent()
    server.answer = Oracle(table.look)
    decision = table.run(agent)
    assert (decision.done, decision.command, table.returns, table.rounds) == (True, None, 7, 4 * 7)
    assert decision.memory == ("7 of 7 repetitions confirmed", f"[x] {PICK}", f"[x] {PLACE}")
    assert len(server.requests) == table.rounds + 1 + 2 * 7  # One a round, and one second look a stage.
    assert agent.decide(table.view()).done
    assert len(server.requests) == table.rounds + 1 + 2 * 7


def test_each_stage_gets_its_own_point(server, open_agent):
    table, agent = Table(), open_agent(ttl_s=3, move_ttl_s=1)
    server.answer = Oracle(table.look)
    assert table.run(agent, rounds=2).command == Command(PICK, grasp=PLATE)
    decision = agent.decide(table.view())
    assert (decision.command, decision.ttl_s, decision.move_ttl_s) == (Command(PLACE, place=PLATE), 3, 1)
    assert decision.memory == ("0 of 3 repetitions confirmed", f"[x] {PICK}", f"[>] {PLACE}")


@pytest.mark.parametrize("trouble", [{}, {"air_grasps": [2]}, {"drops": [2]}], ids=["clean", "air grasp", "drop"])
def test_no_single_misreading_adds_or_loses_a_repetition(server, open_agent, trouble):
    def wrong_counts(confirm):
        agent, wrong = open_agent(confirm=confirm), 0
        for which in itertools.count():
            table = Table(times=2, episode=str(which), **trouble)
            server.answer = oracle = MisreadsOnce(table.look, which)
            wrong += not table.run(agent).done or table.returns != 2 or not table.look().on_plate
            if not oracle.misreports:
                break
        return wrong

    assert wrong_counts(confirm=True) == 0
    assert wrong_counts(confirm=False) > 0


def test_a_dropped_object_is_found_and_picked_up_again(server, open_agent):
    table = Table(times=2, drops=[1])
    server.answer = Oracle(table.look)
    assert table.run(open_agent()).memory[0] == "2 of 2 repetitions confirmed, 1 tried again"
    assert (table.returns, table.grasps) == (2, 3)


def test_a_vlm_that_always_says_yes_cannot_move_the_ledger_alone(server, open_agent):
    table, agent = Table(), open_agent()
    server.replies({"plan": [PICK, PLACE], "repeat": 3, "seen": True, "subtask": PLACE, "grasp": PLATE, "done": True})
    for _ in range(5):
        decision = agent.decide(table.view())
        table.play(None)
    assert decision.command == Command(PICK, grasp=PLATE)


def test_a_second_look_is_another_picture(server, open_agent):
    table, agent = Table(), open_agent()
    server.answer = Oracle(table.look)
    table.run(agent, rounds=3)
    first, second = server.requests[-2:]
    assert second.keys == ["seen"]
    assert first.parts[:-2] == second.parts[:-2]
    assert first.parts[-2] != second.parts[-2]


def test_a_lift_that_was_never_seen_low_still_counts(server, open_agent):
    table, agent = Table(), open_agent()
    server.answer = Oracle(table.look)
    table.run(agent, rounds=1)
    table.play(Command(PICK))  # The Agent is slow, and misses the gripper's way down.
    assert [table.run(agent, rounds=1).command.subtask for _ in range(3)] == [PICK, PICK, PLACE]


def test_stray_points_are_outvoted_and_a_moved_object_is_followed(server, open_agent):
    agent, here, there = open_agent(), (300, 600), (700, 200)
    points = [here, here, there, (305, 600), here, there, there]
    server.replies(*({"plan": [PICK], "seen": False, "grasp": point} for point in points))
    view = replace(Table().view(), instruction=PICK)
    assert [agent.decide(view).command.grasp for _ in points] == [here, here, here, (305, 600), here, here, there]


def test_the_next_object_is_located_in_the_same_round_and_earlier_places_are_recalled(server, open_agent):
    table, agent, plan = Table(), open_agent(), [PICK, PLACE, "pick up the cup", "place the cup where the bowl was"]
    table.instruction, oracle = "swap them", Oracle(table.look)
    cup = {"seen": False, "grasp": [900, 100], "subtask": "pick up the red cup", "move": [800, 90]}
    server.answer = lambda request: cup if "stage: 3." in request.text else oracle(request) | {"plan": plan}
    table.run(agent, rounds=4)
    still_opening = replace(table.view(), state=[*table.view().state[:7], 0.4])
    assert agent.decide(still_opening).command == Command("pick up the red cup", grasp=(900, 100), move=(800, 90))
    assert "Stage 1 took place at [300, 600]" in server.requests[-1].text


def test_a_repeated_stage_without_a_grasp_counts_only_when_its_result_comes_anew(server, open_agent):
    agent, view = open_agent(), replace(Table().view(), instruction="press the button twice")

    def round_(seen):
        server.replies({"plan": ["press the button"], "repeat": 2, "seen": seen, "move": [5, 6]})
        return agent.decide(view).memory[0][0]

    assert [round_(seen) for seen in (False, False, True, True, True, False, True)] == list("0011112")


def test_without_hints_no_point_is_asked_for_or_sent(server, open_agent):
    server.replies({"subtask": PICK, "grasp": [1, 2]})
    assert open_agent(hints=False).decide(Table().view()).command == Command(PICK)
    assert "grasp:" not in server.requests[0].text
    assert not {"grasp", "origin"} & {*server.requests[0].keys}


def test_five_key_replies_steer_directly_and_done_needs_a_second_look(server, open_agent):
    table, agent = Table(), open_agent()
    go = {"subtask": PICK, "grasp": [1, 2], "place": [3, 4], "move": [5, 6], "done": False}
    done = dict.fromkeys(go) | {"done": True}
    server.replies(go, done, go, go, go, go, done, done)
    decisions = [agent.decide(table.view()) for _ in range(4)]
    command = Command(PICK, (1, 2), (3, 4), (5, 6))
    assert [(d.command, d.done) for d in decisions] == [(command, False), (None, False), (command, False), (None, True)]


@pytest.mark.parametrize(
    ("stages", "count"),
    [([PICK, PLACE] * 3, "0 of 3 repetitions"), ([PICK, "shake it three times", PLACE], "0 of 3 stages")],
)
def test_a_count_may_be_spelled_out_in_the_plan(server, open_agent, stages, count):
    server.replies({"plan": stages})
    assert open_agent().decide(Table(times=3).view()).memory[0] == f"{count} confirmed"


def test_a_correction_is_taken_once_even_across_a_restart(server, open_agent, tmp_path):
    table = Table(times=4)
    server.answer = Oracle(table.look)
    table.run(open_agent(memory=str(tmp_path)), rounds=1)
    for _ in range(5):
        decision = open_agent(memory=str(tmp_path)).decide(replace(table.view(), correction=Correction(2, 16)))
        table.play(decision.command)
    assert (table.returns, decision.count) == (1, Count(3, 4))


@pytest.mark.parametrize(("rounds", "stage"), [(3, PLACE), (4, PICK)], ids=["carrying", "let go and not yet counted"])
def test_a_correction_keeps_the_stage_only_while_the_hand_holds_something(server, open_agent, rounds, stage):
    table, agent = Table(times=3), open_agent()
    server.answer = Oracle(table.look)
    table.run(agent, rounds=rounds)
    decision = agent.decide(replace(table.view(), correction=Correction(1, 16 * rounds)))
    assert (decision.command.subtask, decision.count) == (stage, Count(1, 3))
