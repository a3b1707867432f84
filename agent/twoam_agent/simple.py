"""Agents with no memory of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from twoam.config import Settings, convert
from twoam.errors import InputError
from twoam.messages import Command
from twoam.steering import Agent, AgentView, Decision


@dataclass(frozen=True)
class Relay:
    """Repeats one command, to try a policy by itself."""

    command: Command

    def decide(self, view: AgentView) -> Decision:
        return Decision(view.episode, view.frame, self.command)


class Instruction(Settings, frozen=True, kw_only=True):
    """Gives the policy the whole task's sentence, and never says done: the paper's baseline, with no Agent at all."""

    instruction: str | None = None
    """Replaces the runtime's."""
    hints: bool = True
    """It has no points either way."""

    def decide(self, view: AgentView) -> Decision:
        if not (sentence := (self.instruction or view.instruction).strip()):
            raise InputError("the Agent has no task. Give it --instruction")
        return Decision(view.episode, view.frame, Command(sentence))


def open_instruction(options: Mapping[str, Any]) -> Instruction:
    return convert(dict(options), Instruction, "the instruction Agent's options")


@dataclass(frozen=True)
class LanguageOnly:
    """Another Agent's subtasks without their points: the paper's ablation."""

    agent: Agent

    def decide(self, view: AgentView) -> Decision:
        decision = self.agent.decide(view)
        subtask = decision.command and decision.command.subtask
        return replace(decision, command=Command(subtask) if subtask else None)
