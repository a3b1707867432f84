"""A whole prefix model, for one sample: views, text and the robot's state to a chunk of normalised actions."""

import torch
from torch import Tensor, nn

from twoam.errors import InputError
from twoam.spec import Spec
from twoam_model.prefix_lm import decoder
from twoam_model.prefix_lm.config import PrefixConfig
from twoam_model.prefix_lm.expert import Expert
from twoam_model.prefix_lm.siglip import Siglip


class PrefixModel(nn.Module):
    """Its prefix is the views' tokens and then the text's. A family may add others before the text."""

    rotary: Tensor
    state_tokens = 0
    """How many of the prefix's tokens hold the state."""

    def __init__(self, config: PrefixConfig, spec: Spec, expert: Expert, marker_tokens: int = 0) -> None:
        super().__init__()
        contract, language = spec.contract, config.language
        if config.state_dim not in (None, contract.state_dim) or config.flow.width != contract.noise_width:
            raise InputError("the model's state or noise is not as wide as its description says")
        self.config, self.expert = config, expert
        self.vision = Siglip(config.vision, contract.image_size, language.width)
        self.embedding = nn.Embedding(config.vocabulary, language.width)
        self.layers = nn.ModuleList(
            [*(decoder.Layer(language) for _ in range(config.taps[-1])), decoder.LastLayer(language)]
        )
        view = self.vision.grid[0] * self.vision.grid[1] + marker_tokens
        self.tokens_before_text = self.state_tokens + len(contract.cameras) * view
        self.max_tokens = self.tokens_before_text + max(spec.prompt.buckets)
        table = decoder.rotary_table(self.max_tokens + 1 + contract.horizon, language.head_dim, config.bf16_frequencies)
        self.register_buffer("rotary", table, persistent=False)

    def markers(self) -> list[Tensor]:
        """The embeddings of any constant tokens that `embed_views` needs, so that no graph holds the token table."""
        return []

    def embed_views(self, pixels: Tensor, markers: list[Tensor]) -> Tensor:
        """[views, height, width, 3] to [tokens, width]. It is all that does not depend on the text."""
        return self.vision(pixels).flatten(0, 1)

    def embed_prefix(self, views: Tensor, text: Tensor, state: Tensor | None) -> Tensor:
        """[1, tokens, width]. `text` holds rows of the token table."""
        return torch.cat([views, text * self.config.language.width**0.5])[None]

    def tables(self, padding: Tensor) -> tuple[Tensor, Tensor]:
        """The prefix's rotary table and attention bias. `padding` [tokens] is a bias that is 0 on real tokens."""
        return self.rotary[:, : padding.shape[0]], padding[None, None, None]

    def forward(self, pixels: Tensor, ids: Tensor, state: Tensor | None, noise: Tensor) -> dict[str, Tensor]:
        """The `actions` and every tensor on the way there, under the names of their buffers. It needs fp32 weights."""
        found = {"views": self.embed_views(pixels, self.markers())}
        x = self.embed_prefix(found["views"], self.embedding(ids), state)
        no_padding = x.new_zeros(x.shape[1])
        tables, keys_values = self.tables(no_padding), []
        for index, layer in enumerate(self.layers):
            x, keys, values = layer(x, *tables)
            keys_values.append((keys, values))
            found |= {f"hidden_{index + 1}": x[0], f"keys_{index}": keys[0], f"values_{index}": values[0]}
        memory = self.expert.read([keys_values[tap] for tap in self.config.taps], self.rotary, no_padding, state)
        found["actions"], found["velocities"] = self.expert.flow(noise, memory, self.expert.schedule())
        return found
