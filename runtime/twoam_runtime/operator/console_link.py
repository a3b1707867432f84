"""The run's end of the link to the console's process."""

import math
import time
from functools import partial

from msgspec.structs import replace

from twoam.messages import Array, Command
from twoam.operator import OperatorInput, Status
from twoam.wire import Client
from twoam_runtime.control import Rules
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.control.tick import Tick
from twoam_runtime.supervisor import Child
from twoam_runtime.workers import ThreadWorker

STATUS_S = 0.09
CONSOLE_TIMEOUT_S = 2.0
CONSOLE_SIDE_PX = 720


class ConsoleLink:
    def __init__(self, child: Child, address: str, instruction: str, rules: Rules, view_period_s: float) -> None:
        self._child, self._client = child, Client[OperatorInput](address, OperatorInput)
        self._worker = ThreadWorker("console", child.expected_to_answer)
        self._instruction, self._rules, self._view_period_s = instruction, rules, view_period_s
        self._views: dict[str, Array] | None = None
        self._override: Command | None = None
        self._episode = self._shown_episode = ""
        self._shown_s = self._viewed_s = -math.inf

    def listen(self) -> OperatorInput:
        outcome = self._worker.take()
        if outcome is not None and outcome.failure is None:
            is_current = self._shown_episode == self._episode and "reset" not in outcome.value.buttons
            self._override = outcome.value.override if is_current else None
            return outcome.value if is_current else OperatorInput(outcome.value.buttons)
        if self._override is not None and (outcome is not None or self._child.outage is not None):
            self._override = None
            return OperatorInput(("hold",))  # The operator had taken over, and did not hand back to the Agent.
        return OperatorInput(override=self._override)

    def show(self, tick: Tick, metrics: Metrics, rate_hz: float) -> None:
        inputs, outputs, now_s = tick.record.inputs, tick.record.outputs, time.monotonic()
        if outputs.episode != self._episode:
            self._episode, self._override = outputs.episode, None
        if self._child.outage is not None:
            return
        if tick.views.fetched or (now_s - self._viewed_s >= self._view_period_s and None not in inputs.frames_s):
            self._views, self._viewed_s = tick.views.all(), now_s
        if self._views is None or self._worker.busy or now_s - self._shown_s < STATUS_S:
            return
        self._shown_s, self._shown_episode, decision = now_s, outputs.episode, tick.after.steering.decision
        events = [f"{event.kind}: {event.text}"[:300] for event in list(metrics.events)[-8:]]
        if metrics.limited:
            events.append(f"limited: {metrics.limit_counts()}")
        status = Status(
            outputs.episode,
            outputs.tick,
            self._instruction,
            self._views,
            mode=outputs.mode,
            reason=outputs.reason,
            command=outputs.command,
            overruled=inputs.override is not None,
            memory=() if decision is None else decision.memory,
            events=tuple(events),
            rate_hz=rate_hz,
            policy_ms=metrics.policy_ms,
            agent_ms=metrics.agent_ms,
            state=self._rules.body.hand(inputs.state) if outputs.mode != "fault" else None,
            has_agent=self._rules.has_agent,
            count=tick.after.steering.count,
        )
        self._worker.submit(partial(self._send, status))

    def close(self) -> None:
        self._worker.close(self._client.close)

    def _send(self, status: Status) -> OperatorInput:
        small = replace(status, views={name: _thinned(view) for name, view in status.views.items()})
        return self._client.call(small, CONSOLE_TIMEOUT_S)


def _thinned(image: Array) -> Array:
    stride = math.ceil(max(image.shape) / CONSOLE_SIDE_PX)
    return image[::stride, ::stride]
