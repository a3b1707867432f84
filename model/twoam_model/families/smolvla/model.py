"""SmolVLA. Its state is a token of the prefix, and some layers of its expert attend to the prefix alone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from twoam.errors import InputError
from twoam.graphs import MASKED
from twoam.spec import Spec
from twoam_model import layers
from twoam_model.family import Index, Size
from twoam_model.layers import RMSNorm
from twoam_model.prefix_lm.config import DecoderConfig, PrefixConfig
from twoam_model.prefix_lm.decoder import GatedMlp, Layer
from twoam_model.prefix_lm.expert import (
    Expert,
    KeysValues,
    Memory,
    TimeMixer,
    Timing,
    bias_with,
    real_tokens,
    rows_after,
)
from twoam_model.prefix_lm.model import PrefixModel


class SmolVlaConfig(PrefixConfig, frozen=True, kw_only=True):
    state_dim: Size
    cross_layers: tuple[Index, ...]
    """The expert's layers that attend to the prefix alone."""
    view_start: tuple[Index, ...] = ()
    view_end: tuple[Index, ...] = ()
    """The ids of the tokens around each view."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.language.layers % self.expert.layers:
            raise InputError(f"an expert of {self.expert.layers} layers cannot read {self.language.layers} evenly")

    @property
    def taps(self) -> range:
        return range(0, self.language.layers, self.language.layers // self.expert.layers)


class CrossLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.heads, queries, keys = config.heads, config.heads * config.head_dim, config.kv_heads * config.head_dim
        self.attention_norm, self.mlp_norm = (RMSNorm(config.width, config.norm_eps) for _ in range(2))
        self.q, self.out = nn.Linear(config.width, queries, bias=False), nn.Linear(queries, config.width, bias=False)
        self.k, self.v = (nn.Linear(keys, keys, bias=False) for _ in range(2))
        self.rotate, self.attend, self.mlp = layers.Rotary(), layers.GroupedAttention(), GatedMlp(config)

    def read(self, keys: Tensor, values: Tensor) -> Sequence[Tensor]:
        """Project the prefix's keys, which are already rotated, and its values once more."""
        return [linear(x.flatten(2)).unflatten(2, x.shape[2:]) for linear, x in ((self.k, keys), (self.v, values))]

    def forward(self, x: Tensor, rotary: Tensor, bias: Tensor, past: Sequence[Tensor]) -> Tensor:
        q = self.rotate(self.q(self.attention_norm(x)).unflatten(-1, (self.heads, -1)), rotary)
        x = x + self.out(self.attend(q, *past, bias))
        return x + self.mlp(self.mlp_norm(x))


class SmolVlaExpert(Expert):
    """Action tokens that carry the time. Each sees only those before it."""

    mask: Tensor

    def __init__(self, config: SmolVlaConfig, horizon: int) -> None:
        super().__init__(config)
        self.mixer, self.norm = TimeMixer(config.expert.width), RMSNorm(config.expert.width, config.expert.norm_eps)
        kinds = [CrossLayer if index in config.cross_layers else Layer for index in range(config.expert.layers)]
        self.layers = nn.ModuleList(kind(config.expert) for kind in kinds)
        self.register_buffer("mask", torch.full((horizon, horizon), MASKED, device="cpu").triu(1), persistent=False)

    def timing(self, embedding: Tensor) -> Timing:
        return [self.mixer.time(embedding)]

    def read(self, keys_values: KeysValues, rotary: Tensor, padding: Tensor, state: Tensor | None) -> Memory:
        pairs = zip(self.layers, keys_values, strict=True)
        keys_values = [layer.read(*past) if isinstance(layer, CrossLayer) else past for layer, past in pairs]
        horizon = len(self.mask)
        # Where they attend to the prefix alone, the actions' positions start again at 0.
        cross = rotary[:, :horizon], padding[None, None, None]
        return Memory(keys_values, rows_after(rotary, padding, horizon), bias_with(padding, self.mask), cross)

    def forward(self, actions: Tensor, timing: Timing, memory: Memory) -> Tensor:
        x = self.mixer(actions, timing[0])
        for layer, past in zip(self.layers, memory.keys_values, strict=True):
            if isinstance(layer, CrossLayer):
                x = layer(x, *memory.own, past)
            else:
                x, _, _ = layer(x, memory.rotary, memory.bias, past)
        return self.norm(x)


class SmolVlaModel(PrefixModel):
    """The state token's position follows the text's. Its row is the first, so that padding still comes last."""

    state_tokens = 1

    def __init__(self, config: SmolVlaConfig, spec: Spec) -> None:
        self._marker_ids = [ids for ids in (config.view_start, config.view_end) if ids]
        expert = SmolVlaExpert(config, spec.contract.horizon)
        super().__init__(config, spec, expert, len(config.view_start + config.view_end))
        self.state_in = nn.Linear(config.state_dim, config.language.width)

    def markers(self) -> list[Tensor]:
        return [self.embedding(torch.tensor(ids, device=self.rotary.device)) for ids in self._marker_ids]

    def embed_views(self, pixels: Tensor, markers: list[Tensor]) -> Tensor:
        views = self.vision(pixels) * self.config.language.width**0.5
        if markers:  # These alone are not scaled.
            start, end = (rows.expand(views.shape[0], -1, -1) for rows in markers)
            views = torch.cat([start, views, end], dim=1)
        return views.flatten(0, 1)

    def embed_prefix(self, views: Tensor, text: Tensor, state: Tensor | None) -> Tensor:
        assert state is not None
        return super().embed_prefix(torch.cat([self.state_in(state.to(views.dtype)), views]), text, state)

    def tables(self, padding: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.arange(padding.shape[0], device=padding.device)
        is_state = rows == 0
        positions = torch.where(is_state, real_tokens(padding), rows) - 1
        blind = (is_state & ~is_state[:, None]).float() * MASKED  # Nothing else in the prefix sees the state.
        return self.rotary.index_select(1, positions), (padding + blind)[None, None]
