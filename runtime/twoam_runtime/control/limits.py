"""The guard's limits. The defaults are slow enough for a first run on a real arm."""

import math

from msgspec.structs import asdict, force_setattr

from twoam.config import Settings
from twoam.errors import InputError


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
    frame_age_s: float = 0.2
    state_age_s: float = 0.15
    chunk_age_s: float = 2.5
    """Counted from the observation that the chunk was computed from."""
    command_age_s: float = 15.0
    """Caps the lifetime that an Agent asks for."""
    tick_gap_s: float = 0.2
    """The longest pause between two ticks of a moving arm."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_corner = name in ("workspace_min_m", "workspace_max_m")
            force_setattr(self, name, tuple(map(float, value)) if is_corner else float(value))  # They may be numpy's.
            if not is_corner and not 0 < value < math.inf:
                raise InputError(f"{name} must be a finite number above 0, not {value}")
        sides = zip(self.workspace_min_m, self.workspace_max_m, strict=True)
        if not all(-math.inf < low < high < math.inf for low, high in sides):
            raise InputError("workspace_min_m must be finite and below workspace_max_m on every axis")
