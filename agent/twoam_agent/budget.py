"""What fits in the VLM's context. The server's tokenizer is unknown, so the costs are estimated and then learned."""

import io
import math
import re

from PIL import Image

from twoam_agent.prompt import Part

REPLY_TOKENS = 320
THINKING_TOKENS = 8192
"""Hosted models refuse a limit above their own, however long their context is."""
TEMPLATE_TOKENS = 32
PATCH_PX = 28
"""The side of one image token in Qwen2.5-VL. Qwen3-VL's is 32, so this overestimates it."""


class Budget:
    def __init__(self, context_tokens: int, reply_tokens: int | None) -> None:
        """With no `reply_tokens`, a model that needs more than the usual gets what the prompt leaves."""
        self.context_tokens, self._reply_tokens = context_tokens, reply_tokens
        self._least_picture_tokens = 0
        self._most_pictures = math.inf
        self._most_reply_tokens = REPLY_TOKENS

    def needed(self, prompt: list[Part]) -> int:
        """For the prompt and its reply."""
        return self._tokens(prompt) + (self._reply_tokens or REPLY_TOKENS)

    def fits(self, prompt: list[Part]) -> bool:
        return self.needed(prompt) <= self.context_tokens and len(_pictures(prompt)) <= self._most_pictures

    def reply_tokens(self, prompt: list[Part]) -> int:
        return self._reply_tokens or min(self.context_tokens - self._tokens(prompt), self._most_reply_tokens)

    def counted(self, prompt: list[Part], prompt_tokens: int) -> None:
        """Text is never underestimated. So a higher count means that even a small picture costs this server much."""
        if prompt_tokens > self._tokens(prompt):
            # Text may cost as little as half its estimate, and the pictures' share is to err on the high side.
            share = (prompt_tokens - _text_tokens(prompt) / 2) / len(_pictures(prompt))
            self._least_picture_tokens = max(self._least_picture_tokens, math.ceil(share))

    def shrink(self, refused: list[Part]) -> bool:
        """Allow fewer pictures than this prompt had. False if it had only one."""
        fewer = len(_pictures(refused)) - 1
        self._most_pictures = fewer or self._most_pictures
        return fewer > 0

    def make_room(self) -> None:
        """For longer replies from now on."""
        self._most_reply_tokens = THINKING_TOKENS

    def _tokens(self, prompt: list[Part]) -> int:
        sizes = [Image.open(io.BytesIO(picture)).size for picture in _pictures(prompt)]
        by_area = [4 + math.prod(math.ceil(side / PATCH_PX) for side in size) for size in sizes]
        return _text_tokens(prompt) + sum(max(tokens, self._least_picture_tokens) for tokens in by_area)


def _pictures(prompt: list[Part]) -> list[bytes]:
    return [part for part in prompt if isinstance(part, bytes)]


def _text_tokens(prompt: list[Part]) -> int:
    """On the high side: Qwen spends a token on every digit."""
    texts = [part.encode() for part in prompt if isinstance(part, str)]
    return TEMPLATE_TOKENS + sum(1 + len(re.findall(rb" ?[A-Za-z]{1,4}|.", text, re.DOTALL)) for text in texts)
