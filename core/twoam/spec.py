"""What a checkpoint expects and produces. A checkpoint and its bundles carry the same `Spec`."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict

from twoam.config import Settings
from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam.messages import MAX_IMAGE_SIDE

Side = Annotated[int, Meta(ge=4, le=MAX_IMAGE_SIDE)]
Count = Annotated[int, Meta(ge=1, le=4096)]


class Contract(Embodiment, frozen=True, kw_only=True):
    """What a client must know to use a policy: its embodiment, and what is the model's own. A server sends it."""

    image_size: tuple[Side, Side]
    """Height and width that the model sees. Other sizes are resized whole, so points keep their meaning."""
    aspect_ratios: dict[str, Annotated[float, Meta(gt=0, le=MAX_IMAGE_SIDE)]] = {}
    """Width over height of each camera's training images, before that resizing. A camera is absent where unknown."""
    horizon: Count = 16
    executed: Count | None = None
    """How many actions of a chunk are meant to play before the next is computed. None is all of them."""
    noise_width: Count | None = 7
    """A chunk's noise is [horizon, noise_width]. None for a policy that draws its own."""
    takes_hints: bool = True
    max_pinned: Annotated[int, Meta(ge=0)] = 0
    """How many leading actions a request may fix, so that its chunk continues the one that is playing."""
    weights: Literal["trained", "starter", "random"] = "trained"
    """Only trained weights may drive hardware."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.executed or 0) > self.horizon:
            raise InputError(f"{self.executed} actions cannot be executed of a chunk of {self.horizon}")
        if strangers := self.aspect_ratios.keys() - self.cameras:
            raise InputError(f"aspect_ratios names `{min(strangers)}`, and the cameras are: {', '.join(self.cameras)}")

    @staticmethod
    def of(embodiment: Embodiment, **fields: Any) -> "Contract":
        return Contract(**asdict(embodiment) | fields)


class Stats(Settings, frozen=True):
    """`value = offset + scale · normalised`. A dimension with scale 0 is constant."""

    offset: tuple[float, ...]
    scale: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.offset) != len(self.scale):
            raise InputError(f"statistics have {len(self.offset)} offsets but {len(self.scale)} scales")
        if not all(map(math.isfinite, self.offset + self.scale)) or min(self.scale, default=0) < 0:
            raise InputError("statistics must be finite, with no negative scale")


class PromptSpec(Settings, frozen=True, kw_only=True):
    """One chat turn: `head`, the two views, the command inside `template`, then `tail`."""

    head: str = "<|im_start|>user\n"
    template: str = "{instruction}"
    tail: str = "<|im_end|>\n<|im_start|>assistant\n"
    view_grid: tuple[Count, Count]
    """Rows and columns of tokens that one view becomes."""
    buckets: tuple[Count, ...] = (32, 64, 128)
    """What follows the views is padded to the first of these lengths that fits."""
    state_as_text: bool = False


class Spec(Settings, frozen=True, kw_only=True):
    contract: Contract
    prompt: PromptSpec
    action_stats: Stats
    state_stats: Stats | None
    """None for a model that takes no state."""
    features: Literal["offsets", "direct"] = "offsets"
    """What is normalised: the continuous forms of `twoam.codec`, or the contract's own vectors."""
    clip_actions: bool = False
    """The statistics are the data's minimum and maximum, which no action may pass."""
    mirror_images: bool = False
    resize_via: tuple[Side, Side] | None = None
    """A size that training images passed through on their way to `image_size`."""
