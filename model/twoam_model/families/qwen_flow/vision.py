"""Qwen3-VL's vision tower, for one fixed image size."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam_model import layers
from twoam_model.families.qwen_flow.config import VisionConfig
from twoam_model.layers import MID_GREY, LayerNorm, Mlp

NORM_EPS = 1e-6
ROPE_THETA = 10_000.0


class Stem(NamedTuple):
    """The patch embedding with all that needs no image folded in."""

    matrix: Tensor
    """[3 · patch², width], for pixels less `MID_GREY`. Those are exact in bf16, and nothing large has to cancel."""
    offsets: Tensor
    """[patches, width]: the bias plus each patch's learned position."""


class VisionBlock(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.attention_norm, self.mlp_norm = LayerNorm(width, NORM_EPS), LayerNorm(width, NORM_EPS)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.rotate, self.attend = layers.Rotary(), layers.Attention()
        self.mlp = Mlp(width, config.mlp_width, width, layers.tanh_gelu)

    def forward(self, x: Tensor, rotary: Tensor) -> Tensor:
        q, k, v = layers.split_heads(self.qkv(self.attention_norm(x)), *[self.heads] * 3)
        x = x + self.out(self.attend(self.rotate(q, rotary), self.rotate(k, rotary), v))
        return x + self.mlp(self.mlp_norm(x))


class Merger(nn.Module):
    """Joins each square of patches into one language token."""

    def __init__(self, config: VisionConfig, token_width: int, norm_joined: bool) -> None:
        super().__init__()
        self.joined = config.width * config.merge**2
        self.norm = LayerNorm(self.joined if norm_joined else config.width, NORM_EPS)
        self.mlp = Mlp(self.joined, self.joined, token_width, F.gelu)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.reshape(x.shape[0], -1, *self.norm.normalized_shape))
        return self.mlp(x.reshape(x.shape[0], -1, self.joined))


class VisionTower(nn.Module):
    rotary: Tensor

    def __init__(self, config: VisionConfig, image_size: tuple[int, int], token_width: int) -> None:
        super().__init__()
        self.config, self.grid = config, config.grid(image_size)
        self.patch_grid = rows, columns = image_size[0] // config.patch, image_size[1] // config.patch
        self.patch_embedding = nn.Linear(3 * config.patch**2, config.width)
        self.positions = nn.Parameter(0.02 * torch.randn(config.position_side**2, config.width))
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.blocks))
        self.merger = Merger(config, token_width, norm_joined=False)
        self.deepstack = nn.ModuleList(Merger(config, token_width, norm_joined=True) for _ in config.deepstack)
        with torch.device("cpu"):  # Tables are real even when the weights are still to be loaded.
            pairs = config.width // config.heads // 4
            places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(1, rows, columns, 2)
            angles = self._patches(places, 1)[0, :, :, None] * ROPE_THETA ** (-torch.arange(pairs) / pairs)
            self.register_buffer("rotary", layers.rotary_table(angles.flatten(1)), persistent=False)

    def stem(self) -> Stem:
        side = self.config.position_side
        learned = self.positions.T.reshape(1, -1, side, side)
        resampled = F.interpolate(learned, self.patch_grid, mode="bilinear", align_corners=True)
        offsets = self._patches(resampled.permute(0, 2, 3, 1), 1)[0] + self.patch_embedding.bias
        return Stem(self.patch_embedding.weight.T / MID_GREY, offsets)

    def forward(self, pixels: Tensor, stem: Stem | None = None) -> list[Tensor]:
        """uint8 [views, height, width, 3] to tokens [views, tokens, width], then each DeepStack feature likewise."""
        matrix, offsets = stem or self.stem()
        x = (self._patches(pixels.float(), self.config.patch) - MID_GREY).to(matrix.dtype) @ matrix + offsets
        mergers = dict(zip(self.config.deepstack, self.deepstack, strict=True))
        features = []
        for index, block in enumerate(self.blocks):
            x = block(x, self.rotary)
            if index in mergers:
                features.append(mergers[index](x))
        return [self.merger(x), *features]

    def _patches(self, images: Tensor, patch: int) -> Tensor:
        """[n, height, width, channels] to [n, patches, patch² · channels], with each token's patches adjacent."""
        (rows, columns), merge = self.grid, self.config.merge
        cells = images.reshape(-1, merge, patch, columns, merge, patch * images.shape[-1])
        return cells.permute(0, 3, 1, 4, 2, 5).reshape(images.shape[0], rows * columns * merge**2, -1)
