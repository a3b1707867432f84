"""Commands to token ids. Training and serving share it."""

import math

import numpy as np
from tokenizers import Tokenizer

from twoam.errors import InputError
from twoam.messages import Array, Command
from twoam.spec import Spec

IMAGE_START, IMAGE_TOKEN, IMAGE_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_STATE_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


def command_text(command: Command) -> str:
    """One field a line, with absent ones left out: `pick up the bowl`, `grasp: (412, 655)`."""
    hints = [f"{name}: ({round(x)}, {round(y)})" for name, (x, y) in command.points.items()]
    return "\n".join(hints if command.subtask is None else [command.subtask, *hints])


def _bins(state: Array) -> str:
    return " ".join(map(str, np.digitize(state, _STATE_BIN_EDGES) - 1))


class PromptEncoder:
    """A prompt is `view_ids`, which never change, then the ids of one command."""

    def __init__(self, spec: Spec, tokenizer_json: str) -> None:
        self._spec = spec
        try:
            self._tokenizer = Tokenizer.from_str(tokenizer_json)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"the tokenizer cannot be read: {error}") from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        prompt, image_tokens = spec.prompt, math.prod(spec.prompt.view_grid)
        views = (IMAGE_START + IMAGE_TOKEN * image_tokens + IMAGE_END) * len(spec.views)
        self.view_ids = np.array(self._ids(prompt.head + views) if prompt.chat else [], int)
        self.is_image = self.view_ids == self._tokenizer.token_to_id(IMAGE_TOKEN)
        if prompt.chat and self.is_image.sum() != len(spec.views) * image_tokens:
            raise InputError(f"the tokenizer has no {IMAGE_TOKEN} token, so it is not Qwen3-VL's")
        self._head, self._tail = [] if prompt.chat else self._ids(prompt.head), self._ids(prompt.tail)
        if self._head and self._head != [self._tokenizer.token_to_id(prompt.head)]:
            raise InputError(f"the tokenizer has no {prompt.head} token, so it is not this model's")
        self.vocabulary = self._tokenizer.get_vocab_size()
        # From here on the text is a user's, and a marker such as <|im_end|> inside it stays text.
        self._tokenizer.encode_special_tokens = True

    def encode(self, command: Command, state: Array | None = None) -> list[int]:
        """The ids after the views, without padding. `state` is the normalised one, for models that read it as text."""
        prompt, text = self._spec.prompt, self._text(command)
        template = prompt.template
        if prompt.state_as_text and state is not None:
            text = f"{text} [STATE] {_bins(state)} [ACTION]"
        if prompt.state_bins and state is not None:
            template = template.replace("{state}", _bins(np.pad(state, (0, prompt.state_bins - len(state)))))
        ids = self._head + self._ids(template.replace("{instruction}", text)) + self._tail
        if len(ids) > (limit := max(prompt.buckets)):
            raise InputError(f"the command is too long: {len(ids)} tokens, and this model takes {limit}. Shorten it")
        return ids

    def bucket(self, length: int) -> int:
        return min(size for size in self._spec.prompt.buckets if size >= length)

    def _text(self, command: Command) -> str:
        contract, prompt = self._spec.contract, self._spec.prompt
        if command.points and not contract.takes_hints:
            remedy = "teach it hints with twoam-train" if prompt.chat else "declare their wording in its --embodiment"
            raise InputError(f"this checkpoint takes language only: drop the points, or {remedy}")
        text = contract.hints.text(command) if contract.hints.has_hints else command_text(command)
        if prompt.tidy == "spaces":
            return text.strip().replace("_", " ").replace("\n", " ")
        return text.removesuffix("\n") if prompt.tidy == "last_newline" else text

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
