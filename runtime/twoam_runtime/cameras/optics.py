"""Which camera and mode a picture comes from, and the file that holds that camera's calibration."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

import msgspec

from twoam.calibration import Calibration, L, Lens
from twoam.config import Settings, convert, read_json
from twoam.errors import InputError, TwoamError
from twoam.files import atomic
from twoam.spec import Side
from twoam_runtime.cameras import CALIBRATION_KEY, Camera

T = TypeVar("T")
VERSION = 1


class Sensor(Settings, frozen=True, kw_only=True):
    """What a calibration holds for."""

    fingerprint: str
    size_px: tuple[Side, Side]
    """Before any turn or crop."""
    fps: int | None = None
    """Some cameras read a smaller part of their sensor at a higher rate."""

    @property
    def mode(self) -> str:
        return "{} × {}".format(*self.size_px) + (f" at {self.fps} fps" if self.fps else "")


class Optics(Settings, frozen=True, kw_only=True):
    """How a sensor's picture becomes the view."""

    sensor: Sensor
    rotate_deg: Literal[0, 90, 180, 270] = 0
    crop: tuple[int, int, Side, Side] | None = None
    lens: Lens | None = None
    """Of the sensor's picture, where the camera gives it."""

    def to_view(self, lens: L) -> L:
        turned = lens.turned(self.rotate_deg)
        return turned.cropped(*self.crop) if self.crop else turned

    def to_sensor(self, lens: L) -> L:
        left, top, *_ = self.crop or (0, 0)
        width, height = self.sensor.size_px[:: -1 if self.rotate_deg % 180 else 1]
        return lens.cropped(-left, -top, width, height).turned(-self.rotate_deg)


class CalibrationFile(Settings, frozen=True, kw_only=True):
    version: int = VERSION
    sensor: Sensor
    camera: Calibration
    """Of the sensor's whole picture, so that it outlasts a change of `crop` or `rotate_deg`."""
    held_out_px: float


@runtime_checkable
class Described(Protocol):
    def optics(self) -> Optics: ...


def fingerprint(name: str) -> str:
    """Tells cameras apart in a recording. It is too short to confirm a guess at a password in a plug-in's name."""
    return hashlib.sha256(name.encode()).hexdigest()[:4]


def optics_of(camera: Camera, table: Mapping[str, Any]) -> Optics:
    """A plug-in that is not built on `StreamCamera` is known only by its kind and the size of its frames."""
    if isinstance(camera, Described):
        return camera.optics()
    if (frame := camera.latest()) is None:
        raise TwoamError("the camera opened without a frame. Report it to the plug-in's author")
    height, width, _ = frame.image.shape
    return Optics(sensor=Sensor(fingerprint=fingerprint(table["kind"].strip().lower()), size_px=(width, height)))


def configured_calibration(name: str, table: Mapping[str, Any], optics: Optics) -> Calibration | None:
    """The calibration that `[cameras.<name>]` names, for the view as it is now turned and cropped."""
    if (path := table.get(CALIBRATION_KEY)) is None:
        return None
    source = f"[cameras.{name}] {CALIBRATION_KEY}"
    path, now = Path(convert(path, str, source)).expanduser(), optics.sensor
    try:
        stored = read_stored(path, CalibrationFile)
        if stored.sensor.fingerprint != now.fingerprint:
            raise InputError(f"{path} is for another camera, or for this one under another `device` or `serial`")
        if stored.sensor != now:
            raise InputError(f"{path} is for {stored.sensor.mode}, and the camera is set to {now.mode}")
    except InputError as error:
        raise InputError(f"{source}: {str(error).rstrip('.')}. Run twoam-calibrate, or remove the key") from None
    return optics.to_view(stored.camera)


def describe_view(
    camera: Camera, configured: Mapping[str, Camera], tables: Mapping[str, Any] | None
) -> tuple[Optics | None, Calibration | None]:
    """What a recording says of `camera`: nothing, if it is a robot's own and not one of the `configured`."""
    for name, table in (tables or {}).items():
        if configured[name] is camera:
            optics = optics_of(camera, table)
            return optics, configured_calibration(name, table, optics)
    return None, None


def read_stored(path: Path, kind: type[T]) -> T:
    """One of twoam-calibrate's files."""
    fields = read_json(path)
    if "version" not in fields:
        raise InputError(f"{path} was not written by twoam-calibrate, which takes OpenCV's and ROS's files as --lens")
    if fields["version"] != VERSION:
        raise InputError(f"{path} has version {fields['version']}, and this twoam reads {VERSION}. Upgrade twoam")
    return convert(fields, kind, str(path))


def write_stored(path: Path, contents: Settings) -> None:
    with atomic(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(contents)) + b"\n")
