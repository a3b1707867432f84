"""Where the task stands. Code keeps the count, and a model only reports what it sees."""

from msgspec.structs import replace

from twoam.config import Settings
from twoam.errors import InputError
from twoam.grip import Grip
from twoam.messages import Point
from twoam.steering import AgentView, Count
from twoam_agent.places import Places
from twoam_agent.plan import Plan, Stage, origin_of

LONGEST_ROUND_TICKS = 40
"""A round counts for no more, so that neither a slow VLM nor a pause uses up a stage's patience in a look or two."""


class Attempt(Settings, frozen=True, omit_defaults=True):
    """What has been seen since the current stage began."""

    ticks: int = 0
    seen_ticks: int = 0
    """For how long the stage has looked reached, without a break."""
    missed_at: int | None = None
    """When, in `ticks`, it was first confirmed not to be reached."""
    empty_at: int | None = None
    """Since when the gripper has looked empty."""
    vanished_at: int | None = None
    """Since when an object that was let go has been nowhere else than at its hidden destination."""
    slipped: bool = False
    """The object left a gripper that had not opened."""


class Question(Settings, frozen=True):
    """Why the arm is held until the operator resumes."""

    text: str
    frame: int
    vouches: bool = False
    """Resuming says that the stage is done. Otherwise it is tried again."""


