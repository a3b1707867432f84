"""The conventions of a peer's client: an embodiment, and the keys under which its images and vectors travel."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from twoam.embodiment import Embodiment
from twoam.messages import HINTS, Array, Command, check_image, checked_floats
from twoam_runtime.protocols import packing

Widths = Mapping[str, int]
"""The keys that one vector is cut into, in order, and how many numbers each holds."""


@dataclasses.dataclass(frozen=True)
class Client:
    name: str
    embodiment: Embodiment
    cameras: Mapping[str, str]
    """The embodiment's camera for each key. Where one has several keys, a request may use any."""
    state: Widths
    action: Widths = dataclasses.field(default_factory=dict)
    """Only where the protocol cuts actions up."""
    text: str = "prompt"
    channels_first: bool = False
    steps: int | None = None
    """The length of chunk that it insists on."""
    executed: int | None = None
    """How many actions of a chunk it plays by default."""

    def key_of(self, camera: str, sent: Collection[str] = ()) -> str:
        keys = [key for key, name in self.cameras.items() if name == camera]
        return next((key for key in keys if key in sent), keys[0])

    def read_image(self, key: str, image: Array) -> Array:
        image = image.transpose(1, 2, 0) if self.channels_first and image.ndim == 3 else image
        check_image(f"`{key}`", image)
        return image

    def read_state(self, read: Callable[[str], Array]) -> Array:
        pieces = [checked_floats(f"`{key}`", np.atleast_1d(read(key)), (width,)) for key, width in self.state.items()]
        return np.concatenate([np.zeros(0), *pieces])


def own_cameras(embodiment: Embodiment, prefix: str) -> dict[str, str]:
    """A key for each name and alias of the cameras."""
    names = {camera: camera for camera in embodiment.cameras} | embodiment.aliases
    return {prefix + name: camera for name, camera in names.items()}


def own_state(embodiment: Embodiment, key: str) -> Widths:
    return {key: embodiment.state_dim} if embodiment.state else {}


def cut(values: Array, widths: Widths) -> dict[str, Array]:
    edges = np.cumsum([*widths.values()], dtype=int)
    return dict(zip(widths, np.split(values, edges, axis=-1)[:-1], strict=True))


def flatten(request: Mapping[Any, Any], groups: Collection[str], separator: str) -> dict[Any, Any]:
    """With the maps named in `groups` opened: `{images: {wrist: …}}` gives the key `images/wrist`."""
    flat = dict(request)
    for group in groups:
        if isinstance(flat.get(group), dict):
            flat |= {f"{group}{separator}{name}": value for name, value in flat.pop(group).items()}
    return flat


def read_command(text: Any, hints: dict[Any, Any]) -> Command:
    """`hints` may hold grasp, place and move. The points are as given, in the image that the client sent."""
    points: dict[str, Any] = {name: packing.optional_array(hints, name) for name in HINTS}
    for name, point in points.items():
        points[name] = None if point is None else checked_floats(name, point, (2,)).tolist()
    return Command(text, **points)
