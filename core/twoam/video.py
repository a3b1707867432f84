"""Hints drawn on frames, and frames written to MP4."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from twoam.images import resize
from twoam.messages import POINT_RANGE, Array, Command

HINT_COLOURS = {"grasp": "#3ddc84", "place": "#4da3ff", "move": "#ffc233"}


def draw_command(image: Array, command: Command | None, caption: str = "") -> Array:
    """A copy of the agent view with the command's points, its subtask at the top and `caption` at the bottom."""
    canvas = Image.fromarray(image)
    draw = ImageDraw.Draw(canvas)
    unit = max(4, canvas.height // 56)
    font = ImageFont.load_default(2 * unit + 2)

    def write(x: float, y: float, text: str, anchor: str, colour: str = "white") -> None:
        draw.text((x, y), " ".join(text.split()), colour, font, anchor, stroke_width=1, stroke_fill="black")

    if command is not None:
        write(unit, unit, command.subtask or "", "la")
        for name, point in command.points.items():
            x, y = np.array(point) / POINT_RANGE * canvas.size
            draw.ellipse((x - unit, y - unit, x + unit, y + unit), HINT_COLOURS[name], "black")
            write(x + 1.5 * unit, y, name, "lm", HINT_COLOURS[name])
    write(unit, canvas.height - unit, caption, "ld")
    return np.asarray(canvas)


def draw_views(views: Sequence[Array], command: Command | None, caption: str = "") -> Array:
    """The agent view and then the others, side by side, at least 256 pixels high so that the text can be read."""
    height = max(256, views[0].shape[0] // 2 * 2)  # H.264 needs even sides.
    first, *others = (resize(view, (height, height * view.shape[1] // view.shape[0] // 2 * 2)) for view in views)
    return np.hstack([draw_command(first, command, caption), *others])


class VideoWriter:
    """An H.264 file that takes its size from the first frame."""

    def __init__(self, path: Path, rate_hz: float, x264: Mapping[str, str] | None = None) -> None:
        import av  # Only the viz extra has it, and drawing needs none.

        path.parent.mkdir(parents=True, exist_ok=True)
        self._frame_from = av.VideoFrame.from_ndarray
        self._file = av.open(str(path), "w")
        rate = Fraction(rate_hz).limit_denominator(1001)
        self._stream = self._file.add_stream("libx264", rate=rate, options={"preset": "veryfast", **(x264 or {})})
        self._started = False

    def write(self, frame: Array) -> None:
        if not self._started:
            self._stream.height, self._stream.width = frame.shape[:2]
            self._started = True
        self._file.mux(self._stream.encode(self._frame_from(frame, format="rgb24")))

    def close(self) -> None:
        if self._started:
            self._file.mux(self._stream.encode(None))
        self._file.close()
