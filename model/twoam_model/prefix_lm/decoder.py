"""The layers of Gemma and Llama, which differ only in their activation and in how their norms' gains are stored."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam_model import layers
from twoam_model.layers import RMSNorm
from twoam_model.prefix_lm.config import DecoderConfig
from twoam_model.weights import Source

ROPE_THETA = 10_000.0
"""Also SmolVLA's, which ignores the 100,000 of its backbone's config."""

ATTENTION = {
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
}
MLP = {"mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"], "mlp.down": ["mlp.down_proj"]}
NORMS = {"attention_norm": ["input_layernorm"], "mlp_norm": ["post_attention_layernorm"]}
"""For each module of a `Layer`, transformers' modules that it is stacked from."""


class SelfAttention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.heads = config.heads, config.kv_heads, config.kv_heads
        self.qkv = nn.Linear(config.width, sum(self.heads) * config.head_dim, bias=False)
        self.rotate, self.attend = layers.Rotary(), layers.GroupedAttention()
        self.out = nn.Linear(config.heads * config.head_dim, config.width, bias=False)

    def forward(
        self, x: Tensor, rotary: Tensor, bias: Tensor, past: Sequence[Tensor] | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and `x`'s own keys and values. `past` holds the keys and values of the tokens before it."""
        q, k, v = layers.split_heads(self.qkv(x), *self.heads)
        q, k = self.rotate(q, rotary), self.rotate(k, rotary)
        keys, values = (k, v) if past is None else (torch.cat([past[0], k], dim=1), torch.cat([past[1], v], dim=1))
        return self.out(self.attend(q, keys, values, bias)), k, v


class GatedMlp(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_up = nn.Linear(config.width, 2 * config.mlp_width, bias=False)
        self.down = nn.Linear(config.mlp_width, config.width, bias=False)
        self.width, self.activation = config.mlp_width, F.silu if config.activation == "silu" else layers.tanh_gelu

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).split([self.width] * 2, dim=-1)
        return self.down(self.activation(gate) * up)


class Layer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = (RMSNorm(config.width, config.norm_eps) for _ in range(2))
        self.attention, self.mlp = SelfAttention(config), GatedMlp(config)

    def forward(
        self, x: Tensor, rotary: Tensor, bias: Tensor, past: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new `x`, and its own keys and values."""
        mixed, k, v = self.attention(self.attention_norm(x), rotary, bias, past)
        x = x + mixed
        return x + self.mlp(self.mlp_norm(x)), k, v


class LastLayer(nn.Module):
    """Nothing reads the prefix's last output, so this gives only keys and values, and hands `x` on as it is."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.attention_norm, self.heads = RMSNorm(config.width, config.norm_eps), config.kv_heads
        self.kv, self.rotate = nn.Linear(config.width, 2 * self.heads * config.head_dim, bias=False), layers.Rotary()

    def forward(self, x: Tensor, rotary: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k, v = layers.split_heads(self.kv(self.attention_norm(x)), self.heads, self.heads)
        return x, self.rotate(k, rotary), v


def rotary_table(tokens: int, head_dim: int, bf16_frequencies: bool) -> Tensor:
    with torch.device("cpu"):  # Tables are real even when the weights are still to be loaded.
        frequencies = 1 / ROPE_THETA ** (torch.arange(0, head_dim, 2) / head_dim)
        frequencies = frequencies.bfloat16().float() if bf16_frequencies else frequencies
        return layers.rotary_table(torch.arange(tokens)[:, None] * frequencies)


def sizes(source: Source, model: str) -> dict[str, Any]:
    """Those fields of a `DecoderConfig` that the tensors under `model` show."""
    mlp_width, width = source.shape(f"{model}.layers.0.mlp.up_proj.weight")
    return {"layers": source.count(f"{model}.layers."), "width": width, "mlp_width": mlp_width}


def take_prefix(source: Source, model: str, depth: int) -> dict[str, Tensor]:
    """The first `depth` layers of transformers' decoder `model`, as a `PrefixModel`'s. The rest of it is dropped."""
    last = {"attention_norm": NORMS["attention_norm"], "kv": ATTENTION["attention.qkv"][1:]}
    weights: dict[str, Tensor] = {}
    for index in range(depth):
        parts = last if index == depth - 1 else ATTENTION | MLP | NORMS
        weights |= source.modules(f"layers.{index}", f"{model}.layers.{index}", parts, bias=False)
    modules = [name for names in (ATTENTION | MLP | NORMS).values() for name in names]
    unread = range(depth - 1, source.count(f"{model}.layers."))
    source.drop(f"{model}.norm.", *(f"{model}.layers.{index}.{name}.weight" for index in unread for name in modules))
    return weights
