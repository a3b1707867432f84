"""Entries to an MP4 of all views, with the hints drawn."""

from pathlib import Path

from twoam.errors import InputError
from twoam.messages import Array
from twoam.video import VideoWriter, draw_views
from twoam_runtime.recording.format import Entry


class VideoSink:
    """One frame a tick. A tick without views shows the last ones again, so the video keeps the run's time."""

    def __init__(self, path: Path, rate_hz: float) -> None:
        if path.suffix.lower() != ".mp4":
            raise InputError(f"a video's name must end in .mp4, unlike {path.name}")
        self._video, self._rate_hz = VideoWriter(path, rate_hz), rate_hz
        self._views: tuple[Array, ...] | None = None

    def write(self, entry: Entry) -> None:
        outputs = entry.record.outputs
        self._views = entry.views or self._views
        if self._views is not None and not outputs.paused:
            caption = f"{outputs.tick / self._rate_hz:.1f} s  {outputs.mode}"
            self._video.write(draw_views(self._views, outputs.command, caption))

    def flush(self) -> None:
        """An MP4 can be played only once it is closed."""

    def close(self) -> None:
        self._video.close()
