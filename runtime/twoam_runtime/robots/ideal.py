"""An arm that is always where it was told to be, to try a bundle, an Agent or a network with no simulator."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twoam.config import Settings, convert
from twoam.messages import Array
from twoam.spec import Side
from twoam_runtime.cameras import Frame
from twoam_runtime.control.limits import Limits
from twoam_runtime.robots import Reading, RobotInfo

HOME = (0.5, 0.0, 0.35, 1.0, 0.0, 0.0, 0.0, 0.0)
_PHASES = 64


class Options(Settings, frozen=True):
    image_size: tuple[Side, Side] = (256, 256)


class NoiseCamera:
    """Each frame differs from the last and none compresses, which is the most work for a policy and a recorder."""

    def __init__(self, size: tuple[int, int], seed: int, now: Callable[[], float]) -> None:
        self._noise = np.random.default_rng(seed).integers(0, 256, (size[0] + _PHASES, size[1], 3), np.uint8)
        self._height, self._now, self._phase = size[0], now, 0

    @property
    def captured_s(self) -> float:
        return self._now()

    def latest(self) -> Frame:
        self._phase = (self._phase + 1) % _PHASES
        return Frame(self._noise[self._phase : self._phase + self._height], self._now())

    def close(self) -> None: ...


class IdealArm:
    info = RobotInfo("the ideal arm", simulated=True, limits=Limits())

    def __init__(self, options: Options, now: Callable[[], float]) -> None:
        self._now = now
        self.cameras = NoiseCamera(options.image_size, 0, now), NoiseCamera(options.image_size, 1, now)
        self.home()

    def read(self) -> Reading:
        return Reading(self._state, self._now())

    def send(self, target: Array) -> None:
        self._state: Array = target

    def home(self) -> None:
        self._state = np.array(HOME)

    def stop(self) -> None: ...

    def recover(self) -> None: ...

    def close(self) -> None: ...


def open_robot(options: Mapping[str, Any], now: Callable[[], float]) -> IdealArm:
    return IdealArm(convert(dict(options), Options, "[robot]"), now)
