"""Gradients to new weights: clipping, AdamW or Muon, the rate's schedule and the moving average."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from twoam_train.config import TrainSettings
from twoam_train.parallel import restore, sharded_like, shards

# Muon suits the matrices between hidden states. Thin ones read or write raw numbers, and keep AdamW.
MIN_MUON_SIDE = 32


def rate_factor(step: int, settings: TrainSettings) -> float:
    """Warm up, hold, then fall linearly. The hold is what lets a run be lengthened or cut short when it resumes."""
    rising = (step + 1) / (settings.warmup_steps + 1)
    falling = (settings.steps - step) / max(1.0, settings.decay_fraction * settings.steps)
    return min(rising, 1.0, falling)


class Optimizer:
    def __init__(self, module: nn.Module, backbone: set[nn.Parameter], settings: TrainSettings) -> None:
        self._settings = settings
        self._trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        matrices = {layer.weight for layer in module.modules() if isinstance(layer, nn.Linear)}
        groups: dict[tuple[bool, bool, bool], list[nn.Parameter]] = {}
        for weight in self._trained.values():
            by_muon = settings.optimizer == "muon" and weight in matrices and min(weight.shape) >= MIN_MUON_SIDE
            groups.setdefault((by_muon, weight in backbone, weight in matrices), []).append(weight)

        self._optimizers: list[tuple[torch.optim.Optimizer, float]] = []
        for (by_muon, in_backbone, decays), weights in groups.items():
            decay = settings.weight_decay if decays else 0.0
            rate = (settings.muon_lr if by_muon else settings.lr) * (settings.backbone_lr_scale if in_backbone else 1)
            if by_muon:
                self._optimizers.append((torch.optim.Muon(weights, weight_decay=decay), rate))
            else:
                adamw = torch.optim.AdamW(weights, betas=(0.9, 0.95), weight_decay=decay, fused=True)
                self._optimizers.append((adamw, rate))
        self.average = {name: weight.detach().clone() for name, weight in self._trained.items() if settings.ema}

    @property
    def saved_numbers(self) -> int:
        """In `state_dict`, over all processes: two moments a weight for AdamW, one for Muon, and the average."""
        moments = sum(
            (2 if isinstance(optimizer, torch.optim.AdamW) else 1) * weight.numel()
            for optimizer, _ in self._optimizers
            for weight in optimizer.param_groups[0]["params"]
        )
        return moments + sum(weight.numel() for weight in self.average.values())

    @torch.no_grad()
    def step(self, step: int) -> Tensor:
        """Apply and clear the gradients, and return their norm before clipping."""
        weights = list(self._trained.values())
        norm = nn.utils.clip_grad_norm_(weights, self._settings.max_grad_norm, foreach=True)
        for optimizer, rate in self._optimizers:
            optimizer.param_groups[0]["lr"] = rate * rate_factor(step, self._settings)
            optimizer.step()
            optimizer.zero_grad()
        if self.average:
            decay = min(self._settings.ema, (step + 1) / (step + 10))  # Forget the random start quickly.
            torch._foreach_lerp_(list(self.average.values()), list(weights), 1 - decay)
        return norm

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Meanwhile the model has the weights that `model.pt` gets. Swapping is exact, and needs no second copy."""
        self._swap_average()
        yield
        self._swap_average()

    @torch.no_grad()
    def _swap_average(self) -> None:
        for name, average in self.average.items():
            weight = self._trained[name].clone()
            self._trained[name].copy_(average)
            average.copy_(weight)

    def state_dict(self) -> dict[str, Any]:
        """This process's shard of the state, as plain tensors."""
        states = [optimizer.state_dict() for optimizer, _ in self._optimizers]
        for state in states:
            state["state"] = {index: shards(moments) for index, moments in state["state"].items()}
        return {"optimizers": states, "average": shards(self.average)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for (optimizer, _), state in zip(self._optimizers, saved["optimizers"], strict=True):
            weights = optimizer.param_groups[0]["params"]
            for index, moments in state["state"].items():
                state["state"][index] = {key: sharded_like(part, weights[index]) for key, part in moments.items()}
            optimizer.load_state_dict(state)
        restore(self.average, saved["average"])
