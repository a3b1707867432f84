"""The losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam_model.families.qwen_flow.model import ActionModel
from twoam_train.batches import Batch
from twoam_train.config import TrainSettings
from twoam_train.samples import Samples


class Probe(nn.Linear):
    """Regresses targets from hidden states, which gives a backbone from scratch a direct reason to see."""

    def loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        guess = self(F.layer_norm(hidden.float(), hidden.shape[-1:])).float()
        known = ~targets.isnan()
        errors = F.smooth_l1_loss(guess, targets.nan_to_num(), reduction="none", beta=0.1)
        return (errors * known).sum() / known.sum().clamp(min=1)


class Objective(nn.Module):
    """The model, with the heads that only training needs."""

    image_tokens: Tensor

    def __init__(self, model: ActionModel, is_image: Tensor, example: Samples, settings: TrainSettings) -> None:
        super().__init__()
        self.model, width = model, model.config.language.width
        self.register_buffer("image_tokens", is_image.nonzero()[:, 0], persistent=False)
        self.terms = {"loss": 1.0}
        """The name and weight of each value that `forward` gives."""
        self.probe = self.view_probe = None
        if example.aux is not None and settings.aux_weight:
            self.probe = Probe(width, example.aux.shape[-1])
            self.terms["aux_loss"] = settings.aux_weight
        if example.view_aux is not None and settings.view_aux_weight:
            self.view_probe = Probe(width, example.view_aux.shape[-1])
            self.terms["view_aux_loss"] = settings.view_aux_weight

    def forward(self, batch: Batch) -> Tensor:
        actions = batch.actions.repeat_interleave(len(batch.noise) // len(batch.actions), dim=0)
        rows = torch.arange(actions.shape[1], device=actions.device)
        pin = (rows < batch.pinned[:, None]).float()[..., None]
        # Pinned rows are at time 1, as they are at inference: they are given clean, and have no loss.
        noisy = torch.lerp(batch.noise, actions, torch.maximum(batch.time[:, None, None], pin))
        velocity, hidden = self.model(batch.inputs, noisy, batch.time, pin)
        errors = (velocity - (actions - batch.noise)).square().mean(dim=-1, keepdim=True)
        losses = [(errors * (1 - pin)).sum() / (1 - pin).sum()]
        if self.probe is not None:
            # Attention is causal, so only the prompt's last token has seen both views and the whole command.
            last = self.model.view_tokens + batch.lengths - 1
            losses.append(self.probe.loss(hidden[-1][torch.arange(len(last), device=last.device), last], batch.aux))
        if self.view_probe is not None:
            losses.append(self.view_probe.loss(hidden[0].index_select(1, self.image_tokens), batch.view_aux))
        return torch.stack(losses)

    def predict(self, batch: Batch) -> Tensor:
        """One normalised chunk for each sample, from noise and with nothing pinned."""
        return self.model.predict(batch.inputs, batch.noise[: len(batch.actions)])
