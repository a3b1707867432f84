"""The schema that replies are requested with, and the parser that does not count on it being enforced."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from twoam.messages import HINTS, Point
from twoam.steering import MAX_REPETITIONS
from twoam_agent.dialect import Coordinates
from twoam_agent.errors import BadReply

MAX_SUBTASK_CHARS = 200
MAX_STAGES = 24

_THINKING_BEGINS = re.compile(r"<(?:think|thinking|thought)>|\[THINK\]")
_THINKING_ENDS = re.compile(r"</(?:think|thinking|thought)>|\[/THINK\]")

Sentence = Annotated[str, Meta(max_length=MAX_SUBTASK_CHARS)]


class Reply(msgspec.Struct, frozen=True):
    """Null and a missing key both mean absent. Other keys are ignored."""

    plan: Annotated[tuple[Sentence, ...], Meta(max_length=MAX_STAGES)] | None = None
    repeat: Annotated[int, Meta(ge=1, le=MAX_REPETITIONS)] | None = None
    seen: bool | None = None
    """Whether the picture shows the current stage's outcome."""
    subtask: Sentence | None = None
    grasp: Point | None = None
    place: Point | None = None
    move: Point | None = None
    done: bool | None = None


def schema(keys: Sequence[str], coordinates: Coordinates) -> dict[str, Any]:
    """Written out, because generators emit `prefixItems` and `$ref`, which llama.cpp mishandles."""

    def optional(kind: dict[str, Any]) -> dict[str, Any]:
        return {"anyOf": [kind, {"type": "null"}]}

    def integer(low: int, high: int) -> dict[str, Any]:
        return {"type": "integer", "minimum": low, "maximum": high}

    sentence = {"type": "string", "maxLength": MAX_SUBTASK_CHARS}
    point = {"type": "array", "items": integer(0, max(coordinates.limits)), "minItems": 2, "maxItems": 2}
    kinds = {
        "plan": optional({"type": "array", "items": sentence, "maxItems": MAX_STAGES}),
        "repeat": integer(1, MAX_REPETITIONS),
        "seen": {"type": "boolean"},
        "subtask": optional(sentence),
        **dict.fromkeys(HINTS, optional(point)),
        "done": {"type": "boolean"},
    }
    properties = {key: kinds[key] for key in keys}
    return {"type": "object", "properties": properties, "required": list(keys), "additionalProperties": False}


def parse(text: str, keys: Sequence[str], coordinates: Coordinates) -> Reply:
    """The `keys` of the one JSON object in `text`, with its points in twoam's convention."""
    found = _only_object(text)
    try:
        reply = msgspec.convert({key: found.get(key) for key in keys}, Reply)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise BadReply(f"the reply does not fit the schema: {error}") from None
    points = {name: coordinates.read(name, pair) for name in HINTS if (pair := getattr(reply, name)) is not None}
    plan = tuple(filter(None, map(_one_line, reply.plan or ())))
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
