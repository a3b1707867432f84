"""Where the task stands. Code keeps the count, and the VLM only reports what it sees."""

import math

from msgspec import field
from msgspec.structs import replace

from twoam.config import Settings
from twoam.grip import Grip
from twoam.messages import Point
from twoam.steering import Count
from twoam_agent.plan import Kind, Plan, kind_of

NEAR = 60.0
"""Points within this distance, of 1000, are taken to be the same thing."""
SIGHTINGS = 3
MISSES_BEFORE_RETRY = 2
"""Trying again after a place that had worked would add a repetition, so a miss must show in two frames."""


class Ledger(Settings, frozen=True):
    plan: Plan
    passed: int = 0
    """Stages confirmed, over all repetitions. Only the operator lowers it."""
    regrasping: bool = False
    """The object was dropped, and is being picked up again for the same place stage."""
    retries: int = 0
    misses: int = 0
    """Rounds in which the current stage was confirmed not to be reached."""
    hand: Grip = Grip()
    sightings: dict[int, tuple[Point, ...]] = field(default_factory=dict)
    """The latest points reported for each pick's object and each place's destination."""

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
        pick = self.plan.transfer(index)[0]
        return pick if self.regrasping and pick is not None else index

    @property
    def stage(self) -> str:
        return self.plan.stages[self.index]

    @property
    def kind(self) -> Kind:
        return kind_of(self.stage)

    def point(self, index: int) -> Point | None:
        """The newest sighting that another bears out, so that one stray point changes no object or destination."""
        points = self.sightings.get(index, ())
        return max(reversed(points), key=lambda p: sum(math.dist(p, q) <= NEAR for q in points), default=None)

    def sighted(self, grasp: Point | None, place: Point | None, keep: int = SIGHTINGS) -> "Ledger":
        sightings = dict(self.sightings)
        pick_index, place_index = self.plan.transfer(self.index)
        # Where an object is while it is carried says nothing about where to pick it up.
        is_free = self.hand.released or (self.kind == "pick" and self.point(self.index) is None)
        for index, point in [(pick_index, grasp if is_free else None), (place_index, place)]:
            if index is not None and point is not None and self.kind != "other":
                sightings[index] = (*sightings.get(index, ()), point)[-keep:]
        return replace(self, sightings=sightings)

    def possible(self, lift_m: float) -> bool:
        """Whether anything but the picture allows that the stage is over."""
        if self.kind == "pick":
            return self.hand.lifted(lift_m)
        if self.kind == "place":
            return self.hand.released
        # The result of an earlier repetition may still be in view, and must first be seen to go.
        first_time = self.repetitions == 0 and self.plan.stages.index(self.stage) == self.index
        return first_time or self.misses > 0

    def hinges_on(self, seen: bool | None, lift_m: float) -> bool:
        """Whether this reading matters enough to be confirmed."""
        possible = self.possible(lift_m)
        # When the gripper says that a stage is over, a wrong `no` would cost a round, and rounds are few.
        return possible if self.kind != "other" else seen != (not possible)

    def reached(self) -> "Ledger":
        return self._at(self.passed + (not self.regrasping))

    def corrected(self, repetitions: int, hand: Grip) -> "Ledger":
        """The next repetition starts from its first stage, unless the hand is in the middle of one."""
        stages = len(self.plan.stages)
        passed = repetitions * stages + (0 if hand.released else self.passed % stages)
        return replace(self, hand=hand)._at(min(passed, self.plan.length))

    def missed(self, patience: int = MISSES_BEFORE_RETRY) -> "Ledger":
        """A pick that failed simply goes on. A place that failed needs its object picked up again."""
        if self.kind == "place" and self.misses + 1 >= patience and self.plan.transfer(self.index)[0] is not None:
            return replace(self, regrasping=True, retries=self.retries + 1)._entered()._unsighted()
        return replace(self, misses=self.misses + 1)

    def lines(self) -> tuple[str, ...]:
        """For the operator. A stage starts with `[x]` when confirmed, `[>]` when current and `[ ]` when to come."""
        count = len(self.plan.stages)
        passed = count if self.finished else self.passed % count
        progress = f"{self.repetitions} of {self.plan.repeat} repetitions"
        if self.plan.repeat == 1:
            progress = f"{self.passed} of {count} stages"
        marks = [">" if i == self.index and not self.finished else "x" if i < passed else " " for i in range(count)]
        stages = [f"[{mark}] {stage}" for mark, stage in zip(marks, self.plan.stages, strict=True)]
        return (f"{progress} confirmed" + (f", {self.retries} tried again" if self.retries else ""), *stages)

    def _at(self, passed: int) -> "Ledger":
        ledger = replace(self, passed=passed, regrasping=False)._entered()
        if ledger.kind != "pick":
            return ledger
        # An object that was put back is where it was. Any other must be found again.
        place_index = ledger.plan.transfer(ledger.index)[1]
        origin, destination = ledger.point(ledger.index), None if place_index is None else ledger.point(place_index)
        return ledger if origin and destination and math.dist(origin, destination) <= NEAR else ledger._unsighted()

    def _entered(self) -> "Ledger":
        return replace(self, misses=0, hand=self.hand.afresh())

    def _unsighted(self) -> "Ledger":
        return replace(self, sightings={i: points for i, points in self.sightings.items() if i != self.index})
