"""The two kinds of target that the arm tracks, so that what checks and interpolates them is written once."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from twoam.embodiment import Joints, Pose
from twoam.errors import TwoamError
from twoam.messages import Array
from twoam.pose import QUAT
from twoam_runtime.robots.franka.kinematics import JOINTS

SpaceName = Literal["pose", "joints"]


@dataclass(frozen=True, eq=False)
class Space:
    """A way through it has a row for each thing with a speed of its own: translation and rotation, or each joint."""

    part: Pose | Joints
    units: tuple[str, ...]
    creep: tuple[float, ...]
    """Speeds that are always allowed, so that what is left of a segment is closed when the targets stand still."""
    top_speed: tuple[float, ...]
    """More than any guard would allow."""

    def separation(self, start: Array, end: Array) -> Array:
        return self.part.difference(start, end).reshape(len(self.units), -1)

    def shift(self, start: Array, way: Array) -> Array:
        """The inverse of `separation`."""
        return self.part.advance(start, way.ravel())

    def check_step(self, start: Array, target: Array, period_s: float) -> None:
        """franky has no speed limit, and takes a zero quaternion for no rotation."""
        if not np.isfinite(target).all():
            raise TwoamError(f"a target is not finite: {target}")
        if isinstance(self.part, Pose) and abs(np.linalg.norm(target[QUAT]) - 1) >= 1e-3:
            raise TwoamError(f"a target has no unit quaternion: {target}")
        steps = np.linalg.norm(self.separation(start, target), axis=1)
        for step, unit, speed in zip(steps, self.units, self.top_speed, strict=True):
            if step > speed * period_s:
                raise TwoamError(
                    f"a target jumped by {step:.2f} {unit}, which is over {speed:g} {unit}/s. "
                    "Either it did not pass a guard, or a speed under [limits] is too high"
                )


SPACES: dict[SpaceName, Space] = {
    "pose": Space(Pose(), ("m", "rad"), creep=(0.01, 0.05), top_speed=(2.0, 10.0)),
    "joints": Space(Joints(count=JOINTS), ("rad",) * JOINTS, creep=(0.05,) * JOINTS, top_speed=(3.0,) * JOINTS),
}
