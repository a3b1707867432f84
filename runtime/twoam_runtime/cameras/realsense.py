"""The colour stream of a RealSense camera, chosen by serial number."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from twoam.calibration import OPENCV_OFFSET_PX, Lens
from twoam.config import convert
from twoam.errors import TwoamError
from twoam_runtime.cameras.stream import SILENCE_S, Frames, SensorSettings, StreamCamera

try:
    import pyrealsense2 as rs
except ModuleNotFoundError:
    raise
except ImportError as error:
    raise TwoamError(f"pyrealsense2 does not load ({error}). Run: sudo apt install libusb-1.0-0 libudev1") from None


class RealSenseSettings(SensorSettings, frozen=True, kw_only=True):
    serial: str


def open_camera(options: Mapping[str, Any], now: Callable[[], float]) -> StreamCamera:
    settings = convert(dict(options), RealSenseSettings, "realsense camera")
    return StreamCamera(f"realsense camera {settings.serial}", lambda: _frames(settings), settings, now)


def _frames(settings: RealSenseSettings) -> Frames:
    context = rs.context()
    sensor, profile = _colour_stream(_device(context, settings.serial), settings)
    if (lens := _lens(profile)) is not None:
        yield lens
    newest = rs.frame_queue(1)
    with contextlib.ExitStack() as undo:
        sensor.open(profile)
        undo.callback(sensor.close)
        sensor.start(newest)
        undo.callback(sensor.stop)
        while True:
            frame = newest.wait_for_frame(int(SILENCE_S * 1000))
            yield np.array(frame.as_video_frame().get_data()), time.monotonic() - _age_s(frame)


def _lens(profile: Any) -> Lens | None:
    """The factory's calibration, if the mode has one in a model that twoam shares."""
    try:
        known = profile.as_video_stream_profile().get_intrinsics()
    except RuntimeError:
        return None
    # librealsense projects forwards with the inverse model's coefficients too. It and the modified model differ from
    # OpenCV's only by products of a radial and a tangential term.
    models = rs.distortion
    bends = known.model in (models.brown_conrady, models.modified_brown_conrady, models.inverse_brown_conrady)
    if not (known.fx > 0 and (bends or known.model == models.none)):
        return None
    return Lens(
        size_px=(known.width, known.height),
        focal_px=(known.fx, known.fy),
        centre_px=(known.ppx + OPENCV_OFFSET_PX, known.ppy + OPENCV_OFFSET_PX),
        distortion=tuple(known.coeffs) if bends else (),
    )


def _age_s(frame: Any) -> float:
    """librealsense dates frames by the wall clock, unless it could not relate the camera's own clock to it."""
    if frame.get_frame_timestamp_domain() == rs.timestamp_domain.hardware_clock:
        return time.time() - frame.get_frame_metadata(rs.frame_metadata_value.time_of_arrival) / 1000
    return time.time() - frame.get_timestamp() / 1000


def _device(context: Any, serial: str) -> Any:
    key = rs.camera_info.serial_number
    devices = {device.get_info(key): device for device in context.query_devices() if device.supports(key)}
    if serial not in devices:
        raise TwoamError(f"no RealSense has this `serial`. Connected: {', '.join(sorted(devices)) or 'none'}")
    return devices[serial]


def _colour_stream(device: Any, settings: RealSenseSettings) -> tuple[Any, Any]:
    modes = {}
    for sensor in device.query_sensors():  # A D405 has its colour stream on the depth sensor.
        for profile in sensor.get_stream_profiles():
            if (profile.stream_type(), profile.format()) == (rs.stream.color, rs.format.rgb8):
                video = profile.as_video_stream_profile()
                modes[video.width(), video.height(), profile.fps()] = sensor, profile
    if (wanted := (settings.width, settings.height, settings.fps)) not in modes:
        offered = ", ".join(f"{width} × {height} at {fps}" for width, height, fps in sorted(modes))
        raise TwoamError(f"it has no such `width`, `height` and `fps`. On this USB port it offers: {offered}")
    return modes[wanted]
