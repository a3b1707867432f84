"""One round under a plan: take a look, settle the ledger, and give one command. Both Agents share it."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

from msgspec.structs import replace

from twoam.grip import Grip
from twoam.messages import Command, Point
from twoam.steering import AgentView
from twoam_agent.ledger import Ledger
from twoam_agent.options import LedgerOptions
from twoam_agent.places import NEAR, STANDS_WITHIN
from twoam_agent.plan import TAKING

SETTLE_TICKS = 15
"""An object that is falling or rocking has not yet missed, and a retry after a place that worked adds a repetition."""
DOUBT_TICKS = 3 * SETTLE_TICKS
"""For an object that seems to be in the right place or nowhere, while the arm draws back and uncovers it."""
ASIDE = 30.0
"""An object this far, of 1000, from where it should rest is plainly not there."""
MAX_REVISIONS = 2


class Reading(NamedTuple):
    """What one look says of the current stage. None is no answer."""

    seen: bool | None = None
    """The stage's outcome shows."""
    held: bool | None = None
    grasp: Point | None = None
    """Where the object is."""
    place: Point | None = None
    subtask: str | None = None
    move: Point | None = None
    replan: bool | None = None


class Observer(Protocol):
    """Answers `where is it` and `is it reached` about one view."""

    steady_ticks: int
    """For how long a yes must last. One that is asked on every tick would otherwise end a stage on a flicker."""
    needs_point: bool
    """Whether a stage waits for its point, since its words alone do not say which thing is meant."""
    points: bool
    """Whether it says where an object is whenever it can see it."""

    def read(self, ledger: Ledger) -> tuple[Ledger, Reading]:
        """The ledger with what was sighted, and the answers."""
        ...

    def confirm(self, ledger: Ledger, key: Literal["seen", "held", "replan"], first: bool | None) -> bool | None:
        """The answer after further looks. None leaves it to the next round."""
        ...


Reviser = Callable[[Ledger, str], Ledger | None]
"""From a ledger and its trouble to the ledger under a better plan, if there is one."""


class Note(NamedTuple):
    text: str
    pictured: bool = False


