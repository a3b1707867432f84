"""The VLM Agent: each round reads one view, settles the ledger, and gives one command."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from twoam.config import convert
from twoam.errors import InputError, TwoamError
from twoam.grip import Grip
from twoam.images import fitted, jpeg
from twoam.messages import HINTS, Command
from twoam.steering import AgentView
from twoam_agent import prompt
from twoam_agent.agent import LedgerAgent
from twoam_agent.budget import Budget
from twoam_agent.client import VlmClient
from twoam_agent.dialect import Coordinates, usual_dialect
from twoam_agent.errors import BadReply, Busy, CutShort, TooLong
from twoam_agent.ledger import Ledger
from twoam_agent.memory import Memory
from twoam_agent.options import VlmOptions
from twoam_agent.pictures import close_up, grounding_side
from twoam_agent.places import NEAR, SIGHTINGS, STANDS_WITHIN
from twoam_agent.plan import TAKING, origin_of
from twoam_agent.reply import Reply, parse, schema
from twoam_agent.round import Observer, Reading, Round
from twoam_agent.spotter import Looking, Spotter, beyond

ATTEMPTS = 3
BUSY_WAIT_S = 0.25
LEAD = 2
"""A reading is confirmed when it leads its opposite by this many."""
CLOSE_UPS = (0.6, 0.8, 0.5, 0.7, 0.9)
"""Each further look gets another crop and size. The same prompt would only get the same mistake again."""
KEYFRAME_SIDE = 336
_PLAN_KEYS = ("plan", "repeat", "ends_holding")

_log = logging.getLogger(__name__)


def open_agent(options: Mapping[str, Any]) -> "VlmAgent":
    return VlmAgent(convert(dict(options), VlmOptions, "the VLM Agent's options"))


class VlmAgent(LedgerAgent):
    def __init__(self, options: VlmOptions, eyes: Looking | None = None, caveat: str | None = None) -> None:
        """With `eyes`, they do the rounds of any plan that they can follow."""
        super().__init__(options, caveat)
        self.options, self.eyes = options, eyes
        self.client = VlmClient(options)
        self.budget = Budget(options.context_tokens, options.reply_tokens)

    def _round(self, view: AgentView, memory: Memory) -> tuple[Command | None, Memory]:
        conversation = _Conversation(self, view, memory)
        return conversation.run(), conversation.memory


class _Conversation:
    """The requests about one view. It is the round's observer."""

    steady_ticks, needs_point = 0, False

    def __init__(self, agent: VlmAgent, view: AgentView, memory: Memory) -> None:
        self._agent, self._options, self._view, self.memory = agent, agent.options, view, memory
        self.points = self._options.hints
        self._side = self._options.image_side or grounding_side(view.image)
        dialect = self._options.dialect or usual_dialect(self._options.model)
        self._coordinates = Coordinates(dialect, fitted(view.image, self._side))
        self._command_keys = ("subtask", *(HINTS if self.points else ()), "done")
        self._words: Sequence[str] = () if agent.eyes is None else agent.eyes.words

    def run(self) -> Command | None:
        ledger = self.memory.ledger
        command = self._without_plan() if ledger is None else self._follow(ledger, Round.run)
        if self.memory.opening is None:
            self.memory = replace(self.memory, opening=self._keyframe())
        if command is not None and command.subtask not in (None, self.memory.subtask):
            self.memory = replace(self.memory, subtask=command.subtask).noting(f"Commanded: {command.subtask}")
        return command

    def read(self, ledger: Ledger) -> tuple[Ledger, Reading]:
        def check(reply: Reply) -> None:
            if reply.seen is None and not reply.commands:
                raise BadReply("the reply holds no command and no answer")

        self.memory = replace(self.memory, ledger=ledger)
        keys = ("seen", *["held"] * ledger.carries, *self._command_keys)
        keys += ("origin",) * (self.points and ledger.lacks_origin) + ("replan",) * (self._options.plan is None)
        reply = self._ask(keys, prompt.question(ledger, keys), check=check)
        ledger = self._sighted(ledger, reply)
        if ledger.places.is_disputed(ledger.plan.target(ledger.index)) and ledger.hand.released:
            # Following the newer of two points would send the arm to the wrong object half of the time.
            keys = tuple(key for key in keys if key in ("grasp", "place", "origin"))
            ledger = self._sighted(ledger, self._ask(keys, prompt.question(ledger, keys)))
        return ledger, _reading(reply)

    def confirm(self, ledger: Ledger | None, key: str, first: bool | None) -> bool | None:
        """Look again until one answer leads. None when the looks run out, and the next round decides."""
        lead = {True: 1, False: -1, None: 0}[first]
        centre = ledger.point if ledger is not None and key == "seen" else None
        for fraction in CLOSE_UPS:
            picture = jpeg(close_up(self._view.image, centre, fraction), round(self._side * fraction))
            reply = self._ask((key,), prompt.question(ledger, (key,)), picture)
            lead += {True: 1, False: -1, None: 0}[getattr(reply, key)]
            if abs(lead) >= LEAD:
                return lead > 0
        return None

    def _follow(self, ledger: Ledger, play: Callable[[Round], Command | None]) -> Command | None:
        revise = self._revised if self._options.plan is None else None  # The user's own plan is the user's to change.
        round_ = Round(self._view, ledger, self._observer(ledger), self._options, revise)
        command = play(round_)
        self.memory = replace(self.memory, ledger=round_.ledger)
        for note in round_.notes:
            self.memory = self.memory.noting(note.text, self._keyframe() if note.pictured else None)
        return command

    def _observer(self, ledger: Ledger) -> Observer:
        eyes = self._agent.eyes
        return self if eyes is None or beyond(eyes, ledger.plan) else Spotter(eyes, self._view, self._options.lift_m)

    def _without_plan(self) -> Command | None:
        """Ask for a plan along with the command. A VLM that never gives one steers directly, as in the paper."""
        view = self._view
        hand = Grip().after(view.state, view.frame, view.rise_m)
        if self.memory.gripping and hand.released:
            releases = self.memory.releases + 1
            self.memory = replace(self.memory, releases=releases).noting(f"Let go, time {releases}:", self._keyframe())
        self.memory = replace(self.memory, gripping=not hand.released)

        def check(reply: Reply) -> None:
            if plan := reply.proposal():
                plan.check(holding=self.memory.gripping and plan.stages[0].do not in TAKING)
            elif not reply.commands:
                raise BadReply("the reply holds no command")

        # A plan made after work has been done would count that work again.
        if self._options.ledger and self.memory.releases == 0:
            keys = (*_PLAN_KEYS, *self._command_keys, *["origin"] * self.points)
            reply = self._ask(keys, prompt.planning(keys, self._words), check=check)
        else:
            reply = self._ask(self._command_keys, prompt.question(None, self._command_keys), check=check)
        if plan := reply.proposal():
            ledger = Ledger(plan.folded(), hand=hand)
            if self._observer(ledger) is not self:
                return self._follow(ledger, Round.begin)
            return self._follow(self._sighted(ledger, reply), lambda round_: round_.steer(_reading(reply)))
        if not reply.done:
            return Command(reply.subtask, reply.grasp, reply.place, reply.move)
        self.memory = replace(self.memory, done=not self._options.confirm or bool(self.confirm(None, "done", True)))
        return None

    def _revised(self, ledger: Ledger, trouble: str) -> Ledger | None:
        def revision(reply: Reply) -> Ledger | None:
            plan = reply.proposal()
            if plan is None or ledger.plan in (plan, plan.folded()):
                return None
            plan.check()
            if plan.lacks_an_ending:
                raise BadReply("the plan ends with the gripper full")
            if self._observer(ledger) is not self and self._observer(Ledger(plan)) is self:
                raise BadReply("the plan must keep to picks and places, in the words that were given")
            return ledger.revised(plan)

        self.memory = replace(self.memory, ledger=ledger)
        try:
            asked = prompt.planning(_PLAN_KEYS, self._words, ledger, trouble)
            return revision(self._ask(_PLAN_KEYS, asked, check=revision))
        except TwoamError as error:  # The operator is then asked, which is better than failing round after round.
            _log.warning("twoam-agent: the plan stays as it is: %s", error)
            return None

    def _sighted(self, ledger: Ledger, reply: Reply) -> Ledger:
        """A point that memory supplies is not the VLM's to change: it cannot tell two like objects apart."""
        plan, stage, places, keep = ledger.plan, ledger.stage, ledger.places, SIGHTINGS if self._options.confirm else 1
        placer, grasp = plan.placer(ledger.index), reply.grasp
        if stage.do != "other" and placer is not None and plan.stages[placer].at is None:
            places = places.sighted(ledger.destination, reply.place, keep)
        point = ledger.point
        # Where an object is while it is carried says nothing about where to pick it up.
        if stage.do not in TAKING or grasp is None or not (ledger.hand.released or point is None):
            return replace(ledger, places=places)
        may_have_moved = stage.at is None or ledger.regrasping or ledger.hand.tightened
        if may_have_moved or point is None or math.dist(grasp, point) <= NEAR:
            places = places.sighted(ledger.object, grasp, keep)
        point = places.point(ledger.object)
        if ledger.lacks_origin and reply.origin and point and math.dist(reply.origin, point) <= STANDS_WITHIN:
            places = places.sighted(origin_of(ledger.index), reply.origin, keep)
            places = places.standing(ledger.object, places.point(origin_of(ledger.index)) or reply.origin)
        return replace(ledger, places=places)

    def _ask(
        self,
        keys: tuple[str, ...],
        question: str,
        picture: bytes | None = None,
        check: Callable[[Reply], object] = lambda _: None,
    ) -> Reply:
        picture = picture or jpeg(self._view.image, self._side)
        refusal: list[prompt.Part] = []
        for attempt in range(1, ATTEMPTS + 1):
            try:
                reply = parse(self._complete([picture, question, *refusal], keys), keys, self._coordinates)
                try:
                    check(reply)
                except InputError as error:
                    raise BadReply(f"{error}. Check each stage's do and at") from None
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
                form = schema(keys, self._coordinates, selectors=bool(self._words))
                completion = client.complete(prompt.messages(parts), form, reply_tokens)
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


def _reading(reply: Reply) -> Reading:
    return Reading(reply.seen, reply.held, reply.grasp, reply.place, reply.subtask, reply.move, reply.replan)
