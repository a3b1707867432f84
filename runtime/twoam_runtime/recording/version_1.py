"""Version 1 of a recording's header and steps, as plain data in today's shape."""

from typing import Any

from twoam import version_1


def header(old: dict[str, Any]) -> dict[str, Any]:
    rules = old["rules"]
    return old | {"rules": rules | {"contract": version_1.contract(rules["contract"]), "version": 1}}


def step(old: dict[str, Any], instruction: str) -> dict[str, Any]:
    """Changes `old`, in which an array is its type, shape and bytes."""
    outputs, state = old["record"]["outputs"], old.get("state")
    outputs["mode"] = {"holding": "waiting"}.get(outputs["mode"], outputs["mode"])
    outputs["routines"] = outputs.pop("chores", ())
    outputs["driver"] = None if outputs.get("wanted") is None else "policy"
    outputs["trial"] = {"number": int(str(outputs["episode"]).rpartition("-")[2]), "instruction": instruction}
    if state is not None:
        grip, motion = state.pop("gripper"), state["motion"]
        state["grips"] = None if grip is None else [grip]
        state["motion"] = motion and {"tracks": _tracks(motion)}
    return old


def _tracks(motion: dict[str, Any]) -> list[dict[str, Any]]:
    """One target held the pose and the gripper. All were float64."""

    def floats(data: bytes) -> tuple[str, list[int], bytes]:
        return "<f8", [len(data) // 8], data

    target, velocity = motion["target"][2], motion["velocity_m_s"][2] + motion["spin_rad_s"][2]
    hand = {"target": floats(target[:-8]), "velocity": floats(velocity), "goal": motion.get("goal")}
    return [hand, {"target": floats(target[-8:]), "velocity": floats(bytes(8))}]
