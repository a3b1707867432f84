"""A recording over time, in memory that does not grow with its length."""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from twoam.messages import Command
from twoam_runtime.control import Rules
from twoam_runtime.control.signals import Record

STATES = ("paused", "moving", "done", "ended", "held", "waiting", "fault")
"""The modes, and lockstep's pause for an answer. Where several share one column, the later is the one shown."""
AUTHORS = ("nobody", "Agent", "operator")
MAX_COLUMNS = 800


class Stretch(NamedTuple):
    start_s: float
    length_s: float
    name: str


class Series:
    """The largest value in each column of time. The columns widen as the recording goes on."""

    def __init__(self, width_s: float) -> None:
        self.width_s = width_s
        self.columns: dict[int, float] = {}

    def add(self, time_s: float, value: float | None) -> None:
        if value is None or not math.isfinite(value):
            return
        while time_s / self.width_s >= MAX_COLUMNS:
            narrow, self.columns, self.width_s = self.columns, {}, 2 * self.width_s
            for column, old in narrow.items():
                self._raise(column // 2, old)
        self._raise(int(time_s / self.width_s + 0.01), value)

    def stretches(self, names: tuple[str, ...], end_s: float) -> list[Stretch]:
        """For values that are indices of `names`. Each lasts until the next, as a step does."""
        groups = itertools.groupby(sorted(self.columns), self.columns.__getitem__)
        starts = [(next(columns) * self.width_s, names[int(index)]) for index, columns in groups]
        ends_s = [*(start_s for start_s, _ in starts[1:]), end_s]
        return [Stretch(start, end - start, name) for (start, name), end in zip(starts, ends_s, strict=False)]

    def _raise(self, column: int, value: float) -> None:
        self.columns[column] = max(value, self.columns.get(column, value))


def state_of(record: Record) -> str:
    return "paused" if record.outputs.awaits_answer else record.outputs.mode


def author_of(record: Record) -> str:
    if record.outputs.driver not in (None, "policy"):
        return "operator"
    if record.outputs.command is None or record.outputs.mode in ("held", "ended", "fault"):
        return "nobody"
    return "operator" if isinstance(record.inputs.override, Command) else "Agent"


class Timeline:
    """On the operator's clock: in lockstep the robot's own stands still through every pause, hold and fault."""

    def __init__(self, rules: Rules) -> None:
        self.time_s = 0.0
        self.estimated = False
        """Version 1 did not record the machine's time."""
        self.states, self.authors = Series(rules.period_s), Series(rules.period_s)
        self.seconds_in: defaultdict[str, float] = defaultdict(float)
        self._rules = rules
        self._last: Record | None = None

    def add(self, record: Record) -> None:
        if self._last is not None:
            elapsed_s = max(self._elapsed_s(self._last, record), 0)
            self.time_s += elapsed_s
            self.seconds_in[state_of(self._last)] += elapsed_s
        self._last = record
        self.states.add(self.time_s, STATES.index(state_of(record)))
        self.authors.add(self.time_s, AUTHORS.index(author_of(record)))

    def _elapsed_s(self, last: Record, record: Record) -> float:
        inputs = record.inputs
        if self._rules.pacing.lockstep and record.wall_s is not None and last.wall_s is not None:
            return record.wall_s - last.wall_s
        if last.outputs.paused:  # The loop waited for one period, unless an answer came sooner.
            self.estimated = True
            return self._rules.period_s * (inputs.chunk is None and inputs.decision is None)
        return inputs.now_s - last.inputs.now_s
