"""The contract that a run teaches: `[contract]` over what the first data set holds, over that of `model.start`."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from twoam.codec import action_features
from twoam.config import convert
from twoam.embodiment import Embodiment, Joints, Numbers, Parts, Pose, vectors
from twoam.errors import InputError
from twoam.spec import Contract
from twoam_train.data.readers import describe
from twoam_train.data.settings import DataSet, LeRobotSet

DEFAULT_IMAGE_SIZE = (256, 256)
_FIXED = {
    "mirrored": "upright images. `mirrored` in a [[data.sets]] says how they are stored",
    "hints": "hints in its own wording",
    "noise_width": "with as much noise as its actions need",
}
_FROM_DATA = {"state", "action", "cameras", "aliases", "simulator_only", "stock_look", "aspect_ratios", "takes_hints"}


def taught(chosen: Mapping[str, Any], sets: Sequence[DataSet], start: Contract | None) -> Contract:
    """Whatever a run starts from, it teaches absolute targets and, unless told otherwise, hints."""
    for key in sorted(chosen.keys() & _FIXED):
        raise InputError(f"twoam-train always teaches {_FIXED[key]}. Remove contract.{key}")
    fields = msgspec.to_builtins(start) if start else {"image_size": DEFAULT_IMAGE_SIZE}
    if fields.get("weights") == "random":
        del fields["weights"]
    fields = {key: value for key, value in fields.items() if key not in _FROM_DATA and key not in _FIXED}
    fields |= _of_data(sets, chosen) | dict(chosen)
    contract = convert(fields, Contract, "contract")
    state = contract.state if "state" in chosen else vectors.standard(contract.action)
    for part in contract.action:
        if part.mode != "absolute" or isinstance(part, Numbers):
            raise InputError(f"twoam-train always teaches absolute poses, joints and grippers, and not {part}")
        if not vectors.source(state, part):
            raise InputError(f"contract.state must hold what contract.action moves, and it lacks {part}")
    contract = msgspec.structs.replace(contract, state=state)
    features = action_features(vectors.at_home(contract.action)[None], vectors.at_home(state), contract)
    return msgspec.structs.replace(contract, noise_width=features.shape[-1])


def _of_data(sets: Sequence[DataSet], chosen: Mapping[str, Any]) -> dict[str, Any]:
    if not sets:
        return {}
    first, *others = map(describe, sets)
    fields: dict[str, Any] = {"simulator_only": all(found.simulator_only for found in (first, *others))}
    fields["stock_look"] = any(found.stock_look for found in (first, *others))
    if "cameras" not in chosen:
        fields |= {"cameras": first.cameras, "aliases": first.aliases}
    elif isinstance(cameras := chosen["cameras"], list):
        fields["aliases"] = {a: meant for a, meant in first.aliases.items() if meant in cameras and a not in cameras}
    if "action" not in chosen:
        fields["action"] = msgspec.to_builtins(_targets(first))
    # A layout describes numbers, and no robot.
    if not isinstance(sets[0], LeRobotSet) or sets[0].layout in (None, "libero"):
        fields |= {"rate_hz": first.rate_hz, "frame": first.frame}
    return fields


def _targets(data: Embodiment) -> Parts:
    parts = tuple(part.standard for part in data.action if not isinstance(part, Numbers))
    if not parts:
        raise InputError("the first set's embodiment must say what its actions are: a pose, joints or a gripper")
    if any(isinstance(part, Joints) and Pose(arm=part.arm) in parts for part in parts):
        raise InputError(
            "the data's actions hold an arm's pose and its joints too. Choose what the policy gives, as in "
            'contract.action = [{ kind = "pose" }, { kind = "gripper" }]'
        )
    return parts
