"""A video file, played in a loop at its own rate, for trying a set-up without cameras."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import av

from twoam.config import convert
from twoam.errors import TwoamError
from twoam_runtime.cameras.ffmpeg import decode
from twoam_runtime.cameras.stream import BadFrame, Frames, StreamCamera, ViewSettings


class VideoSettings(ViewSettings, frozen=True, kw_only=True):
    path: str


def open_camera(options: Mapping[str, Any], now: Callable[[], float]) -> StreamCamera:
    settings = convert(dict(options), VideoSettings, "video camera")
    path = Path(settings.path).expanduser().absolute()  # FFmpeg would take `a:b.mp4` for a protocol.
    return StreamCamera(f"video {settings.path}", lambda: _frames(path), settings, now)


def _frames(path: Path) -> Frames:
    due_s, played = time.monotonic(), True
    while played:
        played = False
        with av.open(str(path)) as file:
            if not file.streams.video:
                raise TwoamError("the file holds no video")
            stream = file.streams.video[0]
            period_s = 1 / float(stream.average_rate or 30)
            for frame in (frame for packet in file.demux(stream) for frame in decode(packet, stream)):
                if isinstance(frame, BadFrame):
                    yield frame
                    continue
                image = frame.to_ndarray(format="rgb24")
                time.sleep(max(0.0, due_s - time.monotonic()))
                shown_s, played = time.monotonic(), True
                yield image, shown_s
                due_s = max(due_s + period_s, shown_s)
