"""What the vision tower, the language model and the expert share. Heads are laid out [batch, tokens, heads, dim]."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MID_GREY = 127.5


class Mlp(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    # Norms and softmax run in fp32 at every precision: real Qwen activations reach the tens of thousands.
    weight, bias = (None if value is None else value.float() for value in (weight, bias))
    return F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps)


def rotary_table(angles: Tensor) -> Tensor:
    """Angles [tokens, dim / 2] to what `Rotary` takes: their cosines and sines, [2, tokens, dim / 2]."""
    return torch.stack([angles.cos(), angles.sin()])


class Rotary(nn.Module):
    """Turns each pair of channels (i, i + dim / 2) by its token's angle."""

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        cos, sin = table[0, :, None].to(x.dtype), table[1, :, None].to(x.dtype)
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class Attention(nn.Module):
    """To [batch, tokens, heads · dim]. `bias` is [batch or 1, 1, tokens or 1, keys]."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        groups = q.shape[1] // k.shape[1]
        if groups > 1:
            k, v = k.repeat_interleave(groups, dim=1), v.repeat_interleave(groups, dim=1)
        return _attend(q, k, v, bias).transpose(1, 2).flatten(2)


class GroupedAttention(Attention):
    """The same, with the heads that share keys as more queries of one head. Few queries then copy no long keys."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if bias is not None and bias.shape[2] != 1:
            bias = torch.cat([bias] * (q.shape[1] // k.shape[1]), dim=2)  # TensorRT fails to build a Tile here.
        mixed = _attend(q.reshape(*k.shape[:2], -1, q.shape[-1]), k, v, bias)
        return mixed.reshape(q.shape).transpose(1, 2).flatten(2)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    """On [batch, heads, tokens, dim]."""
    if q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, None if bias is None else bias.to(q.dtype))
    # On a CPU these products train faster than torch's fused kernel, and ONNX graphs need them spelled out.
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    scores = scores if bias is None else scores + bias.to(scores.dtype)
    return scores.float().softmax(dim=-1).to(v.dtype) @ v


def split_heads(fused: Tensor, *heads: int) -> list[Tensor]:
    """Cut a fused projection [batch, tokens, width] into parts with the given numbers of heads."""
    dim = fused.shape[-1] // sum(heads)
    return [part.unflatten(-1, (-1, dim)) for part in fused.split([count * dim for count in heads], dim=-1)]


@contextmanager
def weights_as(dtype: torch.dtype, module: nn.Module, recurse: bool = True) -> Iterator[None]:
    """Give `module` copies of its weights in `dtype` for a while. The originals, often mapped, stay untouched."""
    originals = [(weight, weight.data) for weight in module.parameters(recurse)]
    try:
        for weight, original in originals:
            weight.data = original.to(dtype)
        yield
    finally:
        for weight, original in originals:
            weight.data = original
