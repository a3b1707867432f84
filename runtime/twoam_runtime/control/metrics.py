"""A run's counts and latencies, in memory that does not grow with its length."""

from collections import Counter, defaultdict, deque

from twoam_runtime.control.signals import Event, Record


class Histogram:
    """Values kept to three significant digits, and to the microsecond if they are milliseconds."""

    def __init__(self) -> None:
        self._counts: Counter[float] = Counter()

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, value: float) -> None:
        self._counts[round(float(f"{value:.3g}"), 3)] += 1

    def percentile(self, percent: float) -> float:
        """The smallest value that `percent` of them do not exceed. 0 if there are none."""
        needed = len(self) * percent / 100
        for value, count in sorted(self._counts.items()):
            if (needed := needed - count) <= 0:
                return value
        return 0.0


class Metrics:
    def __init__(self) -> None:
        self.ticks = self.starved = self.limited_ticks = 0
        self.modes: Counter[str] = Counter()
        self.limited: Counter[str] = Counter()
        """How many ticks each limit changed."""
        self.ms: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.faults: deque[str] = deque(maxlen=100)
        self.events: deque[Event] = deque(maxlen=100)
        self.policy_ms: float | None = None
        self.agent_ms: float | None = None

    def add(self, record: Record) -> None:
        chunk, outputs = record.inputs.chunk, record.outputs
        self.events.extend(outputs.events)
        self.faults.extend(event.text for event in outputs.events if event.kind == "fault")
        if chunk is not None and record.policy_ms is not None:
            self.policy_ms = record.policy_ms
            self.ms["policy round trip"].add(record.policy_ms)
            self.ms["policy inference"].add(chunk.infer_ms)
        if record.agent_ms is not None:
            self.agent_ms = record.agent_ms
            self.ms["Agent round"].add(record.agent_ms)
        if not outputs.paused:
            self.ticks += 1
            self.starved += outputs.starved
            self.modes[outputs.mode] += 1
            self.limited.update(outputs.limited)
            self.limited_ticks += bool(outputs.limited)
            self.ms["control step"].add(record.step_ms)
            self.ms["tick lateness"].add(record.late_ms)

    def latency_rows(self) -> list[tuple[str, int, list[float]]]:
        """Name, count, and p50, p95, p99 and max in milliseconds."""
        return [
            (name, len(values), [values.percentile(percent) for percent in (50, 95, 99, 100)])
            for name, values in sorted(self.ms.items(), key=lambda item: item[0].lower())
            if values.percentile(100)  # A simulated clock is never late.
        ]

    def counts(self) -> str:
        modes = ", ".join(f"{count} {mode}" for mode, count in self.modes.most_common())
        return f"{self.ticks} ticks ({modes}); {self.starved} starved; limited: {self.limit_counts()}"

    def limit_counts(self) -> str:
        return ", ".join(f"{name} {count}" for name, count in self.limited.most_common()) or "none"
