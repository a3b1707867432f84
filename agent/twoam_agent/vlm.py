"""The VLM Agent: each round reads one view, settles the ledger, and gives one command."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from twoam.config import convert
from twoam.errors import InputError, TwoamError
from twoam.grip import Grip
from twoam.images import fitted, jpeg
from twoam.messages import HINTS, Command, Point, check_text
from twoam.steering import AgentView, Decision
from twoam_agent import prompt
from twoam_agent.budget import Budget
from twoam_agent.client import VlmClient
from twoam_agent.dialect import Coordinates, usual_dialect
from twoam_agent.errors import BadReply, Busy, CutShort, TooLong
from twoam_agent.ledger import MISSES_BEFORE_RETRY, SIGHTINGS, Ledger
from twoam_agent.memory import Memory, Store
from twoam_agent.options import VlmOptions
from twoam_agent.pictures import close_up, grounding_side
from twoam_agent.plan import Plan, kind_of
from twoam_agent.reply import Reply, parse, schema

ATTEMPTS = 3
BUSY_WAIT_S = 0.25
LEAD = 2
"""A reading is confirmed when it leads its opposite by this many."""
CLOSE_UPS = (0.6, 0.8, 0.5, 0.7, 0.9)
"""Each further look gets another crop and size. The same prompt would only get the same mistake again."""
KEYFRAME_SIDE = 336

_log = logging.getLogger(__name__)


def open_agent(options: Mapping[str, Any]) -> "VlmAgent":
    return VlmAgent(convert(dict(options), VlmOptions, "the VLM Agent's options"))


class VlmAgent:
    def __init__(self, options: VlmOptions) -> None:
        if options.instruction is not None:
            check_text("--instruction", options.instruction)
        self.options = options
        self.client = VlmClient(options)
        self.budget = Budget(options.context_tokens, options.reply_tokens)
        self._store = None if options.memory is None else Store(Path(options.memory))
        self._memory: Memory | None = None

    def decide(self, view: AgentView) -> Decision:
        stored = self._recall(view)
        memory, command = stored.corrected(view), None
        if not memory.done:
            # The round works on a copy, so a failure at any point leaves memory as it was.
            round_ = _Round(self, view, memory)
            command, memory = round_.run(), round_.memory
        if self._store is not None and memory != stored:
            self._store.save(memory)
        self._memory = memory
        ttl_s, move_ttl_s = self.options.ttl_s, self.options.move_ttl_s
        count = None if memory.ledger is None else memory.ledger.count
        return Decision(view.episode, view.frame, command, memory.done, ttl_s, move_ttl_s, memory.lines(), count)

    def _recall(self, view: AgentView) -> Memory:
        instruction = (self.options.instruction or view.instruction).strip()
        if not instruction:
            raise InputError("the Agent has no task. Give it --instruction")
        memory = self._memory
        if self._store is not None and (memory is None or memory.episode != view.episode):
            memory = self._store.load(view.episode)
        if memory is not None and (memory.episode, memory.instruction) == (view.episode, instruction):
            return memory
        return Memory(episode=view.episode, instruction=instruction)


class _Round:
    def __init__(self, agent: VlmAgent, view: AgentView, memory: Memory) -> None:
        self._agent, self._options, self._view, self.memory = agent, agent.options, view, memory
        self._side = self._options.image_side or grounding_side(view.image)
        dialect = self._options.dialect or usual_dialect(self._options.model)
        self._coordinates = Coordinates(dialect, fitted(view.image, self._side))
        self._picture = jpeg(view.image, self._side)
        self._command_keys = ("subtask", *(HINTS if self._options.hints else ()), "done")

    def run(self) -> Command | None:
        view, ledger = self._view, self.memory.ledger
        hand = (Grip() if ledger is None else ledger.hand).after(view.state, view.frame, view.rise_m)
        if ledger is not None:
            command = self._follow(*self._report(replace(ledger, hand=hand)))
        else:
            command = self._without_plan(hand)
        if self.memory.opening is None:
            self.memory = replace(self.memory, opening=self._keyframe())
        if command is not None and command.subtask not in (None, self.memory.subtask):
            self.memory = replace(self.memory, subtask=command.subtask).noting(f"Commanded: {command.subtask}")
        return command

    def _without_plan(self, hand: Grip) -> Command | None:
        """Ask for a plan along with the command. A VLM that never gives one steers directly, as in the paper."""
        if self.memory.gripping and hand.released:
            releases = self.memory.releases + 1
            self.memory = replace(self.memory, releases=releases).noting(f"Let go, time {releases}:", self._keyframe())
        self.memory = replace(self.memory, gripping=not hand.released)

        def check(reply: Reply) -> None:
            if reply.plan:
                holding = self.memory.gripping and kind_of(reply.plan[0]) != "pick"
                Plan(reply.plan, reply.repeat or 1).check(self.memory.instruction, holding)
            elif not (reply.done or reply.subtask or reply.grasp or reply.place or reply.move):
                raise BadReply("the reply holds no command")

        # A plan made after work has been done would count that work again.
        planning = ("plan", "repeat") if self.memory.releases == 0 else ()
        reply = self._ask((*planning, *self._command_keys), self._picture, check)
        if reply.plan:
            ledger = self._sighted(Ledger(Plan(reply.plan, reply.repeat or 1).folded(), hand=hand), reply)
            return self._steer(ledger, reply)
        if not reply.done:
            return Command(reply.subtask, reply.grasp, reply.place, reply.move)
        self.memory = replace(self.memory, done=bool(self._confirm("done", True, None)))
        return None

    def _report(self, ledger: Ledger) -> tuple[Ledger, Reply]:
        """Ask about the current stage."""

        def check(reply: Reply) -> None:
            if reply.seen is None and not (reply.done or reply.subtask or reply.grasp or reply.place or reply.move):
                raise BadReply("the reply holds no command and no answer")

        self.memory = replace(self.memory, ledger=ledger)
        reply = self._ask(("seen", *self._command_keys), self._picture, check)
        return self._sighted(ledger, reply), reply

    def _follow(self, before: Ledger, reply: Reply) -> Command | None:
        ledger = self._settle(before, reply.seen)
        if (ledger.passed, ledger.regrasping) == (before.passed, before.regrasping):
            return self._steer(ledger, reply)

        if ledger.regrasping:
            self.memory = self.memory.noting(f"Failed, to be tried again: {before.stage}", self._keyframe())
        else:
            keyframe = None if before.kind == "pick" else self._keyframe()
            self.memory = self.memory.noting(f"Done in repetition {before.repetitions + 1}: {before.stage}", keyframe)
        if ledger.finished:
            self.memory = replace(self.memory, ledger=ledger, done=True)
            return None
        # The next stage starts in this same round. Where its point is known already, that takes no request.
        if self._options.hints and ledger.point(ledger.index) is None:
            return self._steer(*self._report(ledger))
        return self._steer(ledger, Reply())

    def _settle(self, ledger: Ledger, seen: bool | None) -> Ledger:
        confirm, lift_m = self._options.confirm, self._options.lift_m
        if seen and not confirm:
            return ledger.reached()
        if not ledger.hinges_on(seen, lift_m):
            return ledger
        verdict = self._confirm("seen", seen, ledger.point(ledger.index))
        if verdict is False:
            return ledger.missed(MISSES_BEFORE_RETRY if confirm else 1)
        return ledger.reached() if verdict and ledger.possible(lift_m) else ledger

    def _confirm(self, key: str, first: bool | None, centre: Point | None) -> bool | None:
        """Look again until one answer leads. None when the looks run out, and the next round decides."""
        if not self._options.confirm:
            return first
        lead = {True: 1, False: -1, None: 0}[first]
        for fraction in CLOSE_UPS:
            picture = jpeg(close_up(self._view.image, centre, fraction), round(self._side * fraction))
            lead += {True: 1, False: -1, None: 0}[getattr(self._ask((key,), picture), key)]
            if abs(lead) >= LEAD:
                return lead > 0
        return None

    def _sighted(self, ledger: Ledger, reply: Reply) -> Ledger:
        return ledger.sighted(reply.grasp, reply.place, SIGHTINGS if self._options.confirm else 1)

    def _steer(self, ledger: Ledger, reply: Reply) -> Command:
        """The VLM may reword a stage and add a move hint, but only the ledger changes the stage."""
        self.memory = replace(self.memory, ledger=ledger)
        in_step = not reply.seen and kind_of(reply.subtask or ledger.stage) == ledger.kind
        subtask, move = (reply.subtask or ledger.stage, reply.move) if in_step else (ledger.stage, None)
        if ledger.kind == "pick":
            return Command(subtask, grasp=ledger.point(ledger.index), move=move)
        if ledger.kind == "place":
            return Command(subtask, place=ledger.point(ledger.index), move=move)
        return Command(subtask, reply.grasp, reply.place, move)

    def _ask(self, keys: tuple[str, ...], picture: bytes, check: Callable[[Reply], None] = lambda _: None) -> Reply:
        refusal: list[prompt.Part] = []
        for attempt in range(1, ATTEMPTS + 1):
            try:
                text = self._complete([picture, prompt.question(self.memory.ledger, keys), *refusal], keys)
                reply = parse(text, keys, self._coordinates)
                check(reply)
                return reply
            except BadReply as error:
                reason = str(error)
                if not isinstance(error, Busy):
                    refusal = [f"Reply {attempt} was refused: {reason[:300]}. Answer again."]
                elif attempt < ATTEMPTS:
                    time.sleep(BUSY_WAIT_S * attempt)
        raise TwoamError(f"no valid reply from the VLM in {ATTEMPTS} attempts. The last: {reason}")

    def _complete(self, ending: list[prompt.Part], keys: tuple[str, ...]) -> str:
        """The reply's text. The budget learns from each answer, and from each failure that is about length."""
        client, budget = self._agent.client, self._agent.budget
        while True:
            parts = self._within_budget(ending)
            reply_tokens = budget.reply_tokens(parts)
            try:
                completion = client.complete(prompt.messages(parts), schema(keys, self._coordinates), reply_tokens)
            except TooLong as error:
                if not budget.shrink(parts):
                    raise
                _log.warning("twoam-agent: prompts have fewer pictures from now on, because %s", error)
            except CutShort:
                budget.make_room()
                raise BadReply(
                    f"the reply was cut short at {reply_tokens} tokens. If the model thinks first, turn that off with "
                    "--vlm-extra, or raise --reply-tokens and --context-tokens"
                ) from None
            else:
                budget.counted(parts, completion.prompt_tokens)
                return completion.text

    def _within_budget(self, ending: list[prompt.Part]) -> list[prompt.Part]:
        """The prompt, with as much of the past as fits. Some servers cut a long prompt without a word."""
        budget, shown = self._agent.budget, self.memory
        system = prompt.system(shown.instruction, self._coordinates, self._options.hints)
        while True:
            parts = [system, *prompt.past(shown), prompt.standing(shown, self._coordinates), "Now:", *ending]
            if budget.fits(parts):
                return parts
            if shown.log:
                shown = self.memory = self.memory.halved()
            elif shown.opening is not None:
                shown = replace(shown, opening=None)
            else:
                raise TwoamError(
                    f"the prompt and reply need about {budget.needed(parts)} tokens, and --context-tokens is "
                    f"{budget.context_tokens}. Raise it along with the server's context, or lower --image-side"
                )

    def _keyframe(self) -> bytes:
        return jpeg(self._view.image, min(KEYFRAME_SIDE, self._side))
