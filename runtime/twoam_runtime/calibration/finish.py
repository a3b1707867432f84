"""From a folder of poses to the calibration file, its picture and its report."""

from collections.abc import Callable

import msgspec
import numpy as np

from twoam.calibration import Lens
from twoam.errors import InputError
from twoam_runtime.calibration import marker
from twoam_runtime.calibration.drawing import write_sheet
from twoam_runtime.calibration.fit import Problem, plain_lens
from twoam_runtime.calibration.judge import Result, calibrate
from twoam_runtime.calibration.poses import Poses
from twoam_runtime.cameras import CALIBRATION_KEY
from twoam_runtime.cameras.optics import CalibrationFile, Optics, write_stored

RESULT_NAME, SHEET_NAME = "camera.json", "check.jpg"


def choose_lens(given: Lens | None, optics: Optics) -> Lens | None:
    """A file's in place of the camera's own. It is never scaled: another mode may read another part of the sensor."""
    if given is not None and given.size_px != optics.sensor.size_px:
        sizes = "--lens is for {:g} × {:g} pixels, and the camera gives {} × {}"
        remedy = "Set its `width` and `height` to match, or leave out --lens"
        raise InputError(f"{sizes.format(*given.size_px, *optics.sensor.size_px)} before any turn or crop. {remedy}")
    return given or optics.lens


def finish(poses: Poses, lens: Lens | None, tell: Callable[[str], None]) -> None:
    """`lens` is of the sensor's picture, and is fitted if there is none. A refusal writes no calibration."""
    optics = poses.index.optics
    seen = {number: sample for number, sample in enumerate(poses.index.samples, 1) if sample.pixels}
    problem = Problem(
        np.array([sample.hand for sample in seen.values()]),
        np.array([sample.pixels for sample in seen.values()]),
        optics.to_view(lens or plain_lens(*optics.sensor.size_px)),
        fits_lens=lens is None,
    )
    result, sheet, path = calibrate(problem), poses.folder / SHEET_NAME, poses.folder / RESULT_NAME
    write_sheet(sheet, poses, list(seen), problem, result)
    for number, error_px, used in zip(seen, result.errors_px, result.used, strict=True):
        if not used:
            tell(f"notice: pose {number} is {error_px:.1f} px from where the others put it, and is not used")
    tell(f"{sheet} shows the projected hand in each pose")
    if result.refusal is not None:
        raise InputError(result.refusal)
    camera = optics.to_sensor(result.fit.camera)
    write_stored(path, CalibrationFile(sensor=optics.sensor, camera=camera, held_out_px=result.held_out_px))
    _report(result, tell)
    tell(f"In twoam.toml, add to the camera's table: {CALIBRATION_KEY} = {msgspec.json.encode(str(path)).decode()}")
    print(_as_table(result))


def _report(result: Result, tell: Callable[[str], None]) -> None:
    worst_px = result.errors_px[result.used].max()
    tell(f"{result.used.sum()} poses, with the lens {'fitted' if result.fits_lens else 'given'}")
    held_out = f"{result.held_out_px:.2f} px on poses left out of it (worst {worst_px:.2f})"
    tell(f"reprojection error: {result.fitted_px:.2f} px in the fit, and {held_out}")
    tell(f"the camera's pose is likely within {1000 * result.doubt_m:.1f} mm and {result.doubt_deg:.2f}°")
    if len(corners := result.fit.points) > 1:
        side_mm = 1000 * marker.sides(corners).mean()
        tell(f"the marker measures {side_mm:.1f} mm a side, and is {marker.SIDE_MM} when printed at true size")


def _as_table(result: Result) -> str:
    """The view's calibration, for training on data that twoam did not record."""
    fields = msgspec.to_builtins(result.fit.camera)
    return "\n".join(["[data.sets.camera]", *(f"{key} = {np.round(fields[key], 6).tolist()}" for key in fields)])
