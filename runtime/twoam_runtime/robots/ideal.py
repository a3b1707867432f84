"""An arm that is always where it was told to be, to try a bundle, an Agent or a network with no simulator."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twoam.config import Settings, convert
from twoam.embodiment import Embodiment, Gripper, vectors
from twoam.embodiment.body import Body
from twoam.messages import Array
from twoam.spec import Side
from twoam_runtime.cameras import Frame
from twoam_runtime.control.limits import Limits
from twoam_runtime.robots import Reading, RobotInfo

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
    """It takes on whatever arms, cameras and rate its policy has."""

    def __init__(self, options: Options, now: Callable[[], float]) -> None:
        self._options, self._now = options, now
        self.adapt(Embodiment())

    def adapt(self, embodiment: Embodiment) -> None:
        target = vectors.standard(embodiment.action)
        others = (part.standard if part.mode == "absolute" else part for part in embodiment.state)
        body = Body(state=tuple(dict.fromkeys([*target, *others])), target=target)
        self.info = RobotInfo("the ideal arm", simulated=True, limits=Limits(), rate_hz=embodiment.rate_hz, body=body)
        size = self._options.image_size
        self.cameras = {name: NoiseCamera(size, seed, self._now) for seed, name in enumerate(embodiment.cameras)}
        self.home()

    def read(self) -> Reading:
        return Reading(self._state, self._now())

    def send(self, target: Array) -> None:
        self._state: Array = np.concatenate([target, self._state[len(target) :]])

    def grip(self, closure: float) -> None:
        span = next(span for part, span in vectors.spans(self.info.body.state) if isinstance(part, Gripper))
        self._state = self._state.copy()
        self._state[span] = closure

    def home(self) -> None:
        self._state = vectors.at_home(self.info.body.state)

    def stop(self) -> None: ...

    def recover(self) -> None: ...

    def close(self) -> None: ...


def open_robot(options: Mapping[str, Any], now: Callable[[], float]) -> IdealArm:
    return IdealArm(convert(dict(options), Options, "[robot]"), now)
