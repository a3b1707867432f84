"""What happened in a recording, gathered in one pass and in memory that does not grow with its length."""

import math
import time
from collections import deque
from typing import NamedTuple

import numpy as np

from twoam.embodiment import Pose, vectors
from twoam.messages import Command
from twoam.prompt import command_text
from twoam_runtime.control import Outputs
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.recording.format import Entry, Header, Place

MODES = ("moving", "done", "ended", "held", "waiting", "fault")
"""From the least to the most worth seeing, where several share one column of a timeline."""
MAX_COLUMNS = 800
MAX_LINES = 2000
MAX_STILLS = 12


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

    def _raise(self, column: int, value: float) -> None:
        self.columns[column] = max(value, self.columns.get(column, value))


class Line(NamedTuple):
    time_s: float
    kind: str
    text: str


class Still(NamedTuple):
    time_s: float
    views_at: tuple[Place, ...]
    command: Command | None


class Summary:
    def __init__(self, header: Header) -> None:
        self.header, self.metrics = header, Metrics()
        self.duration_s, self.lost, self.line_count = 0.0, 0, 0
        self.lines: deque[Line] = deque(maxlen=MAX_LINES)
        self.faults: deque[Line] = deque(maxlen=MAX_LINES)
        self.stills: list[Still] = []
        period_s = header.rules.period_s
        self.timeline = Series(period_s)
        has_pose = any(isinstance(part, Pose) for part in header.rules.body.target)
        self._measure, self._unit = ("position_mm", "mm") if has_pose else ("joint_deg", "degrees")
        names = ("policy round trip, ms", "Agent round, ms", "tick lateness, ms", f"tracking error, {self._unit}")
        self.plots = {name: Series(period_s) for name in names}
        self._first_s: float | None = None
        self._last: Outputs | None = None
        self._said: dict[str, str] = {}
        self._still_gap_s, self._squared, self._tracked = period_s, 0.0, 0

    def add(self, entry: Entry) -> None:
        record = entry.record
        inputs, outputs = record.inputs, record.outputs
        self._first_s = inputs.now_s if self._first_s is None else self._first_s
        time_s = self.duration_s = inputs.now_s - self._first_s
        self.metrics.add(record)
        self.lost += entry.step.lost

        lines = [Line(time_s, event.kind, event.text) for event in outputs.events]
        self.faults.extend(line for line in lines if line.kind == "fault")
        memory = "" if inputs.decision is None else "\n".join(inputs.decision.memory)
        for kind, text in (
            ("memory", memory),
            ("command", "" if outputs.command is None else command_text(outputs.command)),
        ):
            if text and text != self._said.get(kind):
                self._said[kind] = text
                lines.append(Line(time_s, kind, text))
        self.lines.extend(lines)
        self.line_count += len(lines)

        error = None
        if not outputs.paused:
            self.timeline.add(time_s, MODES.index(outputs.mode))
            error, self._last = None if entry.step.lost else self._tracking_error(entry), outputs
        values = (record.policy_ms, record.agent_ms, record.late_ms, error)
        for series, value in zip(self.plots.values(), values, strict=True):
            series.add(time_s, value)

        if entry.views_at and (not self.stills or time_s - self.stills[-1].time_s >= self._still_gap_s):
            self.stills.append(Still(time_s, entry.views_at, outputs.command))
            if len(self.stills) > MAX_STILLS:
                self.stills, self._still_gap_s = self.stills[::2], time_s / MAX_STILLS * 2

    def facts(self) -> dict[str, str]:
        header = self.header
        started = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(header.started_ns / 1e9))
        pacing = "in lockstep" if header.rules.pacing.lockstep else "in real time"
        facts = {
            "run": f"{started}, {self.duration_s:.1f} s {pacing}" + ", as a shadow" * header.shadow,
            "robot": header.robot,
            "task": header.instruction,
            "Agent": header.agent,
            "policy": header.policy,
            "bundle": header.bundle_hash,
            "tracking": f"{math.sqrt(self._squared / self._tracked):.2f} {self._unit} RMS" if self._tracked else "",
            "dropped": f"{self.lost} steps, because the disk was too slow" if self.lost else "",
        }
        return {name: text for name, text in facts.items() if text}

    def _tracking_error(self, entry: Entry) -> float | None:
        """From the last tick's target to the state that followed it, of the arm that is furthest off."""
        last = self._last
        if last is None or last.target is None or last.mode != "moving" or self.header.shadow:
            return None
        body, state = self.header.rules.body, entry.record.inputs.state
        if state.shape != (vectors.width(body.state),):
            return None
        error = float(
            vectors.errors(last.target, body.measured(state), body.target).get(self._measure, np.zeros(1)).max()
        )
        self._squared, self._tracked = self._squared + error**2, self._tracked + 1
        return error
