"""Tasks and plans beyond lifting a bowl. Each ends rightly, or with the operator asked."""

import numpy as np
import pytest
from msgspec.structs import replace

from support.table import ELSEWHERE, HIGH_M, LOW_M, PLATE, Table
from support.vlm import Oracle, stage
from twoam import Command
from twoam.steering import AgentView, Correction, Count

PICK, PLACE = stage("pick", "pick up the bowl"), stage("place", "place the bowl on the plate")


class Played:
    """A robot whose state, and a VLM whose answers, the test gives round by round."""

    def __init__(self, server, agent, plan, **more):
        self.server, self.agent, self.proposal = server, agent, {"plan": plan} | more
        self.frame, self.answered = 0, None

    def round(self, closure=0.0, height_m=LOW_M, seen=False, correction=None, **answers):
        self.server.replies(self.proposal | {"seen": seen} | answers)
        state = np.array([0.5, 0, height_m, 1, 0, 0, 0, closure], np.float32)
        view = AgentView("e", self.frame, "do it", np.zeros((8, 8, 3), np.uint8), state, correction, 0.0, self.answered)
        self.frame += 16
        self.last = self.agent.decide(view)
        return self.last

    def until_asked(self, **state):
        """How many rounds gave a command first."""
        return next(rounds for rounds in range(100) if self.round(**state).question)

    def resume(self, **state):
        self.answered = self.last.frame
        return self.round(**state)


@pytest.fixture
def played(server, open_agent):
    return lambda *plan, options=(), **more: Played(server, open_agent(**dict(options)), plan, **more)


def with_plan(oracle, *plan, **more):
    return lambda request: oracle(request) | {"plan": plan} | more


@pytest.mark.parametrize("hidden", [True, False])
def test_an_object_that_cannot_be_seen_at_its_destination_is_placed_once(played, hidden):
    task = played(PICK, stage("place", "put it in the box", hidden=hidden))
    task.round(grasp=ELSEWHERE, place=PLATE)
    task.round(0.9, HIGH_M, seen=True)
    if hidden:
        assert [task.round().done for _ in range(2)] == [False, True]
        return
    assert task.until_asked() == 3
    assert "cannot be seen" in task.last.question
    assert task.resume().done


def test_a_hidden_destination_does_not_excuse_an_object_that_is_seen_elsewhere(played):
    task = played(PICK, stage("place", "put it in the box", hidden=True))
    task.round(grasp=ELSEWHERE, place=PLATE)
    task.round(0.9, HIGH_M, seen=True)
    assert not any(task.round(grasp=point).done for point in (None, (700, 700)))  # The arm hid it at first.
    assert task.round(grasp=(700, 700)).command == Command(PICK["say"], grasp=(700, 700))


def test_retries_are_bounded_and_the_operator_grants_more(server, open_agent):
    table, agent = Table(times=1, drops=range(1, 6)), open_agent()
    server.answer = Oracle(table.look)
    decision = table.run(agent, rounds=40)
    assert (table.releases, decision.command, decision.done) == (4, None, False)
    assert "failed 4 times" in decision.question
    asked = len(server.requests)
    assert table.run(agent, rounds=3).question == decision.question
    assert len(server.requests) == asked  # Waiting is free.
    table.play(agent.decide(replace(table.view(), answered=decision.frame)).command)
    assert (table.run(agent).done, table.releases, table.returns) == (True, 6, 1)


def test_a_button_whose_presses_show_is_pressed_three_times(played):
    task = played(stage("other", "press the button"), repeat=3)
    counts = [task.round(seen=seen).count.done for seen in (False, True, True, False, True, False, True)]
    assert (counts, task.last.done) == ([0, 1, 1, 1, 2, 2, 3], True)


def test_presses_too_brief_to_see_end_in_a_question(played):
    task = played(stage("other", "press the button"), repeat=3)
    assert task.until_asked() == 10
    assert "not seen done" in task.last.question
    assert task.round(correction=Correction(2, 0)).question == "the count is corrected. Resume to carry on"
    assert (task.resume().command, task.last.count) == (Command("press the button"), Count(2, 3))