class Ledger(Settings, frozen=True):
    plan: Plan
    passed: int = 0
    """Stages confirmed, over all repetitions. Only the operator lowers it."""
    regrasping: bool = False
    """The object was dropped, and is being taken again for the same stage."""
    failures: int = 0
    """Of the current stage."""
    retries: int = 0
    revisions: int = 0
    hand: Grip = Grip()
    attempt: Attempt = Attempt()
    places: Places = Places()
    question: Question | None = None

    @property
    def finished(self) -> bool:
        return self.passed >= self.plan.length

    @property
    def repetitions(self) -> int:
        """How many are complete."""
        return self.passed // len(self.plan.stages)

    @property
    def count(self) -> Count:
        return Count(self.repetitions, self.plan.repeat)

    @property
    def index(self) -> int:
        """The stage to work on."""
        index = self.passed % len(self.plan.stages)
        taker = self.plan.taker(index)
        return taker if self.regrasping and taker is not None else index

    @property
    def stage(self) -> Stage:
        return self.plan.stages[self.index]

    @property
    def object(self) -> str | None:
        """The name of what is being taken or carried."""
        return self.plan.target(self.plan.taker(self.index))

    @property
    def destination(self) -> str | None:
        return self.plan.target(self.plan.placer(self.index))

    @property
    def point(self) -> Point | None:
        return self.places.point(self.plan.target(self.index))

    @property
    def carries(self) -> bool:
        """Whether the gripper should be full as the stage begins."""
        return self.stage.do == "place" or (self.stage.do == "other" and self.object is not None)

    @property
    def lacks_origin(self) -> bool:
        """Whether a later stage needs to know what this one's object stands on, and now is the time to look."""
        wanted = not self.regrasping and self.plan.returner(self.index) is not None
        return wanted and not self.places.is_settled(origin_of(self.index))

    @property
    def done_before(self) -> bool:
        return self.repetitions > 0 or self.plan.stages.index(self.stage) < self.index

    @property
    def stages_done(self) -> tuple[int, int]:
        """The complete repetitions, and the stages of the one that is under way, or that has just ended the plan."""
        stages = len(self.plan.stages)
        return (self.plan.repeat - 1, stages) if self.finished else divmod(self.passed, stages)

    def at(self, view: AgentView) -> "Ledger":
        ticks = min(max(view.frame - self.hand.tick, 0), LONGEST_ROUND_TICKS)
        ledger = replace(self, hand=self.hand.after(view.state, view.frame, view.rise_m))
        return ledger.noting(ticks=self.attempt.ticks + ticks)

    def noting(self, **seen: int | None) -> "Ledger":
        return replace(self, attempt=replace(self.attempt, **seen))

    def reached(self) -> "Ledger":
        if self.regrasping:
            return replace(self, regrasping=False)._entered()
        return replace(self, places=self.places.after(self.plan, self.index))._moved_to(self.passed + 1)

    def dropped(self, point: Point | None) -> "Ledger":
        """The object must be taken again, from `point` if it has been seen."""
        places = self.places.without(self.object).sighted(self.object, point)
        counts = {"failures": self.failures + 1, "retries": self.retries + 1}
        return replace(self, regrasping=True, places=places, **counts)._entered()

    def asking(self, text: str, vouches: bool = False) -> "Ledger":
        return replace(self, question=Question(text, self.hand.tick, vouches))

    def resumed(self) -> "Ledger":
        vouched = self.question is not None and self.question.vouches
        ledger = replace(self, question=None, failures=0, attempt=Attempt())
        return ledger.reached() if vouched else ledger

    def corrected(self, repetitions: int, hand: Grip) -> "Ledger":
        """The next repetition starts from its first stage, unless the hand is in the middle of one."""
        stages = len(self.plan.stages)
        passed = repetitions * stages + (0 if hand.released else self.passed % stages)
        ledger = replace(self, hand=hand, question=None)
        if hand.released and self.stage.do == "place":
            ledger = replace(ledger, places=self.places.without(self.object))  # Nobody saw where it was let go.
        ledger = ledger._moved_to(min(passed, self.plan.length))
        # Someone who was asked for help may have a hand in the scene, so only resuming moves the arm.
        waits = self.question is not None and not ledger.finished
        return ledger.asking("the count is corrected. Resume to carry on") if waits else ledger

    def revised(self, plan: Plan) -> "Ledger":
        """The same progress under another plan, which must keep the stages that are done."""
        repetitions, done = self.stages_done
        if [stage.do for stage in plan.stages[:done]] != [stage.do for stage in self.plan.stages[:done]]:
            raise InputError(f"the plan must begin with the {done} stages that are done")
        passed = repetitions * len(plan.stages) + done
        if passed >= plan.length and not self.finished:
            raise InputError(f"the plan leaves nothing to do, as {repetitions} repetitions and {done} stages are done")
        kept = [
            i
            for i, pair in enumerate(zip(plan.stages, self.plan.stages, strict=False))
            if i < done or len({*pair}) == 1
        ]
        names = {name for index in kept for name in (self.plan.target(index), origin_of(index))}
        places = self.places.without(*self.places.sightings.keys() - names)
        regrasping = self.regrasping and plan.taker(done % len(plan.stages)) not in (None, done)
        counts = {"retries": self.retries, "revisions": self.revisions + 1}
        return replace(Ledger(plan, min(passed, plan.length), regrasping, hand=self.hand, places=places), **counts)

    def lines(self) -> tuple[str, ...]:
        """For the operator. A stage starts with `[x]` when confirmed, `[>]` when current and `[ ]` when to come."""
        count, passed = len(self.plan.stages), self.stages_done[1]
        progress = f"{self.repetitions} of {self.plan.repeat} repetitions"
        if self.plan.repeat == 1:
            progress = f"{self.passed} of {count} stages"
        marks = [">" if i == self.index and not self.finished else "x" if i < passed else " " for i in range(count)]
        stages = [f"[{mark}] {stage.say}" for mark, stage in zip(marks, self.plan.stages, strict=True)]
        remarks = f", {self.retries} tried again" * bool(self.retries) + ", plan revised" * bool(self.revisions)
        return (f"{progress} confirmed{remarks}", *stages)

    def _moved_to(self, passed: int) -> "Ledger":
        begins_anew = passed % len(self.plan.stages) == 0 and passed != self.passed
        places = (
            self.places.for_next_repetition(self.plan) if begins_anew and passed < self.plan.length else self.places
        )
        return replace(self, passed=passed, regrasping=False, failures=0, places=places)._entered()

    def _entered(self) -> "Ledger":
        return replace(self, attempt=Attempt(), hand=self.hand.afresh())
