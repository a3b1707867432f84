"""Which command is in force, and when the Agent's next round is due."""

from msgspec.structs import replace

from twoam.messages import Command, Message
from twoam.steering import Count, Decision
from twoam_runtime.control.rules import Rules

_ROUNDING_S = 1e-6


class Round(Message, frozen=True):
    episode: str
    frame: int
    asked_s: float
    outdated: bool = False
    """The operator has corrected the count since, so the answer is not used."""


class Steering(Message, frozen=True):
    decision: Decision | None = None
    source_s: float = 0.0
    """When the decision's frame was sent. Lifetimes run from here."""
    pending: Round | None = None
    count: Count | None = None
    corrected_count: int | None = None
    """Until the Agent has answered a round that carried it."""

    @property
    def done(self) -> bool:
        return self.decision is not None and self.decision.done

    def forgotten(self) -> "Steering":
        """Without the Agent's command. The count stays."""
        return replace(self, decision=None, source_s=0.0)

    def for_next_episode(self) -> "Steering":
        return Steering(pending=self.pending)

    def corrected(self, done: int) -> "Steering":
        """What the Agent decided on a wrong count is void, be it `done`."""
        if self.count is None:
            return self
        count = replace(self.count, done=min(done, self.count.total))
        pending = self.pending and replace(self.pending, outdated=True)
        return Steering(pending=pending, count=count, corrected_count=count.done)

    def receive(self, decision: Decision, episode: str) -> tuple["Steering", str | None]:
        """Take the answer to the pending round, or say what is wrong with it."""
        asked, settled = self.pending, replace(self, pending=None)
        if asked is None or (decision.episode, decision.frame) != (asked.episode, asked.frame):
            return settled, "dropped a decision about another episode or frame than the Agent was shown"
        if asked.episode != episode or asked.outdated:
            return settled, None
        return Steering(decision, asked.asked_s, count=decision.count), None

    def in_force(self, now_s: float, rules: Rules) -> Command | str:
        """The Agent's command, or the reason that there is none."""
        decision, age_s = self.decision, now_s - self.source_s
        if not rules.has_agent:
            return "waiting for the operator's command"
        if self.done:
            return "the Agent says that the task is done"
        if decision is None or decision.command is None:
            return "waiting for the Agent's command"
        command = decision.command
        if command.move is not None and age_s > decision.move_ttl_s:
            if command.subtask is None and command.points.keys() == {"move"}:
                return "the Agent's command expired"
            command = replace(command, move=None)
        return "the Agent's command expired" if age_s > min(decision.ttl_s, rules.limits.command_age_s) else command

    def is_due(self, now_s: float, chunk_is_due: bool, rules: Rules) -> bool:
        if self.pending is not None or self.done or not rules.has_agent:
            return False
        if self.decision is None:
            return True
        age_s = now_s - self.source_s + _ROUNDING_S
        if not rules.pacing.lockstep:
            return age_s >= rules.pacing.agent_period_s
        # A round that gives the policy nothing to do still lasts as long as a chunk.
        ticks = 1 if chunk_is_due else rules.executed
        return age_s >= ticks * rules.period_s


def for_policy(command: Command | str, rules: Rules) -> Command | str:
    """`command` without the points, if this run or this policy goes without them."""
    if isinstance(command, str) or not command.points or (rules.hints and rules.contract.takes_hints):
        return command
    return Command(command.subtask) if command.subtask else "the command has only points, and this run takes language"
