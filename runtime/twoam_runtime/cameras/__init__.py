"""What the control loop needs of a camera.

A camera plugs in through the `twoam.cameras` entry point, as
`open_camera(options: Mapping[str, Any], now: Callable[[], float]) -> Camera`, where `now` is the loop's clock.
It returns with the first frame in hand.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from twoam import plugins
from twoam.errors import InputError, TwoamError
from twoam.messages import Array

CALIBRATION_KEY = "calibration"


@dataclass(frozen=True)
class Frame:
    image: Array
    """Upright RGB, already cropped. The Agent and the policy both get all of it, so points mean the same to both."""
    time_s: float
    """When it was captured, on the loop's clock."""


class Camera(Protocol):
    @property
    def captured_s(self) -> float | None:
        """The newest frame's time, or None before the first. Unlike `latest`, it never renders."""

    def latest(self) -> Frame | None:
        """The newest frame, without waiting for another."""

    def close(self) -> None: ...


def open_configured(name: str, table: Mapping[str, Any], now: Callable[[], float], moves_hardware: bool) -> Camera:
    """The camera that the config's `[cameras.<name>]` describes."""
    kind = table["kind"].strip().lower()
    options = {key: value for key, value in table.items() if key not in ("kind", CALIBRATION_KEY)}
    if kind == "video" and moves_hardware:
        raise InputError(f"[cameras.{name}] is a video file, which would drive a real arm blind. Add --shadow")
    try:
        return plugins.find("camera", kind)(options, now)
    except TwoamError as error:
        raise TwoamError(f"[cameras.{name}] {error}") from None
