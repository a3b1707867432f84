"""Which command is in force, and when the Agent's next round is due."""

from msgspec.structs import replace

from twoam.grip import Carry
from twoam.messages import Array, Command, Message
from twoam.steering import SLACK_S, Correction, Count, Decision
from twoam_runtime.control.rules import Rules

MAX_QUEUED_ROUNDS = 32
_ROUNDING_S = 1e-6
_VERSION_1_TTL_S = 5.0
_EXPIRED = "the Agent's command expired"


class Round(Message, frozen=True):
    episode: str
    frame: int
    asked_s: float
    correction: Correction | None = None
    outdated: bool = False
    """The arm has been stopped or handed back since the frame, so the scene may be another."""
    queued: int = 0
    """How many earlier rounds it may wait behind. They keep the Agent's memory, and their answers are not used."""


class Steering(Message, frozen=True):
    decision: Decision | None = None
    source_s: float = 0.0
    """When the decision's frame was sent."""
    received_s: float = 0.0
    outdated: bool = False
    """As for a round. The decision's command is void, and the rest of it stands."""
    pending: Round | None = None
    count: Count | None = None
    correction: Correction | None = None
    """Until the Agent has answered a round that carried it."""
    overruled: bool = False
    carry: Carry = Carry()
    must_show: bool = False
    """The operator has just lifted or released something. A slow Agent's own rounds could miss both."""
    answered: int | None = None

    @property
    def done(self) -> bool:
        return self.decision is not None and self.decision.done

    @property
    def question(self) -> str | None:
        """What the Agent asks of the operator, until that is answered."""
        decision = self.decision
        return None if decision is None or decision.frame == self.answered else decision.question

    def resumed(self) -> "Steering":
        return self if self.decision is None or self.question is None else replace(self, answered=self.decision.frame)

    def forgotten(self) -> "Steering":
        """Without the Agent's command. The count stays."""
        return replace(self, decision=None)

    def for_next_episode(self) -> "Steering":
        return Steering(pending=self.pending)

    def corrected(self, done: int, tick: int) -> "Steering":
        """What the Agent decided on a wrong count is void, be it `done`."""
        if self.count is None:
            return self
        count = replace(self.count, done=min(done, self.count.total))
        return replace(self.forgotten(), count=count, correction=Correction(count.done, tick))

    def watching(self, hand: Array | None, tick: int, overruled: bool) -> "Steering":
        """Called on every tick. `hand` is None while the arm is stopped."""
        carry = self.carry if hand is None else self.carry.after(hand, tick)
        shown_lifted = self.overruled and self.carry.lifted  # An operator may take over in the middle of a move.
        must_show = self.must_show or (overruled and carry.lifted != shown_lifted)
        steering = replace(self, overruled=overruled, carry=carry, must_show=must_show)
        if hand is None or (self.overruled and not overruled):
            return replace(steering, outdated=True, pending=self.pending and replace(self.pending, outdated=True))
        return steering

    def ask(self, episode: str, tick: int, now_s: float) -> "Steering":
        queued = 0 if self.pending is None else self.pending.queued + 1
        return replace(self, pending=Round(episode, tick, now_s, self.correction, queued=queued), must_show=False)

    def receive(self, decision: Decision, episode: str, now_s: float) -> tuple["Steering", str | None]:
        """Take the answer to the pending round, or say what is wrong with it."""
        asked, settled = self.pending, replace(self, pending=None)
        if asked is None or (decision.episode, decision.frame) != (asked.episode, asked.frame):
            return settled, "dropped a decision about another episode or frame than the Agent was shown"
        if asked.episode != episode or self.correction not in (None, asked.correction):
            return settled, None
        times = {"source_s": asked.asked_s, "received_s": now_s, "outdated": asked.outdated}
        return replace(settled, decision=decision, count=decision.count, correction=None, **times), None

    def in_force(self, now_s: float, rules: Rules) -> Command | str:
        """The Agent's command, or the reason that there is none."""
        decision, age_s = self.decision, now_s - self.source_s
        if not rules.has_agent:
            return "waiting for the operator's command"
        if self.done:
            return "the Agent says that the task is done"
        if self.question is not None:
            return f"the Agent needs help: {self.question}"
        if decision is None or decision.command is None or self.outdated:
            return "waiting for the Agent's command"
        command = decision.command
        if command.move is not None and age_s > decision.move_ttl_s:
            if command.subtask is None and command.points.keys() == {"move"}:
                return _EXPIRED
            command = replace(command, move=None)
        lifetime_s = self._lifetime_s(decision, rules)
        if age_s <= lifetime_s:
            return command
        if rules.version > 1 and self.received_s - self.source_s > lifetime_s:
            return f"{_EXPIRED} on its way: a round takes over {lifetime_s:g} s (ttl_s, or limits.command_age_s)"
        return _EXPIRED

    def _lifetime_s(self, decision: Decision, rules: Rules) -> float:
        """From the decision's frame."""
        limits, round_s = rules.limits, self.received_s - self.source_s
        if rules.version == 1:
            return min(decision.ttl_s or _VERSION_1_TTL_S, limits.command_age_s)
        # The next answer is expected to take as long as this one did.
        return min(decision.ttl_s or 2 * round_s + SLACK_S, round_s + limits.agent_silence_s, limits.command_age_s)

    def is_due(self, now_s: float, chunk_is_due: bool, rules: Rules) -> bool:
        if self.done or not rules.has_agent:
            return False
        if self.pending is not None:
            return self.must_show and self.pending.queued < MAX_QUEUED_ROUNDS
        if self.decision is None or self.outdated or self.must_show:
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
