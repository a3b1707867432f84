"""Where things are, and where they came from, under the names that a plan gives them."""

import math

from msgspec.structs import replace

from twoam.config import Settings
from twoam.messages import POINT_RANGE, Point
from twoam_agent.plan import MAX_STAGES, TAKING, Plan, origin_of

NEAR = 60.0
"""Points within this distance, of 1000, are taken to be the same thing."""
STANDS_WITHIN = 150.0
"""How far a tall object's centre may be from the centre of what it stands on."""
SIGHTINGS = 3


class Places(Settings, frozen=True, omit_defaults=True):
    sightings: dict[str, tuple[Point, ...]] = {}
    """The latest points for each of `Plan.target`'s names."""
    offsets: dict[str, Point] = {}
    """From the centre of what an object stands on to its own centre."""
    bystanders: dict[str, tuple[Point, ...]] = {}
    """Objects that fit a sentence and have no part in the plan, so that a lost one is not mistaken for them."""
    delivered: tuple[Point, ...] = ()
    """Where earlier repetitions left their objects."""

    def point(self, name: str | None) -> Point | None:
        """The newest sighting that another bears out, so that one stray point changes no object or destination."""
        points = self.sightings.get(name or "", ())
        return max(reversed(points), key=lambda point: _support(point, points), default=None)

    def is_settled(self, name: str | None) -> bool:
        point = self.point(name)
        return point is not None and _support(point, self.sightings[name or ""]) > 1

    def is_disputed(self, name: str | None) -> bool:
        return len(self.sightings.get(name or "", ())) > 1 and not self.is_settled(name)

    def sighted(self, name: str | None, point: Point | None, keep: int = SIGHTINGS) -> "Places":
        if name is None or point is None:
            return self
        return replace(self, sightings=self.sightings | {name: (*self.sightings.get(name, ()), point)[-keep:]})

    def known(self, name: str | None, point: Point | None) -> "Places":
        """As if it had been seen there twice, and nowhere else."""
        return self.without(name).sighted(name, point).sighted(name, point)

    def without(self, *names: str | None) -> "Places":
        return replace(self, sightings={name: points for name, points in self.sightings.items() if name not in names})

    def standing(self, name: str | None, support: Point) -> "Places":
        """Note how the object stands on `support`."""
        if name is None or (point := self.point(name)) is None:
            return self
        return replace(self, offsets=self.offsets | {name: (point[0] - support[0], point[1] - support[1])})

    def resting(self, name: str | None, support: str | None) -> Point | None:
        """Where the object's centre is when it stands on `support`."""
        if (point := self.point(support)) is None:
            return None
        offset = self.offsets.get(name or "", (0, 0))
        x, y = (min(max(value + shift, 0.0), POINT_RANGE) for value, shift in zip(point, offset, strict=True))
        return x, y

    def after(self, plan: Plan, index: int) -> "Places":
        """Once this stage has been carried out."""
        name, kind = plan.target(plan.taker(index)), plan.stages[index].do
        if kind in TAKING:
            return self.known(origin_of(index), self.point(origin_of(index)) or self.point(name))
        return self.known(name, self.resting(name, plan.target(index))) if kind == "place" else self

    def for_next_repetition(self, plan: Plan) -> "Places":
        """If every object was put back, all is as it was. Otherwise the objects must be found again."""
        takers = [index for index, stage in enumerate(plan.stages) if stage.do in TAKING]
        firsts = {plan.target(index): index for index in reversed(takers)}
        ends = [(self.point(name), self.resting(name, origin_of(index))) for name, index in firsts.items()]
        if all(now and then and math.dist(now, then) <= NEAR for now, then in ends):
            return self
        chosen = [plan.target(index) for index, stage in enumerate(plan.stages) if stage.which]
        delivered = (*self.delivered, *(now for now, _ in ends if now))[-MAX_STAGES:]
        return replace(self.without(*firsts, *chosen, *map(origin_of, takers)), delivered=delivered, bystanders={})


def _support(point: Point, points: tuple[Point, ...]) -> int:
    return sum(math.dist(point, other) <= NEAR for other in points)
