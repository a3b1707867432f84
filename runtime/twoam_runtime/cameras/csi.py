"""A Jetson's CSI camera, or any other live GStreamer pipeline."""

import ctypes
import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from twoam.config import convert
from twoam.errors import TwoamError
from twoam.messages import Array
from twoam_runtime.cameras.stream import (
    FIRST_FRAME_TIMEOUT_S,
    SILENCE_S,
    BadFrame,
    Frames,
    SensorSettings,
    StreamCamera,
)

# GStreamer brings libunwind. Unless GCC's unwinder comes first, any C++ exception in librealsense aborts the process.
ctypes.CDLL("libgcc_s.so.1", ctypes.RTLD_GLOBAL)

try:
    import gi

    gi.require_version("Gst", "1.0")
    gi.require_version("GstVideo", "1.0")
    from gi.repository import GLib, Gst, GstVideo
except (ImportError, ValueError):
    raise TwoamError(
        "csi cameras need the system's GStreamer. Run `sudo apt install python3-gi gir1.2-gst-plugins-base-1.0 "
        "gstreamer1.0-plugins-base`, and make the virtual environment with --system-site-packages"
    ) from None

# By default an appsink queues every frame, and hands over the oldest.
SINK = "videoconvert ! video/x-raw,format=RGB ! appsink name=twoam max-buffers=1 drop=true sync=false"


class CsiSettings(SensorSettings, frozen=True, kw_only=True):
    sensor_id: Annotated[int, Meta(ge=0)] = 0
    pipeline: str | None = None
    """A live source of raw video, in place of the Argus camera. It sets its own size and rate."""

    @property
    def source(self) -> str:
        size = f"width={self.width},height={self.height},framerate={self.fps}/1"
        argus = f"nvarguscamerasrc sensor-id={self.sensor_id} ! video/x-raw(memory:NVMM),{size}"
        return self.pipeline or f"{argus} ! nvvidconv ! video/x-raw,format=BGRx"


def open_camera(options: Mapping[str, Any], now: Callable[[], float]) -> StreamCamera:
    settings = convert(dict(options), CsiSettings, "csi camera")
    Gst.init(None)
    name = f"csi camera {settings.pipeline or settings.sensor_id}"
    return StreamCamera(name, lambda: _frames(settings), settings, now)


def _frames(settings: CsiSettings) -> Frames:
    try:
        pipeline = Gst.parse_launch_full(f"{settings.source} ! {SINK}", None, Gst.ParseFlags.FATAL_ERRORS)
    except GLib.Error as error:
        raise TwoamError(f"{error.message}. Argus comes with JetPack; elsewhere, set `pipeline`") from None
    sink = pipeline.get_by_name("twoam")
    try:
        if pipeline.set_state(Gst.State.PAUSED) in (Gst.StateChangeReturn.ASYNC, Gst.StateChangeReturn.SUCCESS):
            raise TwoamError("the source is not live, so its frames have no capture time. For a file, use kind `video`")
        pipeline.set_state(Gst.State.PLAYING)
        timeout_s = FIRST_FRAME_TIMEOUT_S / 2  # Argus takes seconds to start.
        while sample := sink.emit("try-pull-sample", int(timeout_s * Gst.SECOND)):
            timeout_s = SILENCE_S
            if sample.get_buffer().has_flags(Gst.BufferFlags.CORRUPTED):
                yield BadFrame("its frames come corrupt. Check its cable")
                continue
            running_ns = pipeline.get_clock().get_time() - pipeline.get_base_time()
            captured_ns = sample.get_segment().to_running_time(Gst.Format.TIME, sample.get_buffer().pts)
            captured_s = time.monotonic() - (running_ns - captured_ns) / Gst.SECOND
            yield _image(sample), captured_s
        failure = pipeline.get_bus().pop_filtered(Gst.MessageType.ERROR)
        if failure is not None:
            raise TwoamError(failure.parse_error()[0].message)
    finally:
        pipeline.set_state(Gst.State.NULL)


def _image(sample: Any) -> Array:
    info = GstVideo.VideoInfo.new_from_caps(sample.get_caps())
    buffer = sample.get_buffer()
    rows = np.frombuffer(buffer.extract_dup(0, buffer.get_size()), np.uint8).reshape(info.height, -1)
    return rows[:, : 3 * info.width].reshape(info.height, info.width, 3)  # Rows are padded to four bytes.
