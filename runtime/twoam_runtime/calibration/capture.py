"""Takes a sample wherever the arm comes to rest in a new pose."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from twoam_runtime.calibration import marker
from twoam_runtime.calibration.poses import Poses, Sample, is_near
from twoam_runtime.calibration.sources import Moment

STILL_M, STILL_RAD = 0.0005, np.radians(0.2)
STILL_S = 0.5
"""How long the hand must have rested when a picture is taken. It covers a camera that dates its frames late."""
AHEAD_S = 0.1
"""A picture that is newer than the robot's reading by more may show a motion that has not been read yet."""
RETRY_S = 0.5


def capture(moments: Iterable[Moment], poses: Poses, total: int, tell: Callable[[str], None]) -> None:
    """Add to `poses` until it has `total`, or the moments end."""
    tried_s, told_s = -np.inf, None
    for rest_s, moment in _at_rest(moments):
        if moment.picture_s < tried_s + RETRY_S or not poses.is_new(moment.hand):
            continue
        tried_s, picture = moment.picture_s, moment.picture()
        pixels = marker.find(picture) if poses.index.target == "marker" else np.empty((0, 2))
        if pixels is None:
            if told_s != rest_s:
                tell("the arm is still, and the marker is not seen well. Face it and its margin to the camera")
            told_s = rest_s
            continue
        poses.add(Sample(hand=tuple(moment.hand.tolist()), pixels=tuple((x, y) for x, y in pixels.tolist())), picture)
        tell("took pose {} at ({:.2f}, {:.2f}, {:.2f}) m".format(len(poses.index.samples), *moment.hand))
        if len(poses.index.samples) >= total:
            return


def _at_rest(moments: Iterable[Moment]) -> Iterator[tuple[float, Moment]]:
    """Those whose picture is known to show the pose, each with the time at which its rest began."""
    first: Moment | None = None
    for moment in moments:
        if first is None or not is_near(first.hand, moment.hand, STILL_M, STILL_RAD):
            first = moment
        if first.hand_s + STILL_S <= moment.picture_s <= moment.hand_s + AHEAD_S:
            yield first.hand_s, moment
