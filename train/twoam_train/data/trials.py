"""Which of a recording's motion is worth imitating, by the operator's verdicts, and an account of the choice."""

from collections import defaultdict
from collections.abc import Sequence

from twoam.cli import say
from twoam.trials import Driver, Outcome
from twoam_runtime.recording.trials import RecordedTrial

_ADJECTIVES: dict[Outcome, str] = {
    "success": "successful",
    "failure": "failed",
    "discarded": "discarded",
    "unmarked": "unmarked",
}
_NAMES_SHOWN = 4


def whole_outcomes(trials: Sequence[RecordedTrial], chosen: Sequence[Outcome] | None) -> Sequence[Outcome]:
    """Those whose trials are taken whole. Where nobody judged any trial of a file, no mark means nothing bad."""
    if chosen is not None:
        return chosen
    return ("success",) if any(trial.outcome in ("success", "failure") for trial in trials) else ("unmarked",)


def is_taken(driver: Driver, outcome: Outcome, whole: Sequence[Outcome]) -> bool:
    return outcome in whole or (driver == "correction" and outcome != "discarded")


class Account:
    """Of one data set."""

    def __init__(self) -> None:
        self._taken, self._left = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
        self._corrections = 0

    def add(self, name: str, outcome: Outcome, is_wanted: bool, taken: Sequence[Driver]) -> None:
        """`taken` has the driver of each stretch that the trial gave."""
        kind = "with no motion to learn from" if is_wanted and not taken else _ADJECTIVES[outcome]
        (self._taken if is_wanted and taken else self._left)[kind].append(name)
        self._corrections += taken.count("correction")

    def report(self, data_set: str) -> None:
        taken = [f"{len(names)} {kind}" for kind, names in self._taken.items()]
        say(f"{data_set}: trials taken: {', '.join(taken) or 'none'}. Corrections taken: {self._corrections}")
        for kind, names in self._left.items():
            shown = ", ".join(names[:_NAMES_SHOWN]) + ", …" * (len(names) > _NAMES_SHOWN)
            remedy = '. To take them, set outcomes = ["success", "unmarked"]' * (kind == "unmarked")
            say(f"{data_set}: trials left out: {len(names)} {kind} ({shown}){remedy}")
