"""Qwen3-VL's language model, for one fixed arrangement of views. It has no LM head."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam.graphs import MASKED
from twoam.messages import Array
from twoam_model import layers
from twoam_model.families.qwen_flow.config import LanguageConfig
from twoam_model.layers import RMSNorm


class LanguageLayer(nn.Module):
    def __init__(self, config: LanguageConfig) -> None:
        super().__init__()
        self.config = config
        self.attention_norm, self.mlp_norm = (RMSNorm(config.width, config.norm_eps) for _ in range(2))
        self.q_norm, self.k_norm = (RMSNorm(config.head_dim, config.norm_eps) for _ in range(2))
        self.qkv = nn.Linear(config.width, (config.heads + 2 * config.kv_heads) * config.head_dim, bias=False)
        self.rotate, self.attend = layers.Rotary(), layers.Attention()
        self.out = nn.Linear(config.heads * config.head_dim, config.width, bias=False)
        self.gate_up = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)

    def forward(
        self, x: Tensor, rotary: Tensor, mask: Tensor, past: Sequence[Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new `x` and its own keys and values. `past` holds the keys and values of the tokens before it."""
        config = self.config
        q, k, v = layers.split_heads(self.qkv(self.attention_norm(x)), config.heads, config.kv_heads, config.kv_heads)
        q, k = self.rotate(self.q_norm(q), rotary), self.rotate(self.k_norm(k), rotary)
        keys, values = (k, v) if past is None else (torch.cat([past[0], k], dim=1), torch.cat([past[1], v], dim=1))
        x = x + self.out(self.attend(q, keys, values, mask))
        gate, up = self.gate_up(self.mlp_norm(x)).split([config.mlp_width] * 2, dim=-1)
        return x + self.down(F.silu(gate) * up), k, v


class LanguageModel(nn.Module):
    rotary: Tensor
    mask: Tensor

    def __init__(self, config: LanguageConfig, depth: int, positions: Tensor) -> None:
        """`positions` is [tokens, 3], from `token_positions`."""
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.layers = nn.ModuleList(LanguageLayer(config) for _ in range(depth))
        self._normed, self._last = config.outputs == "normed", config.layers - 1
        self.norm = RMSNorm(config.width, config.norm_eps) if self._normed and depth == config.layers else None
        with torch.device("cpu"):
            pairs = config.head_dim // 2
            axis = torch.zeros(pairs, dtype=torch.long)  # Interleaved M-RoPE: time, row, column, time, row, …
            for index in (1, 2):
                axis[index : 3 * config.mrope_section[index] : 3] = index
            angles = positions[:, axis] * config.rope_theta ** (-torch.arange(pairs) / pairs)
            causal = torch.full((len(positions), len(positions)), MASKED).triu(1)
            self.register_buffer("rotary", layers.rotary_table(angles), persistent=False)
            self.register_buffer("mask", causal[None, None], persistent=False)

    def tables(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The rotary table and causal mask for tokens `start` to `stop`. Padding comes last, so needs no mask."""
        return self.rotary[:, start:stop], self.mask[:, :, start:stop, :stop]

    def deepstack_step(self, feature: int) -> int:
        """The layer whose step adds that DeepStack feature: its own, or the next where outputs come before it."""
        return feature + (self._normed and feature < self._last)

    def step(
        self,
        index: int,
        x: Tensor,
        tables: Sequence[Tensor],
        past: Sequence[Tensor] | None,
        added: Mapping[int, Tensor],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Layer `index` from the output of the one below, and its keys and values. `added` has DeepStack's features."""
        if self._normed and index - 1 in added:
            x = x + added[index - 1]
        x, keys, values = self.layers[index](x, *tables, past)
        if index in added and self.deepstack_step(index) == index:
            x = x + added[index]
        return self.norm(x) if self.norm and index == self._last else x, keys, values

    def forward(self, x: Tensor, deepstack: Sequence[Tensor]) -> list[Tensor]:
        """Each layer's output, as `LanguageConfig.outputs` has it."""
        tables, added = self.tables(0, x.shape[1]), dict(enumerate(deepstack))
        outputs = []
        for index in range(len(self.layers)):
            x, _, _ = self.step(index, x, tables, None, added)
            outputs.append(x)
        return outputs


def view_starts(is_image: Array, views: int) -> list[int]:
    """The index of each view's first token."""
    return is_image.nonzero()[0].reshape(views, -1)[:, 0].tolist()


def token_positions(starts: Sequence[int], grid: tuple[int, int], length: int) -> Tensor:
    """(time, row, column) of `length` tokens. Text counts on all three; a view takes up its longer side."""
    places: list[tuple[int, int, int]] = []
    now = 0
    while len(places) < length:
        if len(places) in starts:
            places += [(now, now + row, now + column) for row in range(grid[0]) for column in range(grid[1])]
            now += max(grid)
        else:
            places.append((now, now, now))
            now += 1
    return torch.tensor(places, device="cpu")
