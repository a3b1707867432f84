"""A task as typed stages, and the checks that they pass before the ledger takes them."""

from typing import Annotated, Literal

from msgspec import Meta

from twoam.config import Settings
from twoam.errors import InputError
from twoam.steering import MAX_REPETITIONS

MAX_SUBTASK_CHARS = 200
MAX_STAGES = 24

Kind = Literal["pick", "place", "grasp", "release", "other"]
Selector = Literal["other", "empty", "leftmost", "rightmost", "nearest"]
Sentence = Annotated[str, Meta(max_length=MAX_SUBTASK_CHARS)]
Metres = Annotated[float, Meta(ge=0, le=1)]
Ticks = Annotated[int, Meta(ge=10, le=1_000_000)]

TAKING: tuple[Kind, ...] = ("pick", "grasp")
LETTING_GO: tuple[Kind, ...] = ("place", "release")
_NAMED_BY: dict[str, tuple[Kind, ...]] = {"object": TAKING, "origin": TAKING, "destination": ("place",)}


class Stage(Settings, frozen=True, omit_defaults=True):
    do: Kind
    """A `grasp` takes hold without lifting. `other` leaves the gripper as it is, so it may press, or pull a handle."""
    say: Sentence
    """The policy's subtask. Nothing is read into its words."""
    at: Annotated[str, Meta(max_length=20)] | None = None
    """The stage's point, from memory: `object of N`, `origin of N` or `destination of N`, counting stages from 1."""
    which: tuple[Selector, ...] = ()
    """How the eyes choose among several things that fit the sentence."""
    hidden: bool = False
    """The object cannot be seen once it is at its destination."""
    lift_m: Metres | None = None
    patience_ticks: Ticks | None = None


class Plan(Settings, frozen=True, omit_defaults=True):
    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=MAX_STAGES)]
    repeat: Annotated[int, Meta(ge=1, le=MAX_REPETITIONS)] = 1
    ends_holding: bool = False
    """The task is meant to end with something in the gripper."""

    @property
    def length(self) -> int:
        return len(self.stages) * self.repeat

    @property
    def lacks_an_ending(self) -> bool:
        """Whether it leaves something in the gripper without meaning to."""
        holding = self.stages[-1].do not in LETTING_GO and self.taker(len(self.stages) - 1) is not None
        return holding and not self.ends_holding

    def folded(self) -> "Plan":
        """The same work, with repetitions that were spelled out as stages made a count."""
        whole = len(self.stages)
        period = next(n for n in range(1, whole + 1) if self.stages[:n] * (whole // n) == self.stages)
        repeat = self.length // period
        return Plan(self.stages[:period], repeat, self.ends_holding) if repeat <= MAX_REPETITIONS else self

    def taker(self, index: int) -> int | None:
        """The stage that took hold of what the gripper has in stage `index`."""
        for earlier in range(index, -1, -1):
            if self.stages[earlier].do in TAKING:
                return earlier
            if self.stages[earlier].do in LETTING_GO and earlier < index:
                break
        return None

    def placer(self, index: int) -> int | None:
        """The stage that places what the gripper has in stage `index`."""
        later = range(index, len(self.stages))
        return next((i for i in later if self.stages[i].do == "place" and self.taker(i) == self._lifter(index)), None)

    def target(self, index: int | None) -> str | None:
        """The name under which a stage's point is remembered. Stages that are about the same thing share one."""
        if index is None:
            return None
        stage = self.stages[index]
        if stage.at is not None:
            what, earlier = _reference(stage.at)
            return origin_of(earlier) if what == "origin" else self.target(earlier)
        if self._lifts_what_was_grasped(index):
            return self.target(index - 1)
        what = "object" if stage.do in TAKING else "destination"
        return f"{what} of {index + 1}" if stage.do in _NAMED_BY[what] else None

    def returner(self, index: int) -> int | None:
        """The first stage that goes to where the object of stage `index` came from."""
        return next((i for i in range(len(self.stages)) if self.target(i) == origin_of(index)), None)

    def check(self, holding: bool = False) -> None:
        """Refuse a plan that one gripper cannot carry out, or that refers to what it cannot yet remember."""
        for index, stage in enumerate(self.stages):
            if not stage.say.strip() or not stage.say.isprintable():
                raise InputError(f"stage {index + 1} must say one line of text")
            if stage.at is not None:
                self._check_reference(index, stage.at)
            if "empty" in stage.which and stage.do != "place":
                raise InputError(f"stage {index + 1} asks for an empty one, which only a place stage can")
        for index, stage in [*enumerate(self.stages)] * min(self.repeat, 2):
            named = f'stage {index + 1}, "{stage.say}",'
            if stage.do in TAKING and holding and not self._lifts_what_was_grasped(index):
                raise InputError(f"{named} comes while the gripper is full: a place or a release must come first")
            if stage.do in LETTING_GO and not holding:
                raise InputError(f"{named} comes while the gripper is empty: a pick or a grasp must come first")
            holding = holding if stage.do == "other" else stage.do in TAKING

    def _lifter(self, index: int) -> int | None:
        """As `taker`, but of a grasp and the pick that follows it, the pick."""
        return self.taker(index + (index + 1 < len(self.stages) and self._lifts_what_was_grasped(index + 1)))

    def _lifts_what_was_grasped(self, index: int) -> bool:
        return index > 0 and (self.stages[index - 1].do, self.stages[index].do) == ("grasp", "pick")

    def _check_reference(self, index: int, at: str) -> None:
        what, earlier = _reference(at)
        if not 0 <= earlier < index or self.stages[earlier].do not in _NAMED_BY[what]:
            kinds = " or ".join(_NAMED_BY[what])
            raise InputError(f"stage {index + 1} is at `{at}`, but stage {earlier + 1} is not an earlier {kinds}")
        if self.stages[index].which:
            raise InputError(f"stage {index + 1} has both `at` and `which`. Keep one")


def origin_of(index: int) -> str:
    return f"origin of {index + 1}"


def _reference(at: str) -> tuple[str, int]:
    """What is meant, and the index of its stage."""
    match at.lower().split():
        case [what, "of", number] if what in _NAMED_BY and number.isdecimal():
            return what, int(number) - 1
    raise InputError(f"`at` must be `object of N`, `origin of N` or `destination of N`, not {at!r}")
