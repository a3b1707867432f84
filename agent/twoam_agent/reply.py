"""The schema that replies are requested with, and the parser that does not count on it being enforced."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, get_args

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from twoam.messages import HINTS, Point
from twoam.steering import MAX_REPETITIONS
from twoam_agent import version_1
from twoam_agent.dialect import Coordinates
from twoam_agent.errors import BadReply
from twoam_agent.plan import MAX_STAGES, MAX_SUBTASK_CHARS, Kind, Plan, Selector, Sentence, Stage

POINTS = (*HINTS, "origin")

_THINKING_BEGINS = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]")
_THINKING_ENDS = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]")


class ProposedStage(msgspec.Struct, frozen=True):
    do: Kind
    say: Sentence
    at: Annotated[str, Meta(max_length=20)] | None = None
    which: tuple[Selector, ...] | None = None
    hidden: bool | None = None


class Reply(msgspec.Struct, frozen=True):
    """Null and a missing key both mean absent. Other keys are ignored."""

    plan: Annotated[tuple[ProposedStage | Sentence, ...], Meta(max_length=MAX_STAGES)] | None = None
    repeat: Annotated[int, Meta(ge=1, le=MAX_REPETITIONS)] | None = None
    ends_holding: bool | None = None
    seen: bool | None = None
    """Whether the picture shows the current stage's outcome."""
    held: bool | None = None
    replan: bool | None = None
    subtask: Sentence | None = None
    grasp: Point | None = None
    place: Point | None = None
    move: Point | None = None
    origin: Point | None = None
    done: bool | None = None

    @property
    def commands(self) -> bool:
        return bool(self.done or self.subtask or self.grasp or self.place or self.move)

    def proposal(self) -> Plan | None:
        """The plan, not yet checked."""
        stages = tuple(map(_stage, self.plan or ()))
        return Plan(stages, self.repeat or 1, bool(self.ends_holding)) if stages else None


def _stage(proposed: ProposedStage | str) -> Stage:
    if isinstance(proposed, str):
        return version_1.stage(proposed)
    at = proposed.at or None
    return Stage(proposed.do, _one_line(proposed.say), at, () if at else proposed.which or (), bool(proposed.hidden))


def schema(keys: Sequence[str], coordinates: Coordinates, selectors: bool = False) -> dict[str, Any]:
    """Written out, because generators emit `prefixItems` and `$ref`, which llama.cpp mishandles."""

    def optional(kind: dict[str, Any]) -> dict[str, Any]:
        return {"anyOf": [kind, {"type": "null"}]}

    def integer(low: int, high: int) -> dict[str, Any]:
        return {"type": "integer", "minimum": low, "maximum": high}

    def table(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    flag = {"type": "boolean"}
    sentence = {"type": "string", "maxLength": MAX_SUBTASK_CHARS}
    point = {"type": "array", "items": integer(0, max(coordinates.limits)), "minItems": 2, "maxItems": 2}
    stage = {
        "do": {"type": "string", "enum": [*get_args(Kind)]},
        "say": sentence,
        "at": optional({"type": "string", "maxLength": 20}),
        "hidden": flag,
    }
    if selectors:
        stage["which"] = {"type": "array", "items": {"type": "string", "enum": [*get_args(Selector)]}, "maxItems": 3}
    kinds = {
        "plan": optional({"type": "array", "items": table(stage), "maxItems": MAX_STAGES}),
        "repeat": integer(1, MAX_REPETITIONS),
        "subtask": optional(sentence),
        **dict.fromkeys(POINTS, optional(point)),
        **dict.fromkeys(("ends_holding", "seen", "held", "replan", "done"), flag),
    }
    return table({key: kinds[key] for key in keys})


def parse(text: str, keys: Sequence[str], coordinates: Coordinates) -> Reply:
    """The `keys` of the one JSON object in `text`, with its points in twoam's convention."""
    found = _only_object(text)
    try:
        reply = msgspec.convert({key: found.get(key) for key in keys}, Reply)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadReply(f"the reply does not fit the schema: {error}") from None
    points = {name: coordinates.read(name, pair) for name in POINTS if (pair := getattr(reply, name)) is not None}
    plan = tuple(filter(None, (_one_line(s) if isinstance(s, str) else s for s in reply.plan or ())))
    return replace(reply, plan=plan or None, subtask=_one_line(reply.subtask or "") or None, **points)


def _only_object(text: str) -> dict[str, Any]:
    answer = _THINKING_ENDS.split(text)[-1]  # Some chat templates supply the opening tag themselves.
    if _THINKING_BEGINS.search(answer):
        raise BadReply("the reply ends before its thinking does")
    opening, decoder = re.compile(r'\{\s*("|$)'), json.JSONDecoder()
    found, end = None, 0
    while match := opening.search(answer, end):
        try:
            value, end = decoder.raw_decode(answer, match.start())
        except (ValueError, RecursionError):
            raise BadReply("the reply's JSON is cut short or malformed") from None
        if found not in (None, value):
            raise BadReply("the reply holds two different answers")
        found = value
    if found is None:
        raise BadReply("the reply holds no JSON object" if answer.strip() else "the reply is empty")
    return found


def _one_line(text: str) -> str:
    """A line break would let a subtask pose as a hint in the policy's prompt, and an escape could drive a terminal."""
    line = " ".join(text.split())
    if not line.isprintable():
        raise BadReply("the reply's text holds characters that cannot be printed")
    return line