def test_a_table_that_stays_clean_is_not_wiped_for_ever(played):
    task = played(stage("other", "wipe the table"), repeat=2)
    task.round()
    assert task.round(seen=True).count == Count(1, 2)
    assert task.until_asked(seen=True) == 2
    assert task.resume(seen=True).done


def test_a_handle_is_kept_hold_of_and_taken_again_if_it_slips(played):
    task = played(
        stage("grasp", "grasp the handle"), stage("other", "pull the drawer open"), stage("release", "let go")
    )
    assert task.round(grasp=PLATE).command == Command("grasp the handle", grasp=PLATE)
    assert task.round(0.7, seen=True).command.subtask == "pull the drawer open"
    assert task.round(0.7, held=True).command.subtask == "pull the drawer open"
    assert task.round(1.0, held=False, grasp=ELSEWHERE).command == Command("grasp the handle", grasp=ELSEWHERE)
    task.round()
    assert task.round(0.7, seen=True).command.subtask == "pull the drawer open"
    assert task.round(0.7, seen=True).command == Command("let go")
    assert not task.round(0.7, seen=True).done
    assert task.round().done


def test_a_75_mm_object_in_an_80_mm_gripper(played):
    task, closure = played(PICK, PLACE), 1 - 75 / 80
    task.round(grasp=PLATE, place=PLATE)
    assert task.round(closure, HIGH_M, seen=True).command.place == PLATE
    assert not task.round(closure, seen=True, held=True).done
    assert task.round(seen=True).done


@pytest.mark.parametrize("closure", [1.0, 0.9], ids=["the fingers close further", "they show nothing"])
def test_an_object_that_slips_from_a_shut_hand_is_picked_up_again(played, closure):
    task = played(PICK, PLACE, repeat=2)
    task.round(grasp=PLATE, place=PLATE)
    task.round(0.9, HIGH_M, seen=True)
    commands = [task.round(closure, HIGH_M, held=False, grasp=ELSEWHERE).command for _ in range(3)]
    assert (commands[-1], task.last.count) == (Command(PICK["say"], grasp=ELSEWHERE), Count(0, 2))


def test_an_object_that_slips_onto_its_destination_is_placed(played):
    task = played(PICK, PLACE)
    task.round(grasp=ELSEWHERE, place=PLATE)
    task.round(0.9, HIGH_M, seen=True)
    assert task.round(1.0, HIGH_M, seen=True, held=False).done


def test_a_vlm_that_never_notices_a_slip_ends_in_a_question(played):
    task = played(PICK, PLACE)
    task.round(grasp=PLATE)
    task.round(0.9, HIGH_M, seen=True)
    assert task.until_asked(closure=1.0, height_m=HIGH_M) == 29


def test_a_plan_without_its_place_stage_is_not_done_while_holding(played):
    task = played(PICK)
    task.round(grasp=PLATE)
    assert "gripper still full" in task.round(0.9, HIGH_M, seen=True).question
    assert task.resume(closure=0.9, height_m=HIGH_M).done


def test_a_plan_may_mean_to_end_holding(played):
    task = played(PICK, ends_holding=True)
    task.round(grasp=PLATE)
    assert task.round(0.9, HIGH_M, seen=True).done


def test_the_vlm_adds_the_stage_that_its_plan_lacked(played):
    task = played(PICK)
    task.round(grasp=PLATE)
    decision = task.round(0.9, HIGH_M, seen=True, plan=[PICK, PLACE], place=ELSEWHERE)
    assert decision.command == Command(PLACE["say"], place=ELSEWHERE)
    assert decision.memory[0] == "1 of 2 stages confirmed, plan revised"


def test_a_wrong_count_is_revised_without_losing_what_is_done(server, open_agent):
    table, agent = Table(times=5), open_agent()
    server.answer = with_plan(Oracle(table.look), PICK, PLACE, repeat=3)
    assert table.run(agent, rounds=10).count == Count(2, 3)
    server.answer = with_plan(Oracle(table.look), PICK, PLACE, replan=True)
    assert (table.run(agent).count, table.returns) == (Count(5, 5), 5)


