"""What happened in a recording, gathered in one pass and in memory that does not grow with its length."""

import math
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from twoam.embodiment import Pose, vectors
from twoam.prompt import command_text
from twoam.steering import Decision
from twoam_runtime.control import Outputs
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.control.signals import Record
from twoam_runtime.recording.format import Entry, Header
from twoam_runtime.recording.scores import score
from twoam_runtime.recording.stills import Stills
from twoam_runtime.recording.timeline import Series, Timeline, author_of
from twoam_runtime.recording.trials import TrialLog

MAX_LINES = 2000
MAX_RESULTS = 20


class Line(NamedTuple):
    time_s: float
    kind: str
    text: str


class Summary:
    def __init__(self, header: Header) -> None:
        self.header, self.metrics = header, Metrics()
        self.trial_log = TrialLog()
        self.lost = self.line_count = 0
        self.lines: deque[Line] = deque(maxlen=MAX_LINES)
        self.faults: deque[Line] = deque(maxlen=MAX_LINES)
        self.timeline, self.stills = Timeline(header.rules), Stills(header.rules)
        has_pose = any(isinstance(part, Pose) for part in header.rules.body.target)
        self._measure, self._unit = ("position_mm", "mm") if has_pose else ("joint_deg", "degrees")
        names = ("policy round trip, ms", "Agent round, ms", "tick lateness, ms", f"tracking error, {self._unit}")
        self.plots = {name: Series(header.rules.period_s) for name in names}
        self._results: deque[tuple[str, str]] = deque(maxlen=MAX_RESULTS)
        self._decision: Decision | None = None
        self._last: Outputs | None = None
        self._said: dict[str, tuple[str, str]] = {}
        self._squared, self._tracked = 0.0, 0

    def add(self, entry: Entry) -> None:
        record = entry.record
        inputs, outputs = record.inputs, record.outputs
        self.timeline.add(record)
        self.stills.add(time_s := self.timeline.time_s, entry)
        self._note_result(record)
        self.metrics.add(record)
        self.trial_log.add(record)
        self.lost += entry.step.lost

        lines = [Line(time_s, event.kind, event.text) for event in outputs.events]
        self.faults.extend(line for line in lines if line.kind == "fault")
        memory = "" if inputs.decision is None else "\n".join(inputs.decision.memory)
        author = author_of(record)
        command = "" if outputs.command is None or author == "nobody" else command_text(outputs.command)
        for topic, kind, text in (("memory", "memory", memory), ("command", f"{author}'s command", command)):
            if text and (kind, text) != self._said.get(topic):
                self._said[topic] = kind, text
                lines.append(Line(time_s, kind, text))
        self.lines.extend(lines)
        self.line_count += len(lines)

        error = None
        if not outputs.paused:
            error, self._last = None if entry.step.lost else self._tracking_error(entry), outputs
        values = (record.policy_ms, record.agent_ms, record.late_ms, error)
        for series, value in zip(self.plots.values(), values, strict=True):
            series.add(time_s, value)

    @property
    def is_scored(self) -> bool:
        return any(trial.outcome != "unmarked" for trial in self.trial_log.trials)

    @property
    def tasks(self) -> list[str]:
        tasks = [trial.instruction for trial in self.trial_log.trials] or [self.header.instruction]
        return list(filter(None, dict.fromkeys(tasks)))

    def results(self) -> dict[str, str]:
        """The operator's score or, where they gave none, how each of the last episodes ended."""
        if self.is_scored:
            return {"trials": score(self.trial_log.trials)}
        if len(self._results) == 1:
            return {"result": self._results[0][1]}
        return {f"episode {episode.rpartition('-')[2]}": text for episode, text in self._results}

    def facts(self) -> dict[str, str]:
        header = self.header
        started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(header.started_ns / 1e9))
        pacing = "in lockstep" if header.rules.pacing.lockstep else "in real time"
        length = "about " * self.timeline.estimated + f"{self.timeline.time_s:.1f} s"
        facts = {
            "run": f"{started}, {length} {pacing}" + ", as a shadow" * header.shadow,
            **self.results(),
            "robot": header.robot,
            "task": "; ".join(self.tasks),
            "Agent": header.agent,
            "policy": header.policy,
            "bundle": header.bundle_hash,
            "tracking": f"{math.sqrt(self._squared / self._tracked):.2f} {self._unit} RMS" if self._tracked else "",
            "dropped": f"{self.lost} steps, because the disk was too slow" if self.lost else "",
        }
        return {name: text for name, text in facts.items() if text}

    def _note_result(self, record: Record) -> None:
        outputs, decision = record.outputs, record.inputs.decision
        if self._results and self._results[-1][0] == outputs.episode:
            self._results.pop()
        else:
            self._decision = None
        if decision is not None and decision.episode == outputs.episode:
            self._decision = decision
        parts = [] if record.result is None else [record.result]
        if self._decision is not None and (count := self._decision.count) is not None:
            parts.append(f"the Agent counted {count.done} of {count.total}")
        if outputs.mode == "fault":
            parts.append(f"it ended in a fault: {outputs.reason}")
        elif self._decision is not None and self._decision.done:
            parts.append("the Agent said that the task was done")
        elif outputs.mode != "ended":
            parts.append(f"it was ended while {outputs.mode}")
        self._results.append((outputs.episode, "; ".join(parts)))

    def _tracking_error(self, entry: Entry) -> float | None:
        """From the last tick's target to the state that followed it, of the arm that is furthest off."""
        last = self._last
        if last is None or last.target is None or last.driver in (None, "guiding") or self.header.shadow:
            return None
        body, state = self.header.rules.body, entry.record.inputs.state
        if state.shape != (vectors.width(body.state),):
            return None
        error = float(
            vectors.errors(last.target, body.measured(state), body.target).get(self._measure, np.zeros(1)).max()
        )
        self._squared, self._tracked = self._squared + error**2, self._tracked + 1
        return error
