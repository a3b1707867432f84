"""The sizes of an Action Model. The defaults are Qwen3-VL-4B with a 16-block expert."""

from typing import Literal

from twoam.codec import ACTION_FEATURES, STATE_FEATURES
from twoam.config import Settings
from twoam.errors import InputError
from twoam_model.family import Index, Size


class VisionConfig(Settings, frozen=True, kw_only=True):
    blocks: Size = 24
    width: Size = 1024
    heads: Size = 16
    mlp_width: Size = 4096
    patch: Size = 16
    merge: Size = 2
    """A token is `merge` × `merge` patches."""
    position_side: Size = 48
    """The side of the learned position grid, which is resampled to the image's."""
    deepstack: tuple[Index, ...] = (5, 11, 17)
    """The output of block `deepstack[i]` is added to the image tokens after language layer i."""

    def __post_init__(self) -> None:
        if self.width % (4 * self.heads):
            raise InputError("the vision width must be a multiple of 4 × heads")
        if list(self.deepstack) != sorted(set(self.deepstack) & set(range(self.blocks))):
            raise InputError(f"deepstack must list blocks below {self.blocks} in rising order, not {self.deepstack}")

    def grid(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Rows and columns of tokens for one view."""
        side = self.patch * self.merge
        if image_size[0] % side or image_size[1] % side:
            raise InputError(f"the image size {image_size} must be a multiple of {side} pixels")
        return image_size[0] // side, image_size[1] // side


class LanguageConfig(Settings, frozen=True, kw_only=True):
    layers: Size = 36
    width: Size = 2560
    heads: Size = 32
    kv_heads: Size = 8
    head_dim: Size = 128
    mlp_width: Size = 9728
    vocabulary: Size = 151_936
    norm_eps: float = 1e-6
    rope_theta: float = 5e6
    mrope_section: tuple[Index, Index, Index] = (24, 20, 20)
    """How many rotary frequencies follow time, row and column."""
    outputs: Literal["stream", "normed"] = "stream"
    """What the expert reads of a layer. `stream` is after its DeepStack addition, as transformers 4 reports it.
    `normed` is before that, and for the last layer after the final norm, as transformers 5 does."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or 2 * sum(self.mrope_section) != self.head_dim:
            raise InputError("heads must be a multiple of kv_heads, and mrope_section must add up to head_dim / 2")


class ExpertConfig(Settings, frozen=True, kw_only=True):
    blocks: Size = 16
    width: Size = 768
    heads: Size = 12
    self_attention: bool = True
    """Odd blocks attend to the expert's own tokens. Otherwise every block attends to the backbone."""
    layerwise: bool = False
    """Block i of N reads the i-th of the last N language layers. Otherwise all read the last."""
    project_context: bool = False
    """Each block reads the backbone through its own LayerNorm and Linear."""
    output_width: Size | None = 1024
    """The width of an AdaLN and projection before the decoder, if there is one."""
    decoder_width: Size = 1024
    learned_tokens: Index = 32
    state_dim: Size | None = STATE_FEATURES
    """The width of the state token's input, if there is a state token."""
    state_width: Size = 1024
    action_dim: Size = ACTION_FEATURES
    horizon: Size = 16
    flow_steps: Size = 4
    time_buckets: Size = 1000

    def __post_init__(self) -> None:
        if self.width % self.heads or self.width % 2:
            raise InputError("the expert's width must be even and a multiple of its heads")
        if not self.self_attention and (self.learned_tokens or self.state_dim):
            raise InputError("without self_attention, no action can see a state token or learned tokens")


class ModelConfig(Settings, frozen=True, kw_only=True):
    vision: VisionConfig = VisionConfig()
    language: LanguageConfig = LanguageConfig()
    expert: ExpertConfig = ExpertConfig()

    def __post_init__(self) -> None:
        if self.expert.layerwise and self.expert.blocks > self.language.layers:
            raise InputError("a layer-wise expert cannot have more blocks than the backbone has layers")

    @property
    def taps(self) -> dict[int, int]:
        """The language layer that each cross-attention block reads. Layers above the last tap are never built."""
        expert, layers = self.expert, self.language.layers
        blocks = range(0, expert.blocks, 2 if expert.self_attention else 1)
        return {block: layers - expert.blocks + block if expert.layerwise else layers - 1 for block in blocks}
