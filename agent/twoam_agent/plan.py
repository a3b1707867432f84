"""The ordered stages that the VLM proposes, and the checks that they pass before the ledger takes them."""

import re
from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta

from twoam.config import Settings
from twoam.steering import MAX_REPETITIONS
from twoam_agent.errors import BadReply

Kind = Literal["pick", "place", "other"]

_KINDS: dict[str, Kind] = {"pick": "pick", "lift": "pick", "grasp": "pick", "place": "place", "put": "place"}
_NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
_TIMES = re.compile(rf"\b(?:(\d{{1,4}}|{'|'.join(_NUMBERS)}) times|twice)\b", re.IGNORECASE)


def kind_of(sentence: str) -> Kind:
    """The prompt asks for stages that start with `pick up` and `place`. The robot's state can vouch for those two."""
    verb = re.search(r"[a-z]+", sentence.lower())
    return _KINDS.get(verb[0], "other") if verb else "other"


class Plan(Settings, frozen=True):
    stages: Annotated[tuple[str, ...], Meta(min_length=1)]
    repeat: Annotated[int, Meta(ge=1)] = 1

    @property
    def length(self) -> int:
        return len(self.stages) * self.repeat

    def folded(self) -> "Plan":
        """The same work, with repetitions that were spelled out as stages made a count."""
        whole = len(self.stages)
        period = next(n for n in range(1, whole + 1) if self.stages[:n] * (whole // n) == self.stages)
        repeat = self.length // period
        return Plan(self.stages[:period], repeat) if repeat <= MAX_REPETITIONS else self

    def transfer(self, index: int) -> tuple[int | None, int | None]:
        """The pick that stage `index` belongs to, and the place that ends it, where they exist."""
        kinds = [kind_of(stage) for stage in self.stages]
        pick = next((i for i in range(index, -1, -1) if kinds[i] == "pick"), None)
        place = next((i for i in range(index, len(kinds)) if kinds[i] == "place"), None)
        return pick, place

    def check(self, instruction: str, holding: bool) -> None:
        """Refuse a plan that one gripper cannot carry out, or that miscounts. The message goes back to the VLM."""
        for stage in self.stages * min(self.repeat, 2):
            kind = kind_of(stage)
            if kind == "pick" and re.search(r"\b(and|then) (place|put)\b", stage, re.IGNORECASE):
                raise BadReply(f'"{stage}" must be two stages, a pick and a place')
            if kind == "pick" and holding:
                raise BadReply(f'"{stage}" comes while the gripper is full: a place stage must come first')
            if kind == "place" and not holding:
                raise BadReply(f'"{stage}" comes while the gripper is empty: a pick stage must come first')
            holding = {"pick": True, "place": False}.get(kind, holding)

        asked = _counts(instruction)
        planned = {count * self.repeat for count in Counter(self.stages).values()}
        if len(asked) == 1 and asked[0] not in planned.union(*map(_counts, self.stages)):
            raise BadReply(f"the task says {asked[0]} times, and no stage of the plan happens that often")


def _counts(text: str) -> list[int]:
    words = [word.lower() or "two" for word in _TIMES.findall(text)]
    return [int(word) if word.isdigit() else _NUMBERS.index(word) for word in words]
