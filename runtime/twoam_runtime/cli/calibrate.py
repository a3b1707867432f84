"""twoam-calibrate: find the agent camera from poses of the arm."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from twoam.cli import POSITIVE, command, exclusive, say
from twoam.errors import InputError, TwoamError
from twoam.messages import STANDARD_VIEWS

if TYPE_CHECKING:
    from twoam.calibration import Lens
    from twoam_runtime.calibration.poses import Poses
    from twoam_runtime.calibration.sources import Source

LIVE_POSES = 12


@command("twoam-calibrate")
@click.option("--marker", type=Path, metavar="FILE", help="write the marker at true size, as .pdf or .png, and end")
@click.option("--config", "file", type=Path, metavar="FILE", help="default: twoam.toml here")
@click.option("--camera", default=STANDARD_VIEWS[0], metavar="NAME", help="its table under [cameras]")
@click.option("--recording", type=Path, metavar="FILE", help="take the poses from this, and not from the rig")
@click.option("--poses", "count", type=POSITIVE, metavar="N", help="how many to take (default: 12, or a recording's)")
@click.option("--add", is_flag=True, help="add to the folder's poses, if neither camera nor marker has moved")
@click.option("--fingertips", is_flag=True, help="use no marker, and write a page for clicking the fingertips")
@click.option("--clicks", type=Path, metavar="FILE", help="fit the folder's poses to what that page saved")
@click.option("--fit", is_flag=True, help="fit the folder's poses, and take none")
@click.option("--lens", "lens_file", type=Path, metavar="FILE", help="intrinsics and distortion, from OpenCV or ROS")
@click.option("--folder", type=Path, default="calibration", metavar="DIR", help="for the poses and the result")
def main(
    marker: Path | None,
    file: Path | None,
    camera: str,
    recording: Path | None,
    count: int | None,
    add: bool,
    fingertips: bool,
    clicks: Path | None,
    fit: bool,
    lens_file: Path | None,
    folder: Path,
) -> None:
    """Find the agent camera's pose and lens from poses that you put the arm in. It never moves the arm."""
    for taking in ("--recording", "--config", "--camera", "--poses", "--add", "--fingertips"):
        exclusive("--marker", "--clicks", "--fit", taking)
    for rig in ("--config", "--camera"):
        exclusive("--recording", rig)

    from twoam_runtime.calibration import clicks as clicking
    from twoam_runtime.calibration import marker as printing
    from twoam_runtime.calibration import sources
    from twoam_runtime.calibration.finish import choose_lens, finish
    from twoam_runtime.calibration.lens_files import read_lens
    from twoam_runtime.calibration.poses import INDEX_NAME, Poses
    from twoam_runtime.run import config

    if marker is not None:
        printing.write(marker)
        say(f"Print {marker} at actual size: its black square is {printing.SIDE_MM} mm. Keep the white margin")
        return
    given = None if lens_file is None else read_lens(lens_file)
    poses = Poses.load(folder) if add or fit or clicks else None
    if poses is None and (folder / INDEX_NAME).exists():
        raise InputError(f"{folder} already holds poses. Use --add or --fit, or delete it if the camera has moved")
    if poses is None or add:
        source = sources.recorded(recording) if recording else sources.live(config.load(file), camera)
        poses = _take(source, folder, poses, fingertips, count or (None if recording else LIVE_POSES), given)
    if clicks is not None:
        clicking.take(clicks, poses)
        clicking.write_page(poses)
    elif poses.index.target == "fingertips" and not (fit and any(sample.pixels for sample in poses.index.samples)):
        say(f"Open {clicking.write_page(poses)} in a browser, click, save, and give that file to --clicks")
        return
    lens = choose_lens(given, poses.index.optics)
    try:
        finish(poses, lens, say)
    except InputError as error:
        raise InputError(f"{error}. The poses are kept in {folder}, and --add takes more") from None


def _take(
    opening: "AbstractContextManager[Source]",
    folder: Path,
    poses: "Poses | None",
    fingertips: bool,
    count: int | None,
    lens: "Lens | None",
) -> "Poses":
    from twoam_runtime.calibration.capture import capture
    from twoam_runtime.calibration.finish import choose_lens
    from twoam_runtime.calibration.poses import MAX_POSES, Index, Poses

    with opening as (optics, moments):
        if choose_lens(lens, optics) is None and fingertips:  # Before the operator's work, and not after it.
            say("notice: this camera does not give its lens, and clicks seldom settle one. Use the marker, or --lens")
        poses = poses or Poses(folder, Index(target="fingertips" if fingertips else "marker", optics=optics))
        if poses.index.optics != optics or (fingertips and poses.index.target != "fingertips"):
            raise InputError(f"{folder} has poses of another camera, mode, crop or target. Give another --folder")
        had = len(poses.index.samples)
        if had + (count or 1) > MAX_POSES:
            raise InputError(f"a folder takes {MAX_POSES} poses, and {folder} has {had}. Ask for fewer --poses")
        say(f"Taking {count or 'all'} poses, one wherever the arm rests in a new place")
        try:
            capture(moments, poses, had + count if count else MAX_POSES, say)
        except (TwoamError, KeyboardInterrupt):
            if poses.index.samples:
                say(f"{len(poses.index.samples)} poses are kept in {folder}. Go on with --add, or use them with --fit")
            raise
    if not poses.index.samples:
        wanted = "the marker in view" if poses.index.target == "marker" else "views being recorded"
        raise InputError(f"the arm never rests with {wanted}. Record again, and wait two seconds in each pose")
    return poses


if __name__ == "__main__":
    sys.exit(main())
