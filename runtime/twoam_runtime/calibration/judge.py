"""Whether poses can give a calibration, which of them are wrong, and how good the result is."""

from dataclasses import dataclass

import cv2
import numpy as np

from twoam import pose
from twoam.errors import InputError
from twoam.messages import Array
from twoam_runtime.calibration.fit import Fit, Problem, refine, robust_fit

MIN_POSES = 8
MIN_SPREAD_M, MIN_TURN_DEG = 0.02, 5.0
MARKER_NOISE_PX, CLICK_NOISE_PX = 0.2, 0.5
"""The least that is assumed, however well the poses agree."""
OUTLIER_MEDIANS, OUTLIER_NOISES, MAX_OUTLIER_SHARE = 5, 10, 0.25
MAX_HELD_OUT_SHARE = 0.01
"""Of the picture's longer side: 10 of a hint's 1000."""
MAX_DOUBT_M, MAX_DOUBT_DEG = 0.01, 1.0
STANDARD_ERRORS = 1.73
"""An error in two dimensions stays within this many times its root mean square 19 times in 20."""
_CAUSES = "The camera or the marker may have moved, or the clicks or the lens may be wrong"


@dataclass(frozen=True)
class Result:
    fit: Fit
    used: Array
    """For each pose, False if it disagrees with the rest."""
    errors_px: Array
    """For each pose, by a fit that was made without it."""
    fitted_px: float
    doubt_m: float
    doubt_deg: float
    """How far the camera's position and orientation may be off."""
    fits_lens: bool

    @property
    def held_out_px(self) -> float:
        return _rms(self.errors_px[self.used])

    @property
    def _advice(self) -> str:
        tilt = ", with the hand tilted" if len(self.fit.points) > 1 else ""
        lens = ", or give the lens with --lens" if self.fits_lens else ""
        return f"Add poses near the camera, far from it and in the picture's corners{tilt}{lens}"

    @property
    def refusal(self) -> str | None:
        if (~self.used).mean() > MAX_OUTLIER_SHARE:
            return f"{(~self.used).sum()} of {len(self.used)} poses disagree with the rest. {_CAUSES}"
        if not self.held_out_px <= (limit_px := MAX_HELD_OUT_SHARE * max(self.fit.camera.size_px)):
            missed = f"poses left out of the fit are missed by {self.held_out_px:.1f} px"
            return f"{missed}, and the limit is {limit_px:.1f}. {_CAUSES}. {self._advice}"
        if not (self.doubt_m <= MAX_DOUBT_M and self.doubt_deg <= MAX_DOUBT_DEG):
            known = f"these poses place the camera only to {100 * self.doubt_m:.2f} cm and {self.doubt_deg:.2f}°"
            return f"{known}, and the limit is {100 * MAX_DOUBT_M:g} cm and {MAX_DOUBT_DEG:g}°. {self._advice}"
        return None


def calibrate(problem: Problem) -> Result:
    """Raises for poses that are not worth fitting. Any other fault is the result's `refusal`."""
    _check_spread(problem)
    noise_px = MARKER_NOISE_PX if problem.has_marker else CLICK_NOISE_PX
    try:
        rough = robust_fit(problem, noise_px)
    except cv2.error:
        raise InputError("the hand is at one place in every picture. Check the camera, and the clicks") from None
    errors_px = rough.errors_px(problem)
    used = errors_px <= max(OUTLIER_MEDIANS * np.median(errors_px), OUTLIER_NOISES * noise_px)
    _check_spread(good := problem.only(used), f"{(~used).sum()} poses disagree with the rest, and without them ")
    noise_px = max(noise_px, _rms(errors_px[used]) / np.sqrt(2))
    fit, variances = refine(good, rough, noise_px)

    count, errors_px = len(good.hands), fit.errors_px(problem)
    fitted_px = _rms(errors_px[used])
    others = [refine(good.only(np.arange(count) != left), fit, noise_px)[0] for left in range(count)]
    errors_px[used] = [other.errors_px(good)[left] for left, other in enumerate(others)]
    # The fit's own variances show what the poses leave open, but take the arm's errors for each corner's own noise.
    # The jackknife does the reverse.
    variances = np.maximum(variances, (count - 1) * np.var([_gap(fit, other) for other in others], axis=0))
    doubt_m, doubt_rad = (STANDARD_ERRORS * np.sqrt(variances.reshape(2, 3).sum(axis=1))).tolist()
    return Result(fit, used, errors_px, fitted_px, doubt_m, float(np.degrees(doubt_rad)), problem.fits_lens)


def _check_spread(problem: Problem, preface: str = "") -> None:
    if (count := len(problem.hands)) < MIN_POSES:
        raise InputError(f"{preface}there are {count} poses, and a fit needs {MIN_POSES}. Add {MIN_POSES - count} more")
    spreads_m, directions = _spreads(problem.hands[:, None, pose.XYZ])
    # One plane shows a known lens's pose, but not a focal length.
    for axis, shape in enumerate(["at one place", "along one line", "in one plane"][: 2 + problem.fits_lens]):
        if spreads_m[axis] < MIN_SPREAD_M:
            remedy = f"Add some that lie 10 cm or more away along the base's {_axis_name(directions[axis])}"
            raise InputError(f"{preface}the poses are all {shape}. {remedy}")
    turns_rad, axes = _spreads(pose.to_matrix(problem.hands[:, pose.QUAT]))
    if problem.has_marker and np.degrees(turns_rad[-1]) < MIN_TURN_DEG:
        how, about = f"turns only about its own {_axis_name(axes[-1])}", "another axis"
        if np.degrees(turns_rad[0]) < MIN_TURN_DEG:
            how, about = "hardly turns", "two different axes"
        remedy = f"Add poses with it tilted by 20° or more about {about}"
        raise InputError(f"{preface}the hand {how}, which leaves the marker's place on it open. {remedy}")


def _spreads(rows: Array) -> tuple[Array, Array]:
    """Standard deviations of [poses, n, 3] over the poses, largest first, and the direction of each."""
    _, sizes, directions = np.linalg.svd((rows - rows.mean(axis=0)).reshape(-1, 3), full_matrices=False)
    return sizes / np.sqrt(len(rows)), directions


def _axis_name(direction: Array) -> str:
    return "xyz"[np.abs(direction).argmax()]


def _gap(fit: Fit, other: Fit) -> Array:
    turn = pose.difference(np.array(fit.camera.orientation_xyzw), np.array(other.camera.orientation_xyzw))
    return np.append(np.subtract(other.camera.position_m, fit.camera.position_m), turn)


def _rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))
