"""A USB camera, or any other V4L2 capture device, through FFmpeg."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import av
from msgspec.structs import replace

from twoam.config import convert
from twoam.errors import TwoamError
from twoam_runtime.cameras.ffmpeg import decode
from twoam_runtime.cameras.stream import BadFrame, Frames, SensorSettings, StreamCamera

BY_ID, BY_PATH = Path("/dev/v4l/by-id"), Path("/dev/v4l/by-path")


class UsbSettings(SensorSettings, frozen=True, kw_only=True):
    device: str
    format: Literal["mjpeg", "yuyv422"] | None = None
    """None takes an uncompressed one. Two cameras on one USB 2 bus usually need mjpeg."""


def open_camera(options: Mapping[str, Any], now: Callable[[], float]) -> StreamCamera:
    settings = convert(dict(options), UsbSettings, "usb camera")
    pinned = replace(settings, device=_by_port(settings.device))
    return StreamCamera(f"usb camera {settings.device}", lambda: _frames(pinned), settings, now)


def _by_port(device: str) -> str:
    """After replugging, /dev/video0 may be the other camera. udev's link for its USB port cannot be."""
    links = (link for link in sorted(BY_PATH.glob("*")) if link.resolve() == Path(device))
    return str(next(links, device))


def _frames(settings: UsbSettings) -> Frames:
    with _open(settings) as device:
        stream = device.streams.video[0]
        if (stream.width, stream.height) != (settings.width, settings.height):  # V4L2 substitutes without an error.
            raise TwoamError(
                f"it has no {settings.width} × {settings.height} mode, and offers {stream.width} × {stream.height}. "
                "Set `width` and `height`"
            )
        stream.codec_context.options = {"err_detect": "explode"}  # Else part of a torn picture is an older one.
        for packet in device.demux(stream):
            # FFmpeg empties the packet of a frame that the kernel flags as corrupt.
            for frame in decode(packet, stream) if packet.size else [BadFrame("its frames come corrupt")]:
                if isinstance(frame, BadFrame):
                    yield BadFrame(f"{frame.problem}. Try another cable, USB port or `format`")
                elif (frame.width, frame.height) != (settings.width, settings.height):
                    yield BadFrame(f"its frames are {frame.width} × {frame.height}. Set `width` and `height`")
                else:  # The kernel's stamp, so that a frame that waited in its queue is not taken for new.
                    yield frame.to_ndarray(format="rgb24"), frame.time


def _open(settings: UsbSettings) -> av.container.InputContainer:
    options = {
        "video_size": f"{settings.width}x{settings.height}",
        "framerate": str(settings.fps),
        **({"input_format": settings.format} if settings.format else {}),
    }
    try:
        return av.open(settings.device, "r", format="v4l2", container_options=options)
    except FileNotFoundError:
        present = ", ".join(map(str, sorted(BY_ID.glob("*-index0")))) or "none"
        raise TwoamError(f"there is no such `device`. Connected cameras: {present}") from None
    except PermissionError:
        raise TwoamError("permission denied. Join the `video` group and log in again") from None
    except av.FFmpegError as error:
        raise TwoamError(f"{error.strerror}. Close other programs that use it, and check `format` and `fps`") from None
