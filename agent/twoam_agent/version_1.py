"""Version 1 of the Agent's memory and of a VLM's plan, in which a stage was a bare English sentence."""

import re
from typing import Any

import msgspec

from twoam_agent.plan import Kind, Plan, Stage

_KINDS: dict[str, Kind] = {"pick": "pick", "lift": "pick", "grasp": "pick", "place": "place", "put": "place"}


def stage(sentence: str) -> Stage:
    """Its first word gave its kind."""
    verb = re.search(r"[a-z]+", sentence.lower())
    return Stage(_KINDS.get(verb[0], "other") if verb else "other", sentence)


def memory(old: dict[str, Any]) -> dict[str, Any]:
    """As plain data in today's shape."""
    if old.get("ledger") is None:
        return old
    ledger = dict(old["ledger"])
    # Such a plan was done when its last stage was, whatever the gripper held.
    plan = Plan(tuple(map(stage, ledger["plan"]["stages"])), ledger["plan"].get("repeat", 1), ends_holding=True)
    sightings = {plan.target(int(index)): points for index, points in ledger.pop("sightings", {}).items()}
    ledger["attempt"] = {"missed_at": 0 if ledger.pop("misses", 0) else None}
    ledger["places"] = {"sightings": {name: points for name, points in sightings.items() if name is not None}}
    return old | {"ledger": ledger | {"plan": msgspec.to_builtins(plan)}}