class Round:
    """After `run`, `ledger` and `notes` say what happened."""

    def __init__(
        self, view: AgentView, ledger: Ledger, observer: Observer, options: LedgerOptions, revise: Reviser | None = None
    ) -> None:
        self._view, self._observer, self._options, self._revise = view, observer, options, revise
        self._before = ledger
        self.ledger = ledger.at(view)
        self._ticks = self.ledger.attempt.ticks - ledger.attempt.ticks
        self.notes: list[Note] = []

    def run(self) -> Command | None:
        question = self.ledger.question
        if question is not None and not self._view.answers(question.frame):
            self._watch_the_operator()
            return None
        if question is not None:
            self.ledger = self.ledger.resumed()
            self.notes.append(Note("The operator said to carry on."))
            return self.begin()
        before, reading = self._observer.read(self.ledger)
        self.ledger = before
        self._settle(reading)
        if self.ledger.question is None:
            self._check_progress()
        self._try_another_plan(reading)
        ledger = self.ledger
        if (ledger.plan, ledger.passed, ledger.regrasping) == (before.plan, before.passed, before.regrasping):
            return self.steer(reading)
        return self.begin()

    def begin(self) -> Command | None:
        """A stage starts in the round that ends the last. Where its point is known already, that takes no look."""
        ledger, reading = self.ledger, Reading()
        if ledger.finished or ledger.question is not None:
            return None
        has_point = ledger.plan.target(ledger.index) is not None
        if self._observer.points and ((has_point and ledger.point is None) or ledger.stage.do == "other"):
            self.ledger, reading = self._observer.read(ledger)
        return self.steer(reading)

    def steer(self, reading: Reading) -> Command | None:
        """A VLM may reword a stage and add a move hint, but only the ledger changes the stage."""
        ledger, stage, point = self.ledger, self.ledger.stage, self.ledger.point
        if ledger.question is not None or self._lacks_point():
            return None
        others = {other.say for other in ledger.plan.stages} - {stage.say}
        in_step = not reading.seen and reading.subtask not in others
        subtask, move = (reading.subtask or stage.say, reading.move) if in_step else (stage.say, None)
        if not self._options.hints or stage.do == "release":
            return Command(subtask)
        if stage.do in TAKING:
            return Command(subtask, grasp=point, move=move)
        if stage.do == "place":
            return Command(subtask, place=point, move=move)
        return Command(subtask, reading.grasp, reading.place, point or move)

    def _settle(self, reading: Reading) -> None:
        """A stage ends when the robot's state and the picture agree."""
        seen_ticks = self.ledger.attempt.seen_ticks + self._ticks if reading.seen else 0
        self.ledger = self.ledger.noting(seen_ticks=seen_ticks)
        let_go = self.ledger.carries and self._has_let_go(reading)
        ledger, stage = self.ledger, self.ledger.stage
        if (reading.seen and not self._options.confirm) or (stage.do == "release" and ledger.hand.released):
            self._reach()
        elif stage.do == "other":
            self._settle_other(reading, let_go)
        elif stage.do == "place" and let_go:
            self._settle_place(reading)
        elif stage.do in TAKING:
            lift_m = self._options.lift_m if stage.lift_m is None else stage.lift_m
            # When the gripper says that a stage is over, a wrong `no` would cost a round, so that is confirmed too.
            possible = ledger.hand.lifted(lift_m if stage.do == "pick" else 0)
            if possible and self._confirm("seen", reading.seen) and seen_ticks >= self._observer.steady_ticks:
                self._reach()

    def _has_let_go(self, reading: Reading) -> bool:
        """The gripper has opened. Or it looks empty, and either its fingers have moved or it goes on looking so."""
        hand, attempt = self.ledger.hand, self.ledger.attempt
        if hand.released:
            return True
        if reading.held is not False or self._confirm("held", False) is not False:
            self.ledger = self.ledger.noting(empty_at=None)
            if reading.held and self.ledger.stage.do == "place":
                self.ledger = self.ledger.noting(missed_at=None, slipped=False)
            return False
        empty_at = _since(attempt.empty_at, attempt.ticks)
        slipped = not hand.loosened and (hand.tightened or attempt.ticks - empty_at >= SETTLE_TICKS)
        self.ledger = self.ledger.noting(empty_at=empty_at, slipped=attempt.slipped or slipped)
        return slipped or hand.loosened

    def _settle_place(self, reading: Reading) -> None:
        ledger, attempt, steady_ticks = self.ledger, self.ledger.attempt, self._observer.steady_ticks
        rest = ledger.places.resting(ledger.object, ledger.destination)
        away = 0.0 if reading.grasp is None or rest is None else math.dist(reading.grasp, rest)
        seen = self._confirm("seen", reading.seen)
        if steady_ticks and (attempt.slipped or away > STANDS_WITHIN):
            steady_ticks += self._ticks  # One that fell, or shows elsewhere too, is seldom in place. Look twice.
        if seen:
            if attempt.seen_ticks >= steady_ticks:
                self._reach()
        elif ledger.stage.hidden and not attempt.slipped and away <= NEAR:
            vanished_at = _since(attempt.vanished_at, attempt.ticks)
            self.ledger = ledger.noting(vanished_at=vanished_at, missed_at=None)
            if attempt.ticks - vanished_at >= SETTLE_TICKS:
                self._reach()
        elif seen is False:
            missed_at = _since(attempt.missed_at, attempt.ticks)
            self.ledger = ledger.noting(vanished_at=None, missed_at=missed_at)
            if self._options.confirm and attempt.ticks - missed_at < (SETTLE_TICKS if away > ASIDE else DOUBT_TICKS):
                return
            if reading.grasp is None and self._observer.points:
                self._ask("the object was let go and cannot be seen. See that it is in place, and resume", vouches=True)
            else:
                self._retry(reading.grasp)

    def _settle_other(self, reading: Reading, let_go: bool) -> None:
        """The result of an earlier repetition may still be in view, and must first be seen to go."""
        ledger = self.ledger
        possible = not ledger.done_before or ledger.attempt.missed_at is not None
        seen = reading.seen if reading.seen == (not possible) else self._confirm("seen", reading.seen)
        if seen and possible:
            self._reach()
        elif let_go:
            self._retry(reading.grasp)
        elif seen is False and not possible:
            self.ledger = ledger.noting(missed_at=ledger.attempt.ticks)
        elif not possible and ledger.attempt.ticks >= (ledger.stage.patience_ticks or DOUBT_TICKS):
            self._ask("it still looks done from last time, so cannot be counted. Resume to count it once", vouches=True)

    def _check_progress(self) -> None:
        ledger = self.ledger
        if ledger.finished:
            if ledger.plan.lacks_an_ending:
                self.ledger = ledger.asking("the plan has ended with the gripper still full. Resume to end the task so")
            return
        patience = self._options.patience_ticks
        if ledger.stage.do == "other" and (ledger.plan.repeat > 1 or ledger.done_before):
            patience //= 3  # A result that is too brief to see leaves the policy repeating it, uncounted.
        if self._lacks_point() and ledger.attempt.ticks >= DOUBT_TICKS:
            self._ask("nothing in view fits it. Put that right, and resume")
        elif ledger.attempt.ticks >= (ledger.stage.patience_ticks or patience):
            self._ask(f"not seen done after {ledger.attempt.ticks} ticks. Resume to try again")

    def _try_another_plan(self, reading: Reading) -> None:
        ledger, question = self.ledger, self.ledger.question
        if self._revise is None or ledger.revisions >= MAX_REVISIONS:
            return
        if question is not None:
            trouble = question.text.rpartition(". ")[0]  # The last sentence is for the operator.
        elif reading.replan and not ledger.finished and self._confirm("replan", True):
            trouble = "you said that the plan is wrong"
        else:
            return
        if (revised := self._revise(ledger, trouble)) is not None:
            self.ledger = revised
            self.notes.append(Note(f"The plan was revised. Its trouble: {trouble}"))

    def _watch_the_operator(self) -> None:
        """What the operator does with the arm counts. A still arm costs no look, and only resuming ends the wait."""
        held = self.ledger
        if held.finished or not _has_moved(self._before.hand, held.hand):
            return
        self.ledger, reading = self._observer.read(held)
        self._settle(reading)
        if (self.ledger.passed, self.ledger.regrasping) == (held.passed, held.regrasping):
            self.ledger = replace(self.ledger, question=held.question)
        else:
            self.ledger = self.ledger.asking("what the operator did is noted. Resume to carry on")

    def _lacks_point(self) -> bool:
        return self._observer.needs_point and self.ledger.point is None and self.ledger.stage.do != "release"

    def _confirm(self, key: Literal["seen", "held", "replan"], first: bool | None) -> bool | None:
        return self._observer.confirm(self.ledger, key, first) if self._options.confirm else first

    def _reach(self) -> None:
        ledger = self.ledger
        text = f"Done in repetition {ledger.repetitions + 1}: {ledger.stage.say}"
        self.notes.append(Note(text, pictured=ledger.stage.do not in TAKING))
        self.ledger = ledger.reached()

    def _retry(self, point: Point | None) -> None:
        ledger = self.ledger
        if ledger.object is None:
            self._ask("it failed, and the plan has no stage that picks the object up. Put it there, and resume", True)
            return
        self.notes.append(Note(f"Failed, to be tried again: {ledger.stage.say}", pictured=True))
        self.ledger = ledger.dropped(point)
        if ledger.failures >= self._options.retries:
            text = f'"{ledger.stage.say}": failed {ledger.failures + 1} times. Resume to try again'
            self.ledger = self.ledger.asking(text)

    def _ask(self, text: str, vouches: bool = False) -> None:
        self.ledger = self.ledger.asking(f'"{self.ledger.stage.say}": {text}', vouches)


def _since(began: int | None, now: int) -> int:
    return now if began is None else began


def _has_moved(before: Grip, now: Grip) -> bool:
    return max(abs(now.closure - before.closure), abs(now.height_m - before.height_m)) > 0.002
