"""LeRobot's normalisations as `Stats`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from twoam.errors import InputError
from twoam.spec import Stats

STATE, ACTION = "observation.state", "action"
_NEEDS = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def stats(tensors: Mapping[str, Tensor], key: str, mode: str, eps: float, declared_width: int) -> Stats:
    """A fine-tuned policy inherits its base's declared widths, so those of the statistics count."""
    if mode == "IDENTITY":
        width = tensors[f"{key}.mean"].numel() if f"{key}.mean" in tensors else declared_width
        return Stats((0.0,) * width, (1.0,) * width)
    if mode not in _NEEDS:
        raise InputError(f"its {key} is normalised by {mode}, and twoam knows IDENTITY, {', '.join(_NEEDS)}")
    if missing := [name for kind in _NEEDS[mode] if (name := f"{key}.{kind}") not in tensors]:
        others = sorted(name for name in tensors if name.endswith(f".{missing[0]}"))
        raise InputError(
            f"it has no statistics {' and '.join(missing)}{f', only {others[0]} and the like' if others else ''}. "
            "LeRobot would run it with no normalisation, and its actions would mean nothing. A base model is like "
            "that: fine-tune it on your robot's data, and export the result"
        )
    first, second = (tensors[f"{key}.{kind}"].double().flatten() for kind in _NEEDS[mode])
    if first.shape != second.shape:
        raise InputError(f"its statistics of {key} differ in width")
    if mode == "MEAN_STD":
        return Stats(tuple(first.tolist()), tuple((second + eps).tolist()))
    half = torch.where(second == first, eps, second - first) / 2
    return Stats(tuple((first + half).tolist()), tuple(half.tolist()))
