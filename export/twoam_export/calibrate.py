"""Decides, from sample activations, how each Linear is quantised.

Trained transformers have a few channels, and a few tokens, that are hundreds of times larger than the rest. One scale
for a whole tensor spends all its range on them. So each token gets its own scale at run time, large channels are moved
into the weights (smoothing), and a layer that still comes out badly stays wide. Calibration sets no clipping range, so
an input unlike the samples costs some accuracy but never saturates.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from twoam_export.formats import TINY, Format

MIN_SIDE = 96
"""Quantising a narrower matrix saves no time, and the narrowest hold the state and the actions themselves."""
_STRENGTHS = (0.0, 0.3, 0.5, 0.7)
_KEPT_ROWS, _JUDGED_OUTPUTS = 64, 128


@dataclass
class Activations:
    """What one Linear was given."""

    energy: Tensor
    """Each channel's summed square, with every token scaled to one size, as its own scale will leave it."""
    rows: list[Tensor] = field(default_factory=list)


Smoothing = dict[str, Tensor]
"""The divisor of each input channel, for each Linear that is to be quantised."""


@contextmanager
def observe(model: nn.Module) -> Iterator[dict[str, Activations]]:
    """Collect the inputs of `model`'s Linears while the block runs it."""
    seen: dict[str, Activations] = {}
    generator = torch.Generator().manual_seed(0)

    def note(name: str, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        rows = torch.atleast_2d(arguments[0].detach()).flatten(0, -2).float()
        size = rows.abs().mean(dim=1, keepdim=True).clamp_min(TINY)
        record = seen.setdefault(name, Activations(torch.zeros(rows.shape[1])))
        record.energy += (rows / size).square().sum(dim=0)
        chosen = torch.randperm(len(rows), generator=generator)[: _KEPT_ROWS // (1 + len(record.rows))]
        record.rows.append(rows[torch.cat([chosen, size.argmax()[None]])].bfloat16())

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear) and min(module.weight.shape) >= MIN_SIDE:
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        yield seen


def choose_smoothing(
    model: nn.Module, seen: dict[str, Activations], format: Format, spared_share: float = 0.0
) -> tuple[Smoothing, list[str]]:
    """The best smoothing for each Linear, and the names of those that are too sensitive to quantise.

    The `spared_share` of them that come out worst count as too sensitive, whatever their error.
    """
    errors, smoothing = {}, {}
    for name, activations in seen.items():
        weight = model.get_parameter(f"{name}.weight").detach()
        if weight.shape[1] % (format.block or 1) == 0:
            errors[name], smoothing[name] = _best_divisors(weight, activations, format)
    spared = sorted(errors, key=errors.__getitem__, reverse=True)[: int(spared_share * len(errors))]
    sensitive = [name for name, error in errors.items() if name in spared or not error <= format.max_layer_error]
    return {name: divisors for name, divisors in smoothing.items() if name not in sensitive}, sensitive


def _best_divisors(weight: Tensor, activations: Activations, format: Format) -> tuple[float, Tensor]:
    x, judged = torch.cat(activations.rows).float(), weight[:: max(1, len(weight) // _JUDGED_OUTPUTS)].float()
    exact = x @ judged.T
    inputs, weights = activations.energy.sqrt(), judged.norm(dim=0)
    # A channel that the samples never woke must not be magnified, as another input may wake it.
    inputs, weights = inputs.clamp_min(inputs.median() / 4 + TINY), weights.clamp_min(weights.max() / 1e4 + TINY)

    def attempt(strength: float) -> tuple[float, Tensor]:
        divisors = inputs**strength / weights ** (1 - strength) if strength else torch.ones_like(inputs)
        divisors = divisors / divisors.median()
        narrow_x = x / divisors if format.weights_only else format.rounded(x / divisors)
        errors = (narrow_x @ format.rounded(judged * divisors).T - exact).norm(dim=1) / exact.norm(dim=1).clamp_min(
            1e-12
        )
        return errors.square().mean().sqrt().item(), divisors

    return min(map(attempt, _STRENGTHS), key=lambda result: result[0])
