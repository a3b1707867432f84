"""An Agent and a policy as one policy: a client's episode, with one round of the Agent before each chunk."""

import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from twoam.errors import InputError, TwoamError
from twoam.messages import Array, Chunk, Command, Observation
from twoam.steering import Agent, AgentView
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.rules import Pacing, Rules
from twoam_runtime.control.steering import Steering, for_policy
from twoam_runtime.control.step import LOCKSTEP_ATTEMPTS
from twoam_runtime.policy import Policy
from twoam_runtime.protocols.client import read_command
from twoam_runtime.serve.adapter import Adapter
from twoam_runtime.serve.arm import Arm

Reader = Callable[[str], Array]
"""Gives the array under one of a request's keys."""


@dataclass(frozen=True)
class ServedAgent:
    name: str
    open: Callable[[], Agent]
    """Each episode gets an Agent of its own, which goes when the episode does."""
    hints: bool = True
    actions: int | None = None
    """How many of each chunk play. None is the client's own number, or else the policy's."""
    log: Callable[[str], None] = lambda _: None


def read_instruction(text: Any, request: dict[Any, Any]) -> str:
    command = read_command(text, request)
    if command.points:
        raise InputError(f"this server's Agent gives the points. Send the task alone, with no `{min(command.points)}`")
    return command.subtask or ""


class Episode:
    """The client's world waits for each answer, so this is the control step's lockstep, without its guard."""

    def __init__(self, served: ServedAgent, policy: Policy, adapter: Adapter, instruction: str) -> None:
        self.adapter, self.instruction, self.arm = adapter, instruction, Arm(adapter.client)
        self._served, self._policy, self._agent = served, policy, served.open()
        pacing = Pacing(lockstep=True, lockstep_actions=served.actions or adapter.client.executed)
        self._rules = Rules(contract=policy.contract, limits=Limits(), pacing=pacing, hints=served.hints)
        self.executed = self._rules.executed
        self._name, self._frame, self._steering = uuid.uuid4().hex[:12], 0, Steering()
        self._command: Command | str = ""
        """Or the reason that there is none."""
        self._log(f"began: {instruction}")

    @property
    def status(self) -> dict[str, Any]:
        """For the client, beside its actions."""
        command, decision = self._command, self._steering.decision
        return {
            "episode": self._name,
            "mode": "done" if self._steering.done else "waiting" if isinstance(command, str) else "moving",
            "text": command if isinstance(command, str) else command.subtask,
            "memory": () if decision is None else decision.memory,
        }

    def measure(self, read: Reader, ticks: int) -> None:
        """Take each state that the client sends, `ticks` after its last."""
        is_first = self.arm.start is None
        self.arm.measure(read)
        self._frame += 0 if is_first else ticks
        self._steering = self._steering.watching(self.arm.hand, self._frame, overruled=False)

    def plan(self, sent: Collection[str], read: Reader, noise: Array | None = None) -> Chunk | None:
        """The policy's next chunk, or None if the arm is to stay. Once the task is done, no image is read."""
        if self._steering.done:
            return None
        observation, now_s = self.adapter.observation(sent, read), self._frame * self._rules.period_s
        self._consult(observation, now_s)
        last, command = self._command, for_policy(self._steering.in_force(now_s, self._rules), self._rules)
        self._command = command
        if isinstance(command, Command):
            return self._policy.predict(observation, self._rules.contract.orient(command), noise)
        if command != last:
            self._log(f"holds the arm from step {self._frame}: {command}")
        return None

    def actions(self, planned: Array | None, read: Reader, steps: int) -> Array:
        """The policy's actions in the client's form, or without any, `steps` that keep the arm where it is."""
        if planned is None:
            return self.arm.hold(self.adapter.client.steps or steps)
        return self.arm.move(self.adapter.actions(planned, read))

    def _consult(self, observation: Observation, now_s: float) -> None:
        contract, rise_m = self._rules.contract, self._steering.carry.grip.rise_m
        image = observation.images[contract.cameras[0]]
        upright = np.ascontiguousarray(image[:, ::-1] if contract.mirrored else image)
        view = AgentView(self._name, self._frame, self.instruction, upright, self.arm.hand, rise_m=rise_m)
        for _ in range(LOCKSTEP_ATTEMPTS):
            asked = self._steering.ask(view.episode, view.frame, now_s)
            try:
                self._steering, failure = asked.receive(self._agent.decide(view), view.episode, now_s)
            except TwoamError as error:
                failure = str(error)
            if failure is None:
                return
        # Holding the arm instead would pass a broken Agent off as a low score.
        self._log(f"failed: {failure}")
        raise TwoamError(f"the Agent failed: {failure}")

    def _log(self, text: str) -> None:
        self._served.log(f"episode {self._name} {''.join(filter(str.isprintable, text))}")  # A client wrote part.
