"""Which of a recording's views a report shows: those at each stop, and a few spread over the rest."""

from dataclasses import dataclass
from typing import NamedTuple

from twoam.messages import Command
from twoam_runtime.control import Rules
from twoam_runtime.control.tick import stale_cameras
from twoam_runtime.recording.format import Entry, Place
from twoam_runtime.recording.timeline import author_of, state_of

MAX_STILLS = 12
MAX_STOPS = 24
SHORTEST_STOP_S = {"waiting": 0.5, "paused": 2.0}
"""Anything shorter is a late chunk or a usual round."""


class Still(NamedTuple):
    time_s: float
    views_at: tuple[Place, ...]
    stale_s: dict[str, float]
    command: Command | None
    author: str


@dataclass
class Stop:
    time_s: float
    mode: str
    reason: str
    still: Still | None
    """The newest when it began, with the command that the arm was last following."""
    length_s: float = 0.0


class Stills:
    def __init__(self, rules: Rules) -> None:
        self.spread: list[Still] = []
        self.dropped_stops = 0
        self._rules, self._gap_s = rules, rules.period_s
        self._stops: list[Stop] = []
        self._stop: Stop | None = None
        self._newest: Still | None = None
        self._followed: tuple[Command | None, str] = None, "nobody"

    @property
    def stops(self) -> list[Stop]:
        return [stop for stop in (*self._stops, self._stop) if stop is not None and _is_worth_showing(stop)]

    def add(self, time_s: float, entry: Entry) -> None:
        record, state = entry.record, state_of(entry.record)
        if state == "moving":
            self._followed = record.outputs.command, author_of(record)
        if entry.views_at:
            author = author_of(record)
            command = None if author == "nobody" else record.outputs.command
            self._newest = Still(time_s, entry.views_at, stale_cameras(record.inputs, self._rules), command, author)
            if not self.spread or time_s - self.spread[-1].time_s >= self._gap_s:
                self.spread.append(self._newest)
            if len(self.spread) > MAX_STILLS:
                self.spread, self._gap_s = self.spread[::2], time_s / MAX_STILLS * 2
        if self._stop is not None:
            self._stop.length_s = time_s - self._stop.time_s
            if state != self._stop.mode or (state == "paused" and record.outputs.reason != self._stop.reason):
                self._end_stop()
        if self._stop is None and state != "moving":
            command, author = self._followed
            still = self._newest and self._newest._replace(command=command, author=author)
            self._stop = Stop(time_s, state, record.outputs.reason, still)

    def _end_stop(self) -> None:
        self._stops, self._stop = self.stops, None
        if len(self._stops) > MAX_STOPS:
            self._stops.remove(min(self._stops, key=_importance))
            self.dropped_stops += 1


def _is_worth_showing(stop: Stop) -> bool:
    return stop.length_s >= SHORTEST_STOP_S.get(stop.mode, 0)


def _importance(stop: Stop) -> tuple[bool, bool, float]:
    return stop.mode == "fault", stop.mode not in SHORTEST_STOP_S, stop.length_s
