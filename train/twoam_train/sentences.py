"""Whether the model can read every sentence of its data."""

from collections.abc import Mapping

import numpy as np

from twoam.errors import InputError
from twoam.messages import HINTS, POINT_RANGE, Command
from twoam.prompt import PromptEncoder
from twoam.spec import Spec

_SHOWN_CHARS = 60


def check_lengths(sentences: Mapping[str, str | None], spec: Spec, prompt: PromptEncoder, remedy: str) -> None:
    """Each must fit beside the longest points and state that it may be drawn with. The values name episodes."""
    points = dict.fromkeys(HINTS if spec.contract.takes_hints else (), (POINT_RANGE, POINT_RANGE))
    state = np.ones(len(spec.state_stats.offset)) if spec.state_stats else None
    for sentence, episode in sentences.items():
        try:
            if sentence.strip():
                prompt.encode(Command(sentence, **points), state)
        except InputError as error:
            shown = sentence[:_SHOWN_CHARS] + "…" * (len(sentence) > _SHOWN_CHARS)
            origin, skip = (f"episode {episode}", f', or skip = ["{episode}"]') if episode else ("data.source", "")
            beside = " with its points" * bool(points)
            raise InputError(f"{origin} says `{shown}`, and{beside} {error}, or {remedy}{skip}") from None
