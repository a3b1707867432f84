"""One tick, as the recorder, the console and every other watcher of the loop is shown it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from twoam.errors import TwoamError
from twoam.messages import Array
from twoam_runtime.cameras import Camera
from twoam_runtime.control.signals import Record
from twoam_runtime.control.step import State


class Views:
    """One tick's two images, fetched on first use, because a simulator renders them."""

    def __init__(self, cameras: Sequence[Camera]) -> None:
        self._cameras = cameras
        self._images: dict[int, Array] = {}

    @property
    def fetched(self) -> bool:
        return len(self._images) == len(self._cameras)

    def image(self, index: int) -> Array:
        if index not in self._images:
            frame = self._cameras[index].latest()
            if frame is None:
                raise TwoamError("a camera has no frame, although it opened. A camera must keep its newest frame")
            self._images[index] = frame.image
        return self._images[index]

    def both(self) -> tuple[Array, Array]:
        return self.image(0), self.image(1)


@dataclass(frozen=True)
class Tick:
    """What a watcher is shown. `views` is good only during the call, and the images in it for ever."""

    record: Record
    before: State
    after: State
    views: Views


Watcher = Callable[[Tick], object]
"""Runs on the control thread after the target has been sent, so it hands slow work to another."""
