"""The sizes of a prefix model. Its cameras, image size and horizon are in its `Contract`."""

from typing import Literal

from twoam.config import Settings
from twoam.errors import InputError
from twoam_model.family import Size


class SiglipConfig(Settings, frozen=True, kw_only=True):
    blocks: Size
    width: Size
    heads: Size
    mlp_width: Size
    patch: Size
    merge: Size = 1
    """A token is `merge` × `merge` patches."""
    projector_bias: bool = True

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise InputError(f"the vision width, {self.width}, is no multiple of its {self.heads} heads")

    def grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns of tokens for one view."""
        side = self.patch * self.merge
        if image_size[0] % side or image_size[1] % side:
            raise InputError(f"the image size {image_size} must be a multiple of {side} pixels")
        return image_size[0] // side, image_size[1] // side


class DecoderConfig(Settings, frozen=True, kw_only=True):
    """Gemma or Llama."""

    layers: Size
    width: Size
    heads: Size
    kv_heads: Size
    head_dim: Size
    mlp_width: Size
    norm_eps: float
    activation: Literal["tanh_gelu", "silu"]

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2 or self.width % 2:
            raise InputError("heads must be a multiple of kv_heads, and the width and head size must be even")


class FlowConfig(Settings, frozen=True, kw_only=True):
    steps: Size = 10
    width: Size = 32
    """Of the noise. A robot's actions are its first columns, and the rest take part in the flow too."""
    min_period: float = 0.004
    max_period: float = 4.0

    def __post_init__(self) -> None:
        if not 0 < self.min_period <= self.max_period < float("inf"):
            raise InputError("min_period must be above 0, and at most max_period")


class PrefixConfig(Settings, frozen=True, kw_only=True):
    vision: SiglipConfig
    language: DecoderConfig
    expert: DecoderConfig
    flow: FlowConfig = FlowConfig()
    vocabulary: Size
    state_dim: Size | None
    """The width of the state token's input, if there is a state token."""
    bf16_frequencies: bool = False
    """It was trained with its rotary frequencies rounded to bf16, which turns a far token by up to a radian."""

    def __post_init__(self) -> None:
        if len({(part.kv_heads, part.head_dim) for part in (self.language, self.expert)}) > 1:
            raise InputError("the expert's keys must have the shape of the language model's")

    @property
    def taps(self) -> range:
        """The language layer that each layer of the expert reads."""
        return range(self.expert.layers)
