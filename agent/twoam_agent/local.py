"""The local Agent: the ledger, a plan from a file, and small eyes in place of a VLM."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from twoam.config import convert
from twoam.errors import InputError
from twoam.messages import Command
from twoam.steering import Agent, AgentView
from twoam_agent.agent import LedgerAgent
from twoam_agent.eyes import SHIPPED, Eyes
from twoam_agent.memory import Memory
from twoam_agent.options import LedgerOptions, VlmOptions
from twoam_agent.plan import Plan
from twoam_agent.plan_file import shipped_plan
from twoam_agent.round import Round
from twoam_agent.spotter import Looking, Spotter, beyond

_UNLIKE_THE_PAPER = "whereas the paper's Agent is a 4B VLM."
CAVEAT = f"The local Agent's plans were written and its eyes trained in this domain, {_UNLIKE_THE_PAPER}"


class LocalOptions(LedgerOptions, frozen=True, kw_only=True):
    eyes: str | None = None
    """An ONNX file from twoam-train. None is the one for LIBERO-Mem."""


def caveat(options: Mapping[str, Any]) -> str | None:
    """As much of `CAVEAT` as is known to be true of an Agent with these options."""
    shipped_plans, shipped_eyes = not (options.get("plan") or _has_vlm(options)), not options.get("eyes")
    if shipped_plans and shipped_eyes:
        return CAVEAT
    if shipped_plans:
        return f"The local Agent's plans were written for these tasks, and it has its own eyes, {_UNLIKE_THE_PAPER}"
    return f"The local Agent's eyes were trained in LIBERO-Mem's scenes, {_UNLIKE_THE_PAPER}" if shipped_eyes else None


def open_agent(options: Mapping[str, Any], eyes: Looking | None = None) -> Agent:
    """With a VLM's `url` among the options, it makes and revises the plan, and the eyes do the rounds."""
    own = {key: value for key, value in options.items() if key == "eyes" or not _has_vlm(options)}
    local = convert(own, LocalOptions, "the local Agent's options")
    eyes = eyes or _open_eyes(SHIPPED if local.eyes is None else Path(local.eyes).expanduser())
    if not _has_vlm(options):
        return LocalAgent(local, eyes, caveat(options))
    from twoam_agent.vlm import VlmAgent  # Its HTTP client is slow to import.

    rest = {key: value for key, value in options.items() if key != "eyes"}
    return VlmAgent(convert(rest, VlmOptions, "the local Agent's options"), eyes, caveat(options))


class LocalAgent(LedgerAgent):
    def __init__(self, options: LedgerOptions, eyes: Looking, caveat: str | None) -> None:
        super().__init__(options, caveat)
        self._eyes = eyes
        if (task := options.instruction or options.first_task) or options.plan is not None:
            self._given_plan(task or "")  # A mistake shows now, and not once the robot is ready.

    def _given_plan(self, instruction: str) -> Plan:
        plan = self._plan or shipped_plan(instruction)
        if reason := beyond(self._eyes, plan):
            raise InputError(f"{reason}. Change the plan or the eyes, or use --agent vlm")
        return plan

    def _round(self, view: AgentView, memory: Memory) -> tuple[Command | None, Memory]:
        assert memory.ledger is not None
        self._given_plan(memory.instruction)  # The file may have been read again.
        round_ = Round(view, memory.ledger, Spotter(self._eyes, view, self._options.lift_m), self._options)
        return round_.run(), replace(memory, ledger=round_.ledger)


def _has_vlm(options: Mapping[str, Any]) -> bool:
    return "url" in options or "model" in options


def _open_eyes(path: Path) -> Eyes:
    if not path.is_file():
        raise InputError(f"there are no eyes at {path}. Name an ONNX file that twoam-train wrote")
    return _cached_eyes(path.resolve(), path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _cached_eyes(path: Path, modified_ns: int) -> Eyes:
    """An Agent is opened for each episode and each client. The eyes keep nothing, so all can share them."""
    return Eyes(path)
