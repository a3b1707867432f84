"""The Agents' settings, and the command-line form of the VLM's, which `twoam-agent` and `twoam-eval` share."""

from collections.abc import Callable
from typing import Annotated, Any

import click
import msgspec
from msgspec import Meta

from twoam.cli import options
from twoam.config import Settings, convert
from twoam.errors import InputError
from twoam.grip import PICKED_UP_M
from twoam.messages import MAX_IMAGE_SIDE
from twoam.steering import MAX_TTL_S
from twoam_agent.plan import Metres, Ticks

DIALECTS = ("qwen", "gemini", "pixels")
Lifetime = Annotated[float, Meta(gt=0, le=MAX_TTL_S)]
_OWN_FIELDS = {
    "model": "Use --model",
    "max_tokens": "Use --reply-tokens",
    "max_completion_tokens": "Use --reply-tokens",
    "messages": "Use --instruction",
    "stream": "Leave it out",
}


class LedgerOptions(Settings, frozen=True, kw_only=True):
    instruction: str | None = None
    """Replaces the runtime's."""
    first_task: str | None = None
    """What the runtime will send first. It is only checked, so that the operator can set another."""
    plan: str | None = None
    """A TOML file."""
    hints: bool = True
    confirm: bool = True
    memory: str | None = None
    """A folder. With none, memory ends with the process."""
    ttl_s: Lifetime | None = None
    """None follows the Agent's speed."""
    move_ttl_s: Lifetime = 2.0
    lift_m: Metres = PICKED_UP_M
    retries: Annotated[int, Meta(ge=0, le=100)] = 3
    """Of one stage, before the operator is asked."""
    patience_ticks: Ticks = 480
    """How long one stage may take, before the operator is asked."""


class VlmOptions(LedgerOptions, frozen=True, kw_only=True):
    url: str = "http://127.0.0.1:8000/v1"
    model: str = "Qwen/Qwen3-VL-4B-Instruct"
    dialect: str | None = None
    """None is the usual one for the model."""
    ledger: bool = True
    """Without it the VLM steers and counts by itself, as in the paper."""
    image_side: Annotated[int, Meta(ge=64, le=MAX_IMAGE_SIDE)] | None = None
    """None is enough for pointing, whatever the camera's shape."""
    context_tokens: Annotated[int, Meta(ge=1024)] = 4096
    reply_tokens: Annotated[int, Meta(ge=64)] | None = None
    """None grows for a model that thinks."""
    extra: dict[str, Any] = msgspec.field(default_factory=dict)
    """Further fields of each request. None leaves a field out."""
    timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 30.0

    def __post_init__(self) -> None:
        if self.dialect not in (None, *DIALECTS):
            raise InputError(f"no dialect is called `{self.dialect}`. Choose from: {', '.join(DIALECTS)}")
        if self.plan is not None and not self.ledger:
            raise InputError("a plan needs the ledger. Leave out --plan or --no-ledger")
        if own := [field for field in _OWN_FIELDS if field in self.extra]:
            raise InputError(f"the Agent sets `{own[0]}` itself. {_OWN_FIELDS[own[0]]}")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise click.BadParameter(f'{error}. Write a JSON object, such as \'{{"reasoning_effort": "low"}}\'') from None


_FLAGS: dict[str, tuple[str, str, Callable[[str], object], str]] = {
    "url": ("--vlm", "URL", str, "an OpenAI-compatible server; its key is read from TWOAM_VLM_KEY"),
    "model": ("--model", "NAME", str, "the model's name on that server"),
    "dialect": ("--dialect", "|".join(DIALECTS), str.lower, "how the model writes a point (default: by its name)"),
    "image_side": ("--image-side", "PX", int, "the picture's longer side (default: for 1,024 Qwen3-VL tokens)"),
    "context_tokens": ("--context-tokens", "N", int, "the budget for a prompt and its reply"),
    "reply_tokens": ("--reply-tokens", "N", int, "the longest reply (default: what the model turns out to need)"),
    "extra": ("--vlm-extra", "JSON", _json_object, "further fields for each request"),
    "timeout_s": ("--vlm-timeout", "S", float, "the wait for one reply"),
    "ttl_s": ("--ttl", "S", float, "how long after its frame a command lasts (default: by the VLM's speed)"),
    "move_ttl_s": ("--move-ttl", "S", float, "how long after its frame a move hint lasts"),
    "lift_m": ("--lift", "M", float, "how far the gripper must rise for a pick to count"),
}


def _help(key: str, text: str) -> str:
    default = getattr(VlmOptions(), key)
    return f"{text} (default: {default})" if default else text


vlm_options = options(
    *(
        click.option(flag, key, type=kind, metavar=metavar, help=_help(key, text))
        for key, (flag, metavar, kind, text) in _FLAGS.items()
    ),
    click.option("--no-ledger", is_flag=True, help="let the VLM steer and count by itself, as in the paper"),
    click.option("--no-confirm", is_flag=True, help="believe every VLM reading, to measure what confirmation is worth"),
)
"""For a command that hands their values to `given_vlm_options`."""


def given_vlm_options(no_confirm: bool, no_ledger: bool, **values: Any) -> dict[str, Any]:
    """The options that were given, for `open_agent`."""
    given = {key: values[key] for key in _FLAGS if values[key] is not None}
    for key in given:  # One at a time, so that a mistake is reported under its flag.
        convert({key: given[key]}, VlmOptions, _FLAGS[key][0])
    return given | ({"confirm": False} if no_confirm else {}) | ({"ledger": False} if no_ledger else {})
