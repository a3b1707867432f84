"""A small U-Net. The picture is read once, and each subtask then weighs its features into two maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HAND_WIDTH = 3


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


class Network(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        fine, middle, coarse = width, 2 * width, 3 * width
        self.fine = nn.Sequential(_convolution(3, fine, 2), _convolution(fine, fine))
        self.middle = nn.Sequential(_convolution(fine, middle, 2), _convolution(middle, middle))
        self.coarse = nn.Sequential(_convolution(middle, coarse, 2), _convolution(coarse, coarse))
        self.hand = _mlp(HAND_WIDTH, coarse, coarse)
        self.context = _convolution(coarse, coarse)
        self.to_middle, self.middle_up = nn.Conv2d(coarse, middle, 1), _convolution(middle, middle)
        self.to_fine, self.fine_up = nn.Conv2d(middle, fine, 1), _convolution(fine, fine)
        self.subtask = _mlp(words, coarse, 2 * fine)
        self.holding = _mlp(2 * coarse, coarse, 1)

    def forward(self, pixels: Tensor, hand: Tensor, words: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[B, height, width, 3] from 0 to 255, [B, 3] and [B, subtasks, words] to logits.

        They are the heat and reached maps, each [B, subtasks, height / 2, width / 2], and holding, [B].
        """
        fine = self.fine(pixels.permute(0, 3, 1, 2) / 64 - 2)
        middle = self.middle(fine)
        felt = self.hand(hand)
        coarse = self.context(self.coarse(middle) + felt[..., None, None])
        middle = self.middle_up(middle + F.interpolate(self.to_middle(coarse), scale_factor=2.0))
        fine = self.fine_up(fine + F.interpolate(self.to_fine(middle), scale_factor=2.0))
        maps = self.subtask(words).unflatten(-1, (2, -1)).flatten(1, 2) @ fine.flatten(2)
        heat, reached = maps.unflatten(1, (-1, 2)).unflatten(-1, fine.shape[2:]).unbind(2)
        return heat, reached, self.holding(torch.cat([coarse.amax(dim=(2, 3)), felt], dim=1))[:, 0]