@pytest.mark.parametrize("shorter", [[PICK], [stage("other", "wave"), PICK, PLACE]], ids=["the rest", "the past"])
def test_a_revision_may_drop_neither_the_work_to_do_nor_the_work_done(played, shorter):
    task = played(PICK, PLACE)
    task.round(grasp=PLATE)
    task.round(0.9, HIGH_M, seen=True)
    task.until_asked(closure=0.9, plan=shorter, ends_holding=True)
    assert task.last.memory == ("1 of 2 stages confirmed", f"[x] {PICK['say']}", f"[>] {PLACE['say']}")


def test_twenty_five_times(server, open_agent):
    table = Table()
    table.instruction = "lift the bowl and place it back twenty-five times"
    server.answer = with_plan(Oracle(table.look), PICK, PLACE, repeat=25)
    assert (table.run(open_agent(), rounds=110).done, table.returns) == (True, 25)


@pytest.mark.parametrize(
    "stages",
    [
        {"take the bowl": "pick", "put it on the plate": "place"},
        {"grasp the bowl": "grasp", "lift it": "pick", "place it on the plate": "place"},
        {"grasp the bowl": "grasp", "lift it": "other", "place it on the plate": "place"},
        {"pick up the bowl": "pick", "set it down": "place"},
        {"ボウルを持ち上げる": "pick", "Stell sie zurück": "place"},
    ],
    ids=lambda stages: ", ".join(stages.values()),
)
def test_wording_is_free(played, stages):
    task = played(*(stage(do, say) for say, do in stages.items()))
    states = {"grasp": (0.9, LOW_M), "pick": (0.9, HIGH_M), "other": (0.9, HIGH_M), "place": (0, LOW_M)}
    decisions = [task.round(grasp=PLATE), *(task.round(*states[do], seen=True) for do in stages.values())]
    assert [decision.command.subtask for decision in decisions[:-1]] == list(stages)
    assert decisions[-1].done


def test_memory_supplies_a_point_that_the_vlm_is_not_asked_for(server, played):
    back = stage("pick", "take it again", at="object of 1"), stage("place", "put it back", at="origin of 1")
    task, bottle, stray = played(PICK, PLACE, *back), (300, 530), (900, 900)
    task.round(grasp=bottle, origin=PLATE, place=ELSEWHERE)
    task.round(0.9, HIGH_M, seen=True)
    asked = len(server.requests)
    assert task.round(seen=True).command.grasp == (500, 780)  # As far above this plate as it stood above its own.
    assert len(server.requests) == asked + 2  # The look, and its confirmation.
    assert [task.round(grasp=stray).command.grasp for _ in range(3)] == [(500, 780)] * 3
    task.round(0.9, HIGH_M, seen=True)
    assert [task.round(0.9, place=stray).command.place for _ in range(3)] == [PLATE] * 3


def test_what_the_operator_does_while_asked_counts_and_moves_nothing(played):
    task = played(PICK, PLACE, repeat=2)
    task.until_asked(grasp=PLATE, place=PLATE)
    task.round(0.9, HIGH_M, seen=True)
    assert (task.round(seen=True).count, task.last.command) == (Count(1, 2), None)
    assert task.resume().command == Command(PICK["say"], grasp=PLATE)


def test_without_the_ledger_no_plan_is_asked_for_or_taken(server, played):
    task = played(PICK, PLACE, options={"ledger": False})
    assert (task.round(subtask="wave").command, task.last.count) == (Command("wave"), None)
    assert server.requests[0].keys == ["subtask", "grasp", "place", "move", "done"]


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ([PLACE], "gripper is empty"),
        ([PICK, PLACE | {"at": "origin of 2"}], "not an earlier"),
        ([{"do": "x"}], "schema"),
    ],
)
def test_the_vlm_is_told_why_its_plan_is_refused(server, open_agent, plan, reason):
    server.replies({"plan": plan}, {"plan": [PICK, PLACE]})
    assert open_agent().decide(Table().view()).count == Count(0, 1)
    assert reason in server.requests[1].text
