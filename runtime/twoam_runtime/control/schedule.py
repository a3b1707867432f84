"""Which action plays on this tick, and when the next chunk is due."""

import math

import numpy as np
from msgspec.structs import replace

from twoam.embodiment import vectors
from twoam.messages import Array, Command, Message
from twoam_runtime.control import seam
from twoam_runtime.control.rules import Rules
from twoam_runtime.control.signals import ChunkRequest

LATENCY_WINDOW = 8
MARGIN_TICKS = 2
"""Asking this much earlier than the slowest recent chunk needed absorbs jitter."""


class Pending(Message, frozen=True):
    asked_s: float
    consumed: int = 0
    """Actions played since the observation. A starved arm stands still, so this is not the time that passed."""
    wanted: bool = True
    last_played: Array | None = None
    """At the time of the observation."""


class Schedule(Message, frozen=True):
    actions: Array | None = None
    """What is left to play, as the policy gave it. None while the arm is meant to stand."""
    observed_s: float = 0.0
    last_played: Array | None = None
    pending: Pending | None = None
    latencies_s: tuple[float, ...] = ()
    waiting: bool = False
    """The guard has not yet reached the action that is playing, so it plays again."""
    slowed: bool = False
    """That has happened in this chunk, which may therefore outlast its observation."""

    @property
    def remaining(self) -> int:
        return 0 if self.actions is None else len(self.actions)

    def cleared(self) -> "Schedule":
        """Forget what is left, and whatever the request in flight will bring."""
        pending = self.pending and replace(self.pending, wanted=False)
        return Schedule(pending=pending, latencies_s=self.latencies_s)

    def spent(self) -> "Schedule":
        """Play no more of this chunk. The request in flight is younger, and still good."""
        return replace(self, actions=None if self.actions is None else self.actions[:0], waiting=False)

    def is_due(self, now_s: float, rules: Rules) -> bool:
        if rules.pacing.lockstep:
            return self.remaining == 0
        lead, horizon = self._delay_ticks(rules) + MARGIN_TICKS, rules.contract.horizon
        # Asking before half has played would leave the new chunk less to play than its successor needs.
        runs_out = self.remaining <= min(lead, horizon // 2)
        # The actions beyond those that are meant to be executed play only while the next chunk is late.
        is_executed = self.remaining - (horizon - rules.executed) <= min(lead, rules.executed // 2)
        grows_stale = self.slowed and now_s - self.observed_s + lead * rules.period_s >= rules.limits.chunk_age_s
        return runs_out or is_executed or grows_stale

    def ask(self, command: Command, now_s: float, rules: Rules) -> tuple["Schedule", ChunkRequest]:
        """The actions that will play during inference are pinned, so the new chunk grows out of them."""
        count = 0 if rules.pacing.lockstep else min(self._delay_ticks(rules), rules.contract.max_pinned, self.remaining)
        pinned = self.actions[:count].astype(np.float32) if count and self.actions is not None else None
        return replace(self, pending=Pending(now_s, last_played=self.last_played)), ChunkRequest(command, pinned)

    def splice(self, chunk: Array, now_s: float, rules: Rules) -> "Schedule":
        """Take the answer to the pending request, from the first action that the arm has not yet played past."""
        pending = self.pending
        if pending is None or not pending.wanted:
            return replace(self, pending=None)
        chunk = chunk.astype(float)
        actions = chunk[pending.consumed : rules.executed if rules.pacing.lockstep else None]
        if pending.consumed and (played := self.last_played) is not None:
            parts, count = rules.contract.action, rules.pacing.blend_ticks
            if rules.version > 1:
                if pending.last_played is not None:
                    seam.keep_grip(chunk[pending.consumed - 1 :], played, pending.last_played, parts)
                count = min(count, seam.steps_before_grip(actions, played, parts))  # A blend would move the grasp.
            seam.blend(actions[:count], chunk[pending.consumed - 1], played, parts)
        latencies_s = (*self.latencies_s, now_s - pending.asked_s)[-LATENCY_WINDOW:]
        return Schedule(actions, pending.asked_s, self.last_played, None, latencies_s, self.waiting)

    def wanted(self, measured: Array, goal: Array, rules: Rules) -> Array | None:
        """This tick's action as the robot's target. `measured` and the last tick's `goal` are in that form too."""
        if self.actions is None or not self.remaining:
            return None
        wanted, places = goal.copy(), dict(vectors.spans(rules.body.target))
        for part, span in vectors.spans(rules.contract.action):
            if part.mode == "absolute" or not self.waiting:  # A delta or a velocity is applied once.
                place = places[part.standard]
                wanted[place] = part.target(self.actions[0, span], measured[place], goal[place], rules.period_s)
        return wanted

    def played(self, reached: bool) -> "Schedule":
        """After a tick of `wanted`. A chunk that the guard slows down plays more slowly as a whole."""
        if self.actions is None or not reached:
            return replace(self, waiting=True, slowed=True)
        pending = self.pending and replace(self.pending, consumed=self.pending.consumed + 1)
        return replace(self, actions=self.actions[1:], last_played=self.actions[0], pending=pending, waiting=False)

    def _delay_ticks(self, rules: Rules) -> int:
        return math.ceil(max(self.latencies_s, default=0) / rules.period_s - 0.25)  # Ticks jitter a little.
