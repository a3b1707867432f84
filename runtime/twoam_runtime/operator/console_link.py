"""The run's end of the link to the console's process."""

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import Literal

from msgspec.structs import replace

from twoam.messages import Array
from twoam.operator import Jog, LogLine, OperatorInput, Override, Poll, Status
from twoam.wire import Client
from twoam_runtime.control import Rules
from twoam_runtime.control.guard import is_fresh
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.control.tick import Tick, stale_cameras
from twoam_runtime.operator.activity import Activity
from twoam_runtime.operator.scoreboard import Scoreboard
from twoam_runtime.supervisor import Child
from twoam_runtime.workers import ThreadWorker

STATUS_S = 0.09
CONSOLE_TIMEOUT_S = 2.0
CONSOLE_SIDE_PX = 720
REJOIN_S = 10.0
"""How long a tab that was open may take to find a restarted console."""


class ConsoleLink:
    def __init__(self, child: Child, address: str, rules: Rules, view_period_s: float) -> None:
        self._child, self._client = child, Client[OperatorInput](address, OperatorInput)
        self._worker = ThreadWorker("console", child.expected_to_answer)
        self._rules, self._view_period_s = rules, view_period_s
        self._jogs: tuple[Jog, ...] = ()
        self._asked_s = self._jogs_s = 0.0
        self._views: dict[str, Array] | None = None
        self._override: Override | None = None
        self._memory: tuple[str, ...] = ()
        self._shown: Status | None = None
        self._episode, self._watching = "", False
        self._fault: str | None = None
        self._shown_s = self._viewed_s = self._lost_s = -math.inf

    @property
    def watched(self) -> bool:
        return self._watching or time.monotonic() - self._lost_s < REJOIN_S

    def listen(self) -> OperatorInput:
        outcome = self._worker.take()
        if outcome is not None and outcome.failure is None:
            heard: OperatorInput = outcome.value
            if self._shown is None or self._shown.episode != self._episode or "reset" in heard.buttons:
                heard = replace(heard, override=None, corrected_count=None)
            self._override, self._watching = heard.override, heard.watching
            self._jogs, self._jogs_s = heard.jogs, self._asked_s
            return replace(heard, jogs=self._aged_jogs())
        if outcome is None and self._child.outage is None:
            return OperatorInput(override=self._override, jogs=self._aged_jogs())
        self._jogs = ()
        if self._watching:
            self._watching, self._lost_s = False, time.monotonic()
        was_commanding, self._override = self._override is not None, None
        return OperatorInput(lost="the console failed while it was commanding the arm" if was_commanding else None)

    def show(
        self,
        tick: Tick,
        activity: Activity,
        events: Iterable[LogLine],
        metrics: Metrics,
        rate_hz: float,
        scoreboard: Scoreboard,
    ) -> None:
        inputs, outputs, now_s = tick.record.inputs, tick.record.outputs, time.monotonic()
        if outputs.episode != self._episode:
            self._episode, self._override, self._memory = outputs.episode, None, ()
        if (decision := tick.after.steering.decision) is not None:
            self._memory = decision.memory or self._memory  # It outlives the decision, which goes when the Agent does.
        self._fault = tick.after.fault
        if self._child.outage is not None:
            return
        if tick.views.fetched or (now_s - self._viewed_s >= self._view_period_s and None not in inputs.frames_s):
            self._views, self._viewed_s = tick.views.all(), now_s
        if self._views is None or self._worker.busy:
            return
        self._asked_s = time.monotonic()
        if now_s - self._shown_s < STATUS_S:
            if self._jogs:
                self._worker.submit(partial(self._client.call, Poll(), CONSOLE_TIMEOUT_S))
            return
        trials = tick.after.trials
        has_state = outputs.mode != "fault" and is_fresh(inputs.state_s, inputs.now_s, self._rules.limits.state_age_s)
        self._shown_s = now_s
        self._shown = Status(
            outputs.episode,
            outputs.tick,
            trials.next_instruction if trials.running is None else trials.running.instruction,
            self._views,
            mode=activity.mode,
            reason=activity.reason,
            mode_s=activity.lasted_s,
            stale_s=stale_cameras(inputs, self._rules),
            result=tick.record.result,
            command=outputs.command,
            overruled=inputs.override is not None,
            memory=self._memory,
            events=tuple(events),
            limited=metrics.limit_counts() if metrics.limited else "",
            rate_hz=rate_hz,
            policy_ms=metrics.policy_ms,
            agent_ms=metrics.agent_ms,
            state=self._rules.body.hand(inputs.state) if has_state else None,
            has_agent=self._rules.has_agent,
            count=tick.after.steering.count,
            asked=tick.after.steering.question is not None,
            trial=trials.last,
            next_task=trials.next_instruction,
            score=scoreboard.score,
            saving=scoreboard.saving,
            driver=outputs.driver,
            control=self._control(outputs.manual),
            grip=next(iter(tick.after.grips or ()), None),
        )
        self._worker.submit(partial(self._send, self._shown))

    def end(self, result: str | None) -> None:
        """Tell an open tab that the run is over and the arm stopped, or it would take the silence for a failure."""
        if self._shown is not None and self._watching:
            reason = "" if self._fault is None else f"it ended in a fault: {self._fault}"
            last = replace(self._shown, mode="over", reason=reason, result=result, command=None)
            self._worker.submit(partial(self._send, last))
            self._worker.take(CONSOLE_TIMEOUT_S)

    def close(self) -> None:
        self._worker.close(self._client.close)

    def _aged_jogs(self) -> tuple[Jog, ...]:
        """The time since the request counts in full, so a reading is never taken for younger than it is."""
        return tuple(replace(jog, age_s=jog.age_s + time.monotonic() - self._jogs_s) for jog in self._jogs)

    def _control(self, manual: bool) -> Literal["policy", "taken_over", "teaching", "guiding"]:
        if self._rules.has_policy:
            return "taken_over" if manual else "policy"
        return "guiding" if self._rules.guided else "teaching"

    def _send(self, status: Status) -> OperatorInput:
        small = replace(status, views={name: _thinned(view) for name, view in status.views.items()})
        return self._client.call(small, CONSOLE_TIMEOUT_S)


def _thinned(image: Array) -> Array:
    stride = math.ceil(max(image.shape) / CONSOLE_SIDE_PX)
    return image[::stride, ::stride]
