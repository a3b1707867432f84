"""The keyboard and the console as one: what they ask of a run, and what they are shown of each tick."""

import math
import time
from collections import deque
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from twoam.operator import LogLine, OperatorInput
from twoam.prompt import command_text
from twoam_runtime.control import Outputs, Rules
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.control.tick import Tick
from twoam_runtime.operator.activity import Activity
from twoam_runtime.operator.console_link import ConsoleLink
from twoam_runtime.operator.keyboard import Keys
from twoam_runtime.operator.scoreboard import Scoreboard
from twoam_runtime.recording.recorder import Recorder

STARVED_REPEAT_S = 10.0
"""A slow policy starves the arm on every chunk, and that is printed only this often."""
SHOWN_EVENTS = 30
MAX_EVENT_CHARS = 300
FAULT_ADVICE = "remove its cause and press c, or Clear fault in the console. That keeps the episode, and r does not"


class OperatorStation:
    def __init__(
        self,
        rules: Rules,
        log: Callable[[str], None],
        keys: Keys | None,
        console: ConsoleLink | None,
        recorders: Mapping[str, Recorder],
    ) -> None:
        self.metrics, self.scoreboard = Metrics(), Scoreboard(recorders.get("recording"))
        self._log, self._keys, self._console, self._recorders = log, keys, console, recorders
        self._outputs: Outputs | None = None
        self._activity = Activity(rules)
        self._events: deque[LogLine] = deque(maxlen=SHOWN_EVENTS)
        self._tick_times_s: deque[float] = deque(maxlen=21)
        self._starved_s, self._told_of_stop = -math.inf, False
        self._told: set[tuple[str, bool]] = set()

    def listen(self) -> OperatorInput:
        heard = OperatorInput() if self._console is None else self._console.listen()
        return heard if self._keys is None else replace(heard, buttons=heard.buttons + self._keys.pressed())

    def watch(self, tick: Tick) -> None:
        outputs, now_s = tick.record.outputs, time.monotonic()
        is_first, self._outputs = self._outputs is None, outputs
        self.metrics.add(tick.record)
        self._activity.add(tick.record, now_s)
        if not outputs.paused:
            self._tick_times_s.append(now_s)
        for event in outputs.events:
            if event.kind == "hold" and outputs.starved:
                if now_s - self._starved_s < STARVED_REPEAT_S:
                    continue
                self._starved_s = now_s
            self._tell(event.kind, event.text)
            if event.kind == "fault" and self._keys is not None and self._keys.is_terminal:
                self._log(FAULT_ADVICE)
            self._told_of_stop |= outputs.mode != "moving"
        if self._told_of_stop and outputs.mode == "moving":
            self._told_of_stop = False
            self._log("moving")
        for text in self.scoreboard.news(outputs):
            self._tell("trial", text)
        if tick.after.trials.next_instruction != tick.before.trials.next_instruction and not is_first:
            self._tell("next task", tick.after.trials.next_instruction)
        for name, recorder in self._recorders.items():
            if recorder.trouble is not None and (news := (name, recorder.stopped is None)) not in self._told:
                self._told.add(news)
                self._tell("notice", f"the {name} {recorder.trouble}")
        if self._console is not None:
            self._console.show(tick, self._activity, self._events, self.metrics, self._rate_hz(), self.scoreboard)

    def status(self) -> str:
        """Called from the display's thread."""
        outputs, metrics = self._outputs, self.metrics
        if outputs is None:
            return "starting"
        if self._keys is not None and (prompt := self._keys.prompt):
            return prompt
        parts = [self._activity.mode.upper(), f"tick {outputs.tick}", f"{self._rate_hz():.1f} Hz"]
        if (trial := outputs.trial) is not None:
            parts.append(f"trial {trial.number}" if trial.running else "between trials")
        parts += [
            f"{name} {ms:.0f} ms" for name, ms in (("policy", metrics.policy_ms), ("Agent", metrics.agent_ms)) if ms
        ]
        parts += [f"limited {metrics.limited_ticks}"] * bool(metrics.limited_ticks)
        parts += [f"{name} {recorder.trouble}" for name, recorder in self._recorders.items() if recorder.trouble]
        parts.append(self._activity.reason or ("" if outputs.command is None else command_text(outputs.command)))
        return " | ".join(parts)

    def _tell(self, kind: str, text: str) -> None:
        self._log(f"{kind}: {text}")
        self._events.append(LogLine(time.time(), kind, text[:MAX_EVENT_CHARS]))

    def _rate_hz(self) -> float:
        times_s = self._tick_times_s
        return (len(times_s) - 1) / (times_s[-1] - times_s[0]) if len(times_s) > 1 else 0.0
