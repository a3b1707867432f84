"""SigLIP's vision tower, for one fixed image size, and the projection of its patches to language tokens."""

import torch
from torch import Tensor, nn

from twoam_model import layers
from twoam_model.layers import MID_GREY, LayerNorm, Mlp
from twoam_model.prefix_lm.config import SiglipConfig
from twoam_model.weights import Source

NORM_EPS = 1e-6


class SiglipBlock(nn.Module):
    def __init__(self, config: SiglipConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.attention_norm, self.mlp_norm = LayerNorm(width, NORM_EPS), LayerNorm(width, NORM_EPS)
        self.qkv, self.attend, self.out = nn.Linear(width, 3 * width), layers.Attention(), nn.Linear(width, width)
        self.mlp = Mlp(width, config.mlp_width, width, layers.tanh_gelu)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(self.attend(*layers.split_heads(self.qkv(self.attention_norm(x)), *[self.heads] * 3)))
        return x + self.mlp(self.mlp_norm(x))


class Siglip(nn.Module):
    def __init__(self, config: SiglipConfig, image_size: tuple[int, int], token_width: int) -> None:
        super().__init__()
        self.config, self.grid = config, config.grid(image_size)
        self.patch_grid = rows, columns = image_size[0] // config.patch, image_size[1] // config.patch
        # No Linear, so that the quantiser leaves the pixels all their bits.
        self.patch_matrix = nn.Parameter(0.02 * torch.randn(3 * config.patch**2, config.width))
        self.patch_offsets = nn.Parameter(0.02 * torch.randn(rows * columns, config.width))
        self.blocks = nn.ModuleList(SiglipBlock(config) for _ in range(config.blocks))
        self.norm = LayerNorm(config.width, NORM_EPS)
        self.projector = nn.Linear(config.width * config.merge**2, token_width, config.projector_bias)

    def forward(self, pixels: Tensor) -> Tensor:
        """[views, height, width, 3], from 0 to 255, to tokens [views, tokens, width]."""
        patches = _squares(pixels.float(), self.patch_grid) / MID_GREY - 1
        x = patches.to(self.patch_matrix.dtype) @ self.patch_matrix + self.patch_offsets
        for block in self.blocks:
            x = block(x)
        return self.projector(_squares(self.norm(x), self.grid, self.config.merge))


def _squares(x: Tensor, grid: tuple[int, int], side: int | None = None) -> Tensor:
    """Cut images, [n, ...] in reading order, into a `grid` of squares: [n, squares, all that each holds]."""
    if side == 1:
        return x
    rows, columns = grid
    cells = x.reshape(x.shape[0] * rows, side or x.shape[1] // rows, columns, -1)
    return cells.transpose(1, 2).reshape(x.shape[0], rows * columns, -1)


def measure(source: Source, tower: str, heads: int, merge: int = 1, projector_bias: bool = True) -> SiglipConfig:
    """The sizes of transformers' tower that `source` holds under `tower`."""
    width, _, patch, _ = source.shape(f"{tower}.embeddings.patch_embedding.weight", rank=4)
    return SiglipConfig(
        blocks=source.count(f"{tower}.encoder.layers."),
        width=width,
        heads=heads,
        mlp_width=source.shape(f"{tower}.encoder.layers.0.mlp.fc1.weight")[0],
        patch=patch,
        merge=merge,
        projector_bias=projector_bias,
    )


def take(source: Source, tower: str, projector: str, config: SiglipConfig) -> dict[str, Tensor]:
    """That tower and its projector, under the names of a `PrefixModel`'s `vision`."""
    stem = f"{tower}.embeddings.patch_embedding"
    positions = source.take(f"{tower}.embeddings.position_embedding.weight")
    weights = {
        "patch_matrix": source.take(f"{stem}.weight").permute(2, 3, 1, 0).flatten(0, 2).contiguous(),
        "patch_offsets": positions.float() + source.take(f"{stem}.bias").float(),
    }
    block = {
        "attention_norm": ["layer_norm1"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "out": ["self_attn.out_proj"],
        "mlp_norm": ["layer_norm2"],
        "mlp.up": ["mlp.fc1"],
        "mlp.down": ["mlp.fc2"],
    }
    for index in range(config.blocks):
        weights |= source.modules(f"blocks.{index}", f"{tower}.encoder.layers.{index}", block)
    weights |= source.module("norm", f"{tower}.post_layernorm")
    weights |= source.module("projector", projector, bias=config.projector_bias)
    return {f"vision.{name}": tensor for name, tensor in weights.items()}
