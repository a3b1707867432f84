"""What the arm is doing, as someone who watches it would say."""

import math
from typing import Literal

import numpy as np

from twoam.messages import Array
from twoam.operator import Mode
from twoam_runtime.control import Rules
from twoam_runtime.control.signals import Record

BRIEF_PAUSE_S = 0.5
"""Lockstep pauses for every chunk. A pause shorter than this does not interrupt `moving`, which would flicker."""
STILL_S = 1.0
STILL_CHANGE = 0.003
"""In metres, radians, or the gripper's range. It is above a sensor's noise."""


class Activity:
    def __init__(self, rules: Rules) -> None:
        self.mode: Mode | Literal["still"] = "waiting"
        self.reason, self.lasted_s = "", 0.0
        self._body, self._still_ticks = rules.body, STILL_S / rules.period_s
        self._place: Array | None = None
        self._ticks_there = 0
        self._began_s = self._driven_s = -math.inf

    def add(self, record: Record, now_s: float) -> None:
        """`now_s` is the operator's time, which passes in a paused world too."""
        outputs = record.outputs
        mode: Mode | Literal["still"] = outputs.mode
        reason = outputs.reason
        if outputs.awaits_answer and now_s - self._driven_s < BRIEF_PAUSE_S:
            mode, reason = self.mode, self.reason
        elif mode == "moving":
            mode, self._driven_s = "still" if self._has_stayed(record.inputs.state) else mode, now_s
        elif mode != "waiting":
            self._place, self._driven_s = None, -math.inf
        if (mode, reason) != (self.mode, self.reason):
            self.mode, self.reason, self._began_s = mode, reason, now_s
        self.lasted_s = now_s - self._began_s

    def _has_stayed(self, state: Array) -> bool:
        place = self._body.measured(state)
        if self._place is None or np.abs(place - self._place).max() > STILL_CHANGE:
            self._place, self._ticks_there = place, 0
        self._ticks_there += 1
        return self._ticks_there > self._still_ticks
