"""One tick, as the recorder, the console and every other watcher of the loop is shown it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from twoam.errors import TwoamError
from twoam.messages import Array
from twoam_runtime.cameras import Camera
from twoam_runtime.control.guard import is_fresh
from twoam_runtime.control.rules import Rules
from twoam_runtime.control.signals import Inputs, Record
from twoam_runtime.control.step import State


class Views:
    """One tick's upright images, fetched on first use, because a simulator renders them."""

    def __init__(self, cameras: Mapping[str, Camera]) -> None:
        self._cameras = cameras
        self._images: dict[str, Array] = {}

    @property
    def fetched(self) -> bool:
        return len(self._images) == len(self._cameras)

    def image(self, name: str) -> Array:
        if name not in self._images:
            frame = self._cameras[name].latest()
            if frame is None:
                raise TwoamError(f"the {name} camera has no frame, although it opened. It must keep its newest one")
            self._images[name] = frame.image
        return self._images[name]

    def all(self) -> dict[str, Array]:
        """In the contract's order, so the agent view comes first."""
        return {name: self.image(name) for name in self._cameras}


def stale_cameras(inputs: Inputs, rules: Rules) -> dict[str, float]:
    """The age of each picture that is too old to act on."""
    return {
        name: abs(inputs.now_s - captured_s)
        for name, captured_s in zip(rules.contract.cameras, inputs.frames_s, strict=True)
        if captured_s is not None and not is_fresh(captured_s, inputs.now_s, rules.limits.frame_age_s)
    }


@dataclass(frozen=True)
class Tick:
    """What a watcher is shown. `views` is good only during the call, and the images in it for ever."""

    record: Record
    before: State
    after: State
    views: Views


Watcher = Callable[[Tick], object]
"""Runs on the control thread after the target has been sent, so it hands slow work to another."""
