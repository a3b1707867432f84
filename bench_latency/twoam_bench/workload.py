"""What a benchmark asks for: fresh frames, state and command on every call, so that no cache can answer."""

import numpy as np

from twoam.embodiment import vectors
from twoam.messages import Command, Observation
from twoam.spec import Contract

_SUBTASKS = ("pick up the bowl", "place the bowl on the plate", "pick up the bottle", "put the cheese in the basket")
_JITTER = 0.01
"""Of each number of the state: little enough to leave a quaternion a unit one."""


class Workload:
    def __init__(self, contract: Contract, frame_size: tuple[int, int] | None = None, long: bool = False) -> None:
        """`long` commands carry all three points, and short ones a single point."""
        self._contract, self._random = contract, np.random.default_rng(0)
        self.frame_size = frame_size or contract.image_size
        self._hints = ("grasp", "place", "move")[: 3 if long else 1] if contract.takes_hints else ()
        self._calls = 0

    def observation(self) -> Observation:
        cameras, home = self._contract.cameras, vectors.at_home(self._contract.state)
        frames = self._random.integers(0, 256, (len(cameras), *self.frame_size, 3), dtype=np.uint8)
        state = home + self._random.uniform(-_JITTER, _JITTER, len(home))
        return Observation(images=dict(zip(cameras, frames, strict=True)), state=state)

    def command(self) -> Command:
        self._calls += 1
        points = {name: self._random.integers(100, 900, 2).tolist() for name in self._hints}
        return Command(_SUBTASKS[self._calls % len(_SUBTASKS)], **points)
