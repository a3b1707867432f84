"""The trials of a recording, gathered from its steps."""

from collections import Counter
from dataclasses import dataclass, field

from twoam.trials import Driver, Outcome, Trial
from twoam_runtime.control.signals import Record


@dataclass
class RecordedTrial:
    number: int
    instruction: str
    """Its task or, if it was given none, the first subtask that the policy was given."""
    outcome: Outcome = "unmarked"
    """The operator's last word, like the note."""
    note: str = ""
    duration_s: float = 0.0
    """Of the robot's time, from the start to the mark."""
    ticks: Counter[Driver] = field(default_factory=Counter)
    corrections: int = 0
    """How many times the operator took over from the policy and moved the arm or the gripper."""
    fault: str | None = None
    """The first."""


class TrialLog:
    def __init__(self) -> None:
        self.trials: list[RecordedTrial] = []
        self._began_s = 0.0
        self._driver: Driver | None = None

    def add(self, record: Record) -> None:
        outputs, now_s = record.outputs, record.inputs.now_s
        for trial in filter(None, (*outputs.marked, outputs.trial)):
            self._update(trial, now_s)
        if outputs.trial is None or not outputs.trial.running:
            return
        last = self.trials[-1]
        if not last.instruction and outputs.command is not None:
            last.instruction = outputs.command.subtask or ""
        last.duration_s = now_s - self._began_s
        if outputs.mode == "fault":
            last.fault = last.fault or outputs.reason
        if outputs.driver is not None:
            last.ticks[outputs.driver] += 1
            last.corrections += outputs.driver == "correction" != self._driver
            self._driver = outputs.driver

    def _update(self, trial: Trial, now_s: float) -> None:
        if not self.trials or self.trials[-1].number != trial.number:
            self.trials.append(RecordedTrial(trial.number, trial.instruction))
            self._began_s, self._driver = now_s, None
        self.trials[-1].outcome, self.trials[-1].note = trial.outcome, trial.note
