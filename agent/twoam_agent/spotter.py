"""The eyes as an observer: from the candidates that they give to the things that a plan means."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec.structs import replace

from twoam.messages import Array, Point
from twoam.steering import AgentView
from twoam_agent.eyes import Candidate, Sight
from twoam_agent.ledger import Ledger
from twoam_agent.places import NEAR, STANDS_WITHIN, Places
from twoam_agent.plan import TAKING, Plan, origin_of
from twoam_agent.round import ASIDE, Reading

SURE_SHARE, SURE_OF_BEST = 0.06, 0.15
"""A weaker candidate may bear out a remembered point, but names nothing new."""
_UNDER = (25.0, -10.0, 100.0)
"""What an object stands on is at most this far to its side, and between these below it in the picture."""


class Looking(Protocol):
    """What the Agent needs of `Eyes`."""

    @property
    def words(self) -> Sequence[str]: ...

    def look(self, image: Array, state: Array, subtasks: Sequence[str]) -> list[Sight]: ...

    def unknown_words(self, subtask: str) -> list[str]: ...


def beyond(eyes: Looking, plan: Plan) -> str | None:
    """Why these eyes cannot follow this plan, if they cannot."""
    for number, stage in enumerate(plan.stages, 1):
        if stage.do == "other":
            return f"stage {number} is of the kind `other`, and the eyes judge only taking hold and letting go"
        if stage.do != "release" and (words := eyes.unknown_words(stage.say)):
            return f"the eyes were not trained on `{words[0]}`, in stage {number}"
    return None


class Spotter:
    steady_ticks, needs_point, points = 3, True, True

    def __init__(self, eyes: Looking, view: AgentView, lift_m: float) -> None:
        self._eyes, self._view, self._lift_m = eyes, view, lift_m
        self._sights: dict[str, Sight] = {}

    def read(self, ledger: Ledger) -> tuple[Ledger, Reading]:
        sentences = sorted({stage.say for stage in ledger.plan.stages if stage.do != "release"})
        if sentences != list(self._sights):
            sights = self._eyes.look(self._view.image, self._view.state, sentences)
            self._sights = dict(zip(sentences, sights, strict=True))
        if ledger.stage.do == "release":
            return ledger, Reading()
        held = self._sights[ledger.stage.say].holding
        ledger = replace(ledger, places=self._bound(ledger, held))
        return self._placing(ledger, held) if ledger.stage.do == "place" else self._taking(ledger, held)

    def confirm(self, ledger: Ledger, key: str, first: bool | None) -> bool | None:
        """The same picture would get the same answer."""
        return first

    def _taking(self, ledger: Ledger, held: bool) -> tuple[Ledger, Reading]:
        stage, point = ledger.stage, ledger.point
        if not held:
            found = self._find_object(ledger, point or ledger.places.resting(ledger.object, ledger.destination))
            if point is None and not ledger.regrasping:
                found = None  # No candidate passed the stage's selectors.
            return replace(ledger, places=ledger.places.sighted(ledger.object, found)), Reading(False, held, found)
        candidates = self._sights[stage.say].candidates
        there = _nearest(candidates, point, ASIDE)
        # A like object in the gripper is the wrong one, if the right one still stands in its place.
        taken = (
            there is None
            or there.reached
            or (there not in self._sure(stage.say) and any(c.reached for c in candidates))
        )
        # The eyes say what is in the gripper, but not that it is clear of the table.
        lift_m = 0 if stage.do == "grasp" else self._lift_m if stage.lift_m is None else stage.lift_m
        return ledger, Reading(taken and ledger.hand.rise_m >= lift_m / 2, held)

    def _placing(self, ledger: Ledger, held: bool) -> tuple[Ledger, Reading]:
        point, rest = ledger.point, ledger.places.resting(ledger.object, ledger.destination)
        destination = _nearest(self._sights[ledger.stage.say].candidates, point, NEAR)
        found = None if held and not ledger.hand.released else self._find_object(ledger, rest)
        if destination is None or point is None:  # The object and the arm may hide it.
            return ledger, Reading(bool(found and rest and math.dist(found, rest) <= ASIDE), held, found)
        # The first view had the clearest sight of it, so only a destination that has plainly moved is followed.
        moved = destination.share >= SURE_SHARE and math.dist(destination.point, point) > ASIDE
        places = ledger.places.sighted(ledger.destination, destination.point if moved else point)
        # Of an object that cannot be seen in place, the flag is a guess. The object in plain view elsewhere is not.
        elsewhere = ledger.stage.hidden and found is not None and math.dist(found, point) > 2 * NEAR
        return replace(ledger, places=places), Reading(destination.reached and not elsewhere, held, found)

    def _find_object(self, ledger: Ledger, expected: Point | None) -> Point | None:
        """The candidate nearest to where it is expected, among those that are not another known object."""
        plan, places, taker = ledger.plan, ledger.places, ledger.plan.taker(ledger.index)
        if taker is None or expected is None:
            return None
        say = plan.stages[taker].say
        alike = {plan.target(index) for index, stage in enumerate(plan.stages) if stage.say == say} - {ledger.object}
        free = list(self._sights[say].candidates)
        for other in filter(None, (*map(places.point, alike), *places.bystanders.get(say, ()), *places.delivered)):
            its = _nearest(free, other, NEAR)
            if its is not None and math.dist(its.point, other) < math.dist(its.point, expected):
                free.remove(its)
        found = _nearest(free, expected, ASIDE) or _nearest([c for c in self._sure(say) if c in free], expected)
        return None if found is None else found.point

    def _bound(self, ledger: Ledger, held: bool) -> Places:
        """The arm hides things later, so all that can be is bound before the first grasp, and from one view."""
        plan, places = ledger.plan, ledger.places
        if ledger.index == 0 and not ledger.regrasping and not held:
            surveyed = self._survey(plan, Places(delivered=places.delivered))
            places = surveyed if len(surveyed.sightings) > len(places.sightings) else places
        if ledger.stage.do in TAKING and not ledger.regrasping and not held:
            places = self._bind(plan, places, ledger.index)
        placer = plan.placer(ledger.index)
        return places if placer is None else self._bind(plan, places, placer)

    def _survey(self, plan: Plan, places: Places) -> Places:
        for index, stage in enumerate(plan.stages):
            if stage.at is None and stage.do != "release":
                places = self._bind(plan, places, index)
        takers = {index: stage.say for index, stage in enumerate(plan.stages) if stage.do in TAKING}
        named = [places.point(plan.target(index)) for index in takers]
        bystanders = {say: tuple(c.point for c in _apart(self._sure(say), named)) for say in takers.values()}
        return replace(places, bystanders=bystanders)

    def _bind(self, plan: Plan, places: Places, index: int) -> Places:
        name, returner = plan.target(index), plan.returner(index)
        if places.point(name) is None and plan.stages[index].at is None:
            places = places.known(name, self._choose(plan, places, index))
        point = places.point(name)
        if returner is not None and point is not None and places.point(origin_of(index)) is None:
            support = _support(self._sights[plan.stages[returner].say].candidates, point)
            if support is not None:
                places = places.known(origin_of(index), support.point).standing(name, support.point)
        return places

    def _choose(self, plan: Plan, places: Places, index: int) -> Point | None:
        stage, taker = plan.stages[index], plan.taker(index)
        candidates = self._sure(stage.say)
        if "other" in stage.which:
            used = [places.point(plan.target(earlier)) for earlier in range(index)]
            candidates = _apart(candidates, [*used, *places.delivered])
        if "empty" in stage.which:
            objects = [] if taker is None else self._sure(plan.stages[taker].say)
            occupied = [_support(self._sure(stage.say), candidate.point) for candidate in objects]
            filled = [places.point(plan.target(i)) for i in range(index) if plan.stages[i].do == "place"]
            candidates = [candidate for candidate in _apart(candidates, filled) if candidate not in occupied]
            candidates = [candidate for candidate in candidates if not candidate.reached] or candidates
        points = [candidate.point for candidate in candidates]
        if "leftmost" in stage.which or "rightmost" in stage.which:
            points.sort(reverse="rightmost" in stage.which)
        elif "nearest" in stage.which and stage.do in TAKING:
            points.sort(key=lambda point: -point[1])  # To the camera, which looks down on the table.
        elif "nearest" in stage.which:
            nearest = _nearest(candidates, places.point(plan.target(taker)))
            return None if nearest is None else nearest.point
        return next(iter(points), None)

    def _sure(self, say: str) -> list[Candidate]:
        candidates = self._sights[say].candidates
        return [c for c in candidates if c.share >= max(SURE_SHARE, SURE_OF_BEST * candidates[0].share)]


def _nearest(candidates: Iterable[Candidate], point: Point | None, within: float = math.inf) -> Candidate | None:
    if point is None:
        return None
    near = [candidate for candidate in candidates if math.dist(candidate.point, point) <= within]
    return min(near, key=lambda candidate: math.dist(candidate.point, point), default=None)


def _apart(candidates: list[Candidate], points: list[Point | None]) -> list[Candidate]:
    """Without the one that lies at each of `points`."""
    taken = [_nearest(candidates, point, NEAR) for point in points]
    return [candidate for candidate in candidates if candidate not in taken]


def _support(destinations: Iterable[Candidate], centre: Point) -> Candidate | None:
    """What an object stands on. Distance alone would not do: a tall one's centre is nearer to the plate behind it."""

    def signs(candidate: Candidate) -> int:
        (x, y), (side, top, bottom) = candidate.point, _UNDER
        return candidate.reached + (abs(x - centre[0]) <= side and top <= y - centre[1] <= bottom)

    near = [c for c in destinations if signs(c) and math.dist(c.point, centre) <= STANDS_WITHIN]
    return min(near, key=lambda c: (-signs(c), c.share < SURE_SHARE, math.dist(c.point, centre)), default=None)
