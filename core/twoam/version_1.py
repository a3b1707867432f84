"""The descriptions inside version 1 of checkpoints, bundles and recordings, as plain data in today's shape."""

from typing import Any

import msgspec

from twoam.embodiment import Numbers
from twoam.libero import BINARY_DELTAS
from twoam.messages import STANDARD_VIEWS


def contract(old: dict[str, Any]) -> dict[str, Any]:
    """It named one of three action spaces. Its two cameras were the standard views, whatever it called them."""
    new: dict[str, Any] = old | {"cameras": STANDARD_VIEWS}
    space, width = new.pop("action_space", "absolute_pose"), new.pop("action_dim", 8)
    if space == "libero_delta":
        new |= {"action": BINARY_DELTAS, "simulator_only": True}
    elif space != "absolute_pose":
        new |= {"action": [Numbers(count=width)], "noise_width": width}
    return msgspec.json.decode(msgspec.json.encode(new))


def spec(old: dict[str, Any]) -> dict[str, Any]:
    space = old["contract"].get("action_space", "absolute_pose")
    features = "offsets" if space == "absolute_pose" else "direct"
    return old | {"contract": contract(old["contract"]), "features": features, "clip_actions": space == "libero_delta"}
