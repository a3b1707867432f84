"""What all cameras share: a thread that keeps the newest frame, and opens the device again when it is lost."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Generator
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np
from msgspec import Meta

from twoam.calibration import Lens
from twoam.config import Settings
from twoam.errors import InputError, TwoamError
from twoam.messages import Array, check_image
from twoam.spec import Side
from twoam_runtime.cameras import Frame
from twoam_runtime.cameras.optics import Optics, Sensor, fingerprint

FIRST_FRAME_TIMEOUT_S = 10.0
SILENCE_S = 2.0
"""How long a source may go without a good frame before the device is opened again."""
RECONNECT_S = 0.5
CLOCK_SLACK_S = 0.05


class BadFrame(NamedTuple):
    """What a source yields for a frame that is damaged, when the next may well be good."""

    problem: str


Frames: TypeAlias = Generator[tuple[Array, float] | BadFrame | Lens, None, None]
"""RGB images that the source will not write to again, each with its capture time on `time.monotonic`.

A source that knows its lens yields that first.
"""

Offset = Annotated[int, Meta(ge=0)]


class ViewSettings(Settings, frozen=True, kw_only=True):
    rotate_deg: Literal[0, 90, 180, 270] = 0
    """Clockwise."""
    crop: tuple[Offset, Offset, Side, Side] | None = None
    """Left, top, width and height, in pixels of the rotated image."""


class SensorSettings(ViewSettings, frozen=True, kw_only=True):
    width: Side = 640
    height: Side = 480
    fps: Annotated[int, Meta(ge=1, le=240)] = 30


def upright(image: Array, view: ViewSettings) -> Array:
    """The one place where a frame is turned and cropped."""
    image = np.rot90(image, -view.rotate_deg // 90)
    if view.crop is not None:
        left, top, width, height = view.crop
        if left + width > image.shape[1] or top + height > image.shape[0]:
            size = f"{image.shape[1]} × {image.shape[0]}"
            raise InputError(f"`crop` {list(view.crop)} (left, top, width, height) does not fit the {size} image")
        image = image[top : top + height, left : left + width]
    check_image("the frame", image)
    return np.ascontiguousarray(image)


class StreamCamera:
    """A `Camera` over `source`, which opens the device on each call and raises, or ends, when it is lost."""

    def __init__(self, name: str, source: Callable[[], Frames], view: ViewSettings, now: Callable[[], float]) -> None:
        self._source, self._view, self._now = source, view, now
        self._name, self._size_px = name, (0, 0)
        self._lens: Lens | None = None
        self._frame: Frame | None = None
        self._problem = f"no frame came in {FIRST_FRAME_TIMEOUT_S:.0f} s"
        self._tried, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()
        self._tried.wait(FIRST_FRAME_TIMEOUT_S)
        if self._frame is None:
            self.close()
            raise TwoamError(f"{name}: {self._problem}")

    @property
    def captured_s(self) -> float | None:
        return self._frame.time_s if self._frame else None

    def latest(self) -> Frame | None:
        return self._frame

    def optics(self) -> Optics:
        view = self._view
        fps = view.fps if isinstance(view, SensorSettings) else None
        sensor = Sensor(fingerprint=fingerprint(self._name), size_px=self._size_px, fps=fps)
        return Optics(sensor=sensor, rotate_deg=view.rotate_deg, crop=view.crop, lens=self._lens)

    def close(self) -> None:
        self._closing.set()
        self._thread.join(SILENCE_S + 1)

    def _run(self) -> None:
        while True:
            try:
                self._stream()
                self._problem = "it gave no frame"
            except Exception as error:  # Each library has its own. From here on the frame's age tells the guard.
                self._problem = str(error)
            self._tried.set()
            if self._closing.wait(RECONNECT_S):
                return

    def _stream(self) -> None:
        newest_s, give_up_s = -math.inf, math.inf
        with contextlib.closing(self._source()) as frames:
            for frame in frames:
                if isinstance(frame, Lens):
                    self._lens = frame
                    continue
                arrived_s = time.monotonic()
                frame = frame if isinstance(frame, BadFrame) else _misdated(frame[1], newest_s, arrived_s) or frame
                if isinstance(frame, BadFrame):
                    give_up_s = min(give_up_s, arrived_s + SILENCE_S)
                    if arrived_s > give_up_s:
                        raise TwoamError(frame.problem)
                else:
                    newest_s, give_up_s = min(frame[1], arrived_s), math.inf
                    time_s = self._now() - (time.monotonic() - newest_s)
                    image, self._size_px = upright(frame[0], self._view), (frame[0].shape[1], frame[0].shape[0])
                    self._frame = Frame(image, time_s)
                    self._tried.set()
                if self._closing.is_set():
                    return


def _misdated(captured_s: float, newest_s: float, now_s: float) -> BadFrame | None:
    """A camera's clock may jump either way, as a RealSense's does while it is being matched to the host's."""
    if not captured_s <= now_s + CLOCK_SLACK_S:
        return BadFrame("its frames are dated in the future, so their age cannot be checked")
    return BadFrame("its clock has gone back") if captured_s < newest_s else None
