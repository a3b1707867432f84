"""The answer in a chat completion, wherever a server puts it."""

from typing import Any, NamedTuple

import msgspec

from twoam_agent.errors import BadReply, Busy, CutShort, Looping

LOOP_CHARS = 32
"""No reply ends in this much whitespace by choice."""


class Completion(NamedTuple):
    text: str
    prompt_tokens: int
    """As the server counted them, or 0."""


class _Part(msgspec.Struct):
    type: str = "text"
    text: str | None = None


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    """Mistral's reasoning models give a list, in which thinking and text take turns."""
    reasoning_content: Any = None
    """llama.cpp's, LM Studio's and older vLLM's name."""
    reasoning: Any = None
    """Ollama's and newer vLLM's."""
    refusal: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.text or "" for part in self.content if part.type == "text")
        return self.content or ""

    @property
    def misplaced_answer(self) -> str:
        """A grammar keeps a model from ending its thinking, so the server files the whole answer under reasoning."""
        thinking = self.reasoning_content or self.reasoning
        # JSON in the middle of a thought is only a draft.
        return thinking if isinstance(thinking, str) and thinking.rstrip().rstrip("`").rstrip().endswith("}") else ""


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None


class Response(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    """LM Studio sends some with status 200."""

    @classmethod
    def read(cls, body: str) -> "Response":
        """Empty for a body of any other kind."""
        try:
            return msgspec.json.decode(body, type=cls)
        except (msgspec.DecodeError, RecursionError):
            return cls()

    def completion(self) -> Completion | None:
        if not self.choices:
            return None
        message, ending = self.choices[0].message or _Message(), self.choices[0].finish_reason or ""
        text, prompt_tokens = message.text, (self.usage and self.usage.prompt_tokens) or 0
        if message.refusal or ending.startswith("content_filter"):
            raise BadReply(f"the model declined to answer: {excerpt(message.refusal or ending)}")
        if ending in ("error", "abort"):
            raise Busy(f"the server gave up on its reply ({ending})")
        if len(text) - len(text.rstrip()) >= LOOP_CHARS:
            if not text.rstrip().endswith("}"):
                raise Looping("the reply runs into endless whitespace")
        elif ending in ("length", "model_length"):
            raise CutShort("the reply was cut short")
        return Completion(text if text.strip() else message.misplaced_answer, prompt_tokens)


def excerpt(text: str) -> str:
    """The start of a server's words, safe to print."""
    return "".join(letter for letter in " ".join(text.split())[:300] if letter.isprintable())
