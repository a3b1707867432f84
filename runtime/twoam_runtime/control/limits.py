"""The guard's limits. The defaults are slow enough for a first run on a real arm."""

import math

import numpy as np
from msgspec.structs import asdict, force_setattr, replace

from twoam.config import Settings
from twoam.errors import InputError
from twoam.messages import Array
from twoam.spec import Contract

_USUAL_PERIOD_S, _USUAL_CHUNK_S = 0.05, 0.8


class Limits(Settings, frozen=True, kw_only=True):
    workspace_min_m: tuple[float, float, float] = (0.2, -0.5, 0.0)
    workspace_max_m: tuple[float, float, float] = (0.8, 0.5, 0.7)
    workspace_margin_m: float = 0.02
    """How far outside the box the measured pose may be. Targets stay inside it."""
    speed_m_s: float = 0.25
    acceleration_m_s2: float = 1.5
    rotation_rad_s: float = 1.0
    rotation_rad_s2: float = 5.0
    tracking_error_m: float = 0.05
    tracking_error_rad: float = 0.5
    joint_min_rad: tuple[float, ...] = ()
    joint_max_rad: tuple[float, ...] = ()
    """The limits on joints bind only targets that are joints. Every arm of a robot has the same ones."""
    joint_speed_rad_s: float = 1.0
    joint_acceleration_rad_s2: float = 5.0
    tracking_error_joint_rad: float = 0.3
    frame_age_s: float = 0.2
    state_age_s: float = 0.15
    chunk_age_s: float = 2.5
    """Counted from the observation that the chunk was computed from."""
    command_age_s: float = 60.0
    """Caps a command's lifetime, counted from the frame that the Agent saw."""
    agent_silence_s: float = 15.0
    """Caps it counted from the Agent's answer, so this is the longest that the arm follows a hung Agent."""
    tick_gap_s: float = 0.2
    """The longest pause between two ticks of a moving arm."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_bound = "_min_" in name or "_max_" in name
            force_setattr(self, name, tuple(map(float, value)) if is_bound else float(value))  # They may be numpy's.
            if not is_bound and not 0 < value < math.inf:
                raise InputError(f"{name} must be a finite number above 0, not {value}")
        if not _are_ranges(self.workspace_min_m, self.workspace_max_m):
            raise InputError("workspace_min_m must be finite and below workspace_max_m on every axis")
        if not _are_ranges(self.joint_min_rad, self.joint_max_rad):
            raise InputError("joint_min_rad must be finite and below joint_max_rad for every joint")

    def for_policy(self, contract: Contract) -> "Limits":
        """A robot's defaults are for chunks of 0.8 s at 20 Hz. Longer ticks and chunks are allowed their own length."""
        period_s = 1 / contract.rate_hz
        longer_tick_s = max(period_s - _USUAL_PERIOD_S, 0)
        longer_chunk_s = max((contract.executed or contract.horizon) * period_s - _USUAL_CHUNK_S, 0)
        return replace(
            self,
            tick_gap_s=self.tick_gap_s + longer_tick_s,
            chunk_age_s=self.chunk_age_s + longer_chunk_s,
            # A longer tick notices a frozen camera later. This makes up for as much of that as a camera can spare.
            frame_age_s=self.frame_age_s - min(longer_tick_s, self.frame_age_s / 10),
        )

    def outside_workspace_m(self, positions: Array) -> Array:
        """How far positions [..., 3] are beyond the box along any axis. It is negative inside."""
        return np.maximum(self.workspace_min_m - positions, positions - self.workspace_max_m).max(axis=-1)


def _are_ranges(lows: tuple[float, ...], highs: tuple[float, ...]) -> bool:
    return len(lows) == len(highs) and all(
        -math.inf < low < high < math.inf for low, high in zip(lows, highs, strict=True)
    )
