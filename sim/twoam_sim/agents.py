"""The Agent of an evaluation: its options, what identifies it, and what a report must say of it."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from twoam import plugins
from twoam.config import convert
from twoam.errors import InputError
from twoam_agent import local
from twoam_agent.eyes import SHIPPED
from twoam_agent.options import given_vlm_options
from twoam_sim.scripted import CAVEAT, HINT_BIAS, ScriptedOptions

_TAKERS = {"--plan": ("local", "vlm"), "--eyes": ("local",), "--hint-bias": ("scripted",)}


def agent_options(
    agent: str, hints: bool, plan: str | None, eyes: str | None, hint_bias: float | None, **vlm: Any
) -> dict[str, Any]:
    """From the command's. Mistakes in them end here, before any episode runs."""
    open_agent, options = plugins.find("agent", agent), given_vlm_options(**vlm)
    if options and agent not in ("vlm", "local"):
        raise InputError("the VLM Agent's options need --agent vlm")
    for (flag, takers), value in zip(_TAKERS.items(), (plan, eyes, hint_bias), strict=True):
        if value is not None:
            if agent not in takers:
                raise InputError(f"{flag} is for --agent {' or '.join(takers)}")
            options[flag.removeprefix("--").replace("-", "_")] = value
    if agent in ("vlm", "local"):
        options["hints"] = hints
        open_agent(options)  # It refuses a URL with a secret in it, which must not reach the results.
    elif agent == "scripted":
        convert({"task": 1, "truth_file": ""} | options, ScriptedOptions, "--hint-bias")
    return options


def agent_files(agent: str, options: Mapping[str, Any]) -> dict[str, str]:
    """The SHA-256 of its plan and eyes, so that results from before and after a change are never pooled."""
    paths = {"plan": options.get("plan"), "eyes": options.get("eyes", SHIPPED) if agent == "local" else None}
    return {key: hashlib.sha256(Path(at).expanduser().read_bytes()).hexdigest() for key, at in paths.items() if at}


def caveats(agent: str, options: Mapping[str, Any], hints: bool) -> list[str]:
    """How it differs from the paper's Agent."""
    if agent == "scripted":
        bias = f"Its hints share a bias for each episode (σ = {options.get('hint_bias', HINT_BIAS):g} of 1000)."
        return [CAVEAT, *[bias] * hints]
    if agent == "instruction":
        return ["There was no Agent: the policy got the task's sentence, and no points."]
    # Any plan or eyes that work here were made for these tasks, just as those that ship were.
    as_shipped = {key: value for key, value in options.items() if key not in ("plan", "eyes")}
    return list(filter(None, [local.caveat(as_shipped)])) if agent == "local" else []
