"""Which weights learn: the whole backbone, low-rank additions to it, or the expert alone."""

import fnmatch
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam.config import suggest
from twoam.errors import InputError
from twoam_model.families.qwen_flow.model import ActionModel
from twoam_train.config import ModelSettings


class LoraLinear(nn.Module):
    """A frozen linear layer plus `lora_up @ lora_down`, which starts at zero."""

    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_down = nn.Parameter(torch.randn(rank, layer.in_features) / math.sqrt(layer.in_features))
        self.lora_up = nn.Parameter(torch.zeros(layer.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + F.linear(F.linear(x, self.lora_down), self.lora_up)


def choose_trained(model: ActionModel, settings: ModelSettings) -> None:
    for part in (model.vision, model.language):
        part.requires_grad_(settings.tune == "full")
        for name, layer in list(part.named_modules()):
            # The vision tower reads its patch embedding as a matrix and never calls it.
            if settings.tune == "lora" and isinstance(layer, nn.Linear) and layer is not model.vision.patch_embedding:
                part.set_submodule(name, LoraLinear(layer, settings.lora_rank))
    weights = dict(model.named_parameters())
    for pattern in settings.freeze:
        if not (names := fnmatch.filter(weights, pattern)):
            advice = suggest(pattern, sorted({".".join(name.split(".")[:2]) + "*" for name in weights}))
            raise InputError(f"model.freeze: no parameter matches `{pattern}`. {advice}")
        for name in names:
            weights[name].requires_grad_(False)
    if not any(weight.requires_grad for weight in weights.values()):
        raise InputError("model.freeze leaves nothing to train")


def merge_lora(weights: dict[str, Tensor]) -> None:
    """Fold the low-rank additions in, so that the checkpoint is an ordinary one and costs nothing more to run."""
    for layer in [name.removesuffix("lora_up") for name in weights if name.endswith(".lora_up")]:
        base, up, down = weights[f"{layer}weight"], weights.pop(f"{layer}lora_up"), weights.pop(f"{layer}lora_down")
        weights[f"{layer}weight"] = torch.addmm(base.float(), up.float(), down.float()).to(up.dtype)
