"""What both Agents do around a round: recall the episode, take the operator's word, store it, and answer."""

from abc import ABC, abstractmethod
from pathlib import Path

from msgspec.structs import replace

from twoam.errors import InputError
from twoam.grip import Grip
from twoam.messages import Command, check_text
from twoam.steering import AgentView, Decision
from twoam_agent.ledger import Ledger
from twoam_agent.memory import Memory, Store
from twoam_agent.options import LedgerOptions
from twoam_agent.plan import Plan
from twoam_agent.plan_file import read_plan


class LedgerAgent(ABC):
    def __init__(self, options: LedgerOptions, caveat: str | None = None) -> None:
        if options.instruction is not None:
            check_text("--instruction", options.instruction)
        self._options, self._caveats = options, () if caveat is None else (caveat,)
        self._plan: Plan | None = None
        self._task: str | None = None
        if options.plan is not None:
            self._plan, self._task = read_plan(Path(options.plan).expanduser())
        self._store = None if options.memory is None else Store(Path(options.memory))
        self._memory: Memory | None = None

    def decide(self, view: AgentView) -> Decision:
        stored = self._recall(view)
        memory, command = self._with_given_plan(stored.corrected(view), view), None
        if not memory.done:
            # The round works on a copy, so a failure at any point leaves memory as it was.
            command, memory = self._round(view, memory)
        ledger = memory.ledger
        if ledger is not None:
            memory = replace(memory, done=ledger.finished and ledger.question is None)
        if self._store is not None and memory != stored:
            self._store.save(memory)
        self._memory = memory
        return Decision(
            view.episode,
            view.frame,
            command,
            memory.done,
            self._options.ttl_s,
            self._options.move_ttl_s,
            memory=(*memory.lines(), *self._caveats),
            count=None if ledger is None else ledger.count,
            question=None if ledger is None or ledger.question is None else ledger.question.text,
        )

    @abstractmethod
    def _round(self, view: AgentView, memory: Memory) -> tuple[Command | None, Memory]: ...

    def _given_plan(self, instruction: str) -> Plan | None:
        return self._plan

    def _with_given_plan(self, memory: Memory, view: AgentView) -> Memory:
        """The user's file is read again when the operator resumes, so that mending it loses no count."""
        ledger, path = memory.ledger, self._options.plan
        if ledger is None:
            plan = self._given_plan(memory.instruction)
            hand = Grip().after(view.state, view.frame)
            return memory if plan is None else replace(memory, ledger=Ledger(plan, hand=hand))
        if path is None or ledger.question is None or not view.answers(ledger.question.frame):
            return memory
        try:
            self._plan = read_plan(Path(path).expanduser())[0]
            return memory if self._plan == ledger.plan else replace(memory, ledger=ledger.revised(self._plan))
        except InputError as error:
            return replace(memory, ledger=ledger.at(view).asking(f"{error}. Mend the plan, and resume"))

    def _recall(self, view: AgentView) -> Memory:
        instruction = (self._options.instruction or view.instruction).strip() or self._task
        if not instruction and self._plan is not None:
            instruction = ", then ".join(stage.say for stage in self._plan.stages)
        if not instruction:
            raise InputError("the Agent has no task. Give it --instruction or --plan")
        memory = self._memory
        if self._store is not None and (memory is None or memory.episode != view.episode):
            memory = self._store.load(view.episode)
        if memory is not None and (memory.episode, memory.instruction) == (view.episode, instruction):
            return memory
        return Memory(episode=view.episode, instruction=instruction)
