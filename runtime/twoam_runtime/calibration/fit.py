"""The camera that best explains where points on the hand were seen.

Each of the marker's corners is an unknown point in the hand's frame. So neither its mounting nor its printed size is
assumed, and the robot's own motion gives the scale. A click is the one known point, the hand's origin.
"""

from dataclasses import dataclass, replace

import cv2
import msgspec
import numpy as np
from scipy.optimize import least_squares

from twoam import pose
from twoam.calibration import Calibration, Lens
from twoam.messages import Array

LENS_SPREAD = np.array([1.0, 0.01, 0.03, 0.03, 0.3, 0.2])
"""How far ordinary lenses lie from a plain guess: the logarithms of the focal length and of the pixels' aspect, the
centre as a share of the picture, k1 and k2. It settles only what the poses leave open."""
FOCAL_GUESSES = (1.0, 0.5, 2.0)
MAX_EVALUATIONS = 60


@dataclass(frozen=True)
class Problem:
    hands: Array
    """[poses, 7]"""
    pixels: Array
    """[poses, points, 2]"""
    lens: Lens
    fits_lens: bool
    """`lens` is only a guess."""

    @property
    def has_marker(self) -> bool:
        return self.pixels.shape[1] > 1

    def only(self, kept: Array) -> "Problem":
        return replace(self, hands=self.hands[kept], pixels=self.pixels[kept])


@dataclass(frozen=True)
class Fit:
    camera: Calibration
    points: Array
    """[points, 3] in the hand's frame."""

    def pixels(self, hands: Array) -> Array:
        return self.camera.pixels(in_base(hands, self.points))

    def errors_px(self, problem: Problem) -> Array:
        """For each pose, the root mean square over its points."""
        return np.sqrt(((self.pixels(problem.hands) - problem.pixels) ** 2).sum(axis=-1).mean(axis=-1))


def in_base(hands: Array, points: Array) -> Array:
    """Points [n, 3] of the hand's frame, at each of the poses [..., 7]."""
    return points @ np.swapaxes(pose.to_matrix(hands[..., pose.QUAT]), -1, -2) + hands[..., None, pose.XYZ]


def plain_lens(width: int, height: int) -> Lens:
    return Lens(size_px=(width, height), focal_px=(width, width), centre_px=(width / 2, height / 2))


def robust_fit(problem: Problem, noise_px: float) -> Fit:
    """From no knowledge of the camera's place, and little moved by a few poses that are plain wrong."""
    fits = [_first_guess(problem, scale) for scale in (FOCAL_GUESSES if problem.fits_lens else (1.0,))]
    fits = [refine(problem, fit, 10 * noise_px, robust=True)[0] for fit in fits]
    best = min(fits, key=lambda fit: float(np.median(fit.errors_px(problem))))
    return refine(problem, best, 2 * noise_px, robust=True)[0]


def refine(problem: Problem, start: Fit, noise_px: float, robust: bool = False) -> tuple[Fit, Array]:
    """The least squares fit near `start`, and the variances of the camera's xyz and of its turn about each axis."""
    orientation = np.array(start.camera.orientation_xyzw)
    lens_terms = slice(6, 6 + len(LENS_SPREAD) * problem.fits_lens)

    def unpack(values: Array) -> Fit:
        lens = _lens_from(values[lens_terms], problem.lens) if problem.fits_lens else problem.lens
        points = values[lens_terms.stop :].reshape(-1, 3) if problem.has_marker else start.points
        return Fit(lens.at(values[:3], pose.turn(orientation, values[3:6])), points)

    def residuals(values: Array) -> Array:
        misses = (unpack(values).pixels(problem.hands) - problem.pixels).ravel() / noise_px
        return np.append(misses, values[lens_terms] / LENS_SPREAD) if problem.fits_lens else misses

    first = [*start.camera.position_m, 0, 0, 0]
    first += [*_terms_of(start.camera, problem.lens)] * problem.fits_lens + [*start.points.flat] * problem.has_marker
    found = least_squares(residuals, first, loss="cauchy" if robust else "linear", max_nfev=MAX_EVALUATIONS)
    _, strengths, directions = np.linalg.svd(found.jac, full_matrices=False)
    return unpack(found.x), ((directions[:, :6] / np.maximum(strengths, 1e-9)[:, None]) ** 2).sum(axis=0)


def _first_guess(problem: Problem, focal_scale: float) -> Fit:
    """As if the marker were at the hand's origin."""
    focal_x, focal_y = (focal_scale * focal for focal in problem.lens.focal_px)
    lens = msgspec.structs.replace(problem.lens, focal_px=(focal_x, focal_y))
    origins = np.ascontiguousarray(problem.hands[:, pose.XYZ])
    rays = (problem.pixels.mean(axis=1) - lens.centre_px) / lens.focal_px
    _, rotvec, shift = cv2.solvePnP(origins, rays, np.eye(3), np.zeros(4), flags=cv2.SOLVEPNP_SQPNP)
    orientation = pose.from_rotvec(-rotvec.ravel())
    camera = lens.at(-pose.to_matrix(orientation) @ shift.ravel(), orientation)
    return Fit(camera, np.zeros((problem.pixels.shape[1], 3)))


def _lens_from(terms: Array, guess: Lens) -> Lens:
    focal, aspect = np.exp(terms[:2].clip(-5, 5)).tolist()
    x, y = (guess.centre_px + terms[2:4] * max(guess.size_px)).tolist()
    return Lens(
        size_px=guess.size_px,
        focal_px=(guess.focal_px[0] * focal, guess.focal_px[1] * focal * aspect),
        centre_px=(x, y),
        distortion=(*terms[4:].tolist(), 0.0, 0.0),
    )


def _terms_of(lens: Lens, guess: Lens) -> Array:
    across, down = np.log(np.divide(lens.focal_px, guess.focal_px))
    centre = np.subtract(lens.centre_px, guess.centre_px) / max(guess.size_px)
    return np.array([across, down - across, *centre, *(lens.distortion[:2] or (0, 0))])
