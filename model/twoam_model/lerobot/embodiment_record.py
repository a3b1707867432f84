"""An embodiment that travels from a data set into every policy that LeRobot trains on it.

All that LeRobot copies from a set into a checkpoint is its statistics, and it copies every one, also of features that
do not exist. So the embodiment's JSON is stored as the statistics of a constant feature, one byte to a number. A path
to the set would lead nowhere once the checkpoint has been moved, or to other words once the set has been replaced.
"""

from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import Tensor

from twoam.embodiment import Embodiment
from twoam.errors import InputError

KEY = "twoam.embodiment"


def as_statistics(embodiment: Embodiment) -> dict[str, Any]:
    """With all the fields that LeRobot needs to merge two sets."""
    text = list(msgspec.json.encode(embodiment))
    return {"min": text, "max": text, "mean": text, "std": [0] * len(text), "count": [1]}


def from_statistics(tensors: Mapping[str, Tensor]) -> Embodiment | None:
    """None for a policy whose data set twoam did not write."""
    if (text := tensors.get(f"{KEY}.min")) is None:
        return None
    if not torch.equal(text, tensors.get(f"{KEY}.max", text)):
        raise InputError("it was trained on a merger of sets with different embodiments. Name one with --embodiment")
    try:
        return msgspec.json.decode(text.to(torch.uint8).numpy().tobytes(), type=Embodiment)
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise InputError(f"its data set's embodiment cannot be read: {error}. Name one with --embodiment") from None
