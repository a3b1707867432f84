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
    """Height and width that the model sees. Other sizes are resized, and never cropped."""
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
    """A chat turn is `head`, the views, the command inside `template`, then `tail`."""

    chat: bool = True
    """Otherwise the views stand before `head`, and are no part of the text."""
    head: str = "<|im_start|>user\n"
    template: str = "{instruction}"
    tail: str = "<|im_end|>\n<|im_start|>assistant\n"
    view_grid: tuple[Count, Count]
    """Rows and columns of tokens that one view becomes."""
    buckets: tuple[Count, ...] = (32, 64, 128)
    """What follows the views is padded to the first of these lengths that fits."""
    state_as_text: bool = False
    """The state's bins follow the command, in StarVLA's wording."""
    state_bins: Count | None = None
    """The bins of the state, padded with zeros to this many numbers, replace `{state}` in the template."""
    tidy: Literal["none", "spaces", "last_newline"] = "none"
    """`spaces` strips the command, and makes spaces of its underscores and newlines. `last_newline` removes that."""


class Letterbox(Settings, frozen=True, kw_only=True):
    """A view keeps its proportions, and is padded to the model's size."""

    antialias: bool = False
    """PIL's bilinear filter on whole numbers, as openpi has it. Otherwise torch's, unrounded, as LeRobot has it."""
    centred: bool = True
    """Otherwise the padding is on the left and at the top."""
    fill: float = 0.0
    """The padding's value, where black is 0 and white is 255."""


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
    letterbox: Letterbox | None = None
    """None stretches each view to `image_size`."""
    view_order: tuple[str, ...] = ()
    """The contract's cameras in the order that the model takes them, where that is another."""
    relative: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    """In these columns the model gives its actions less the same column of the state."""

    def __post_init__(self) -> None:
        contract = self.contract
        if sorted(self.views) != sorted(contract.cameras):
            raise InputError(f"the model's views, {', '.join(self.views)}, are not its contract's cameras")
        if self.relative and max(self.relative) >= min(contract.state_dim, contract.action_dim):
            raise InputError(
                f"column {max(self.relative)} of the actions cannot be relative: the state has none to add"
            )

    @property
    def views(self) -> tuple[str, ...]:
        return self.view_order or self.contract.cameras
