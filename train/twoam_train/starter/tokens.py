"""The starter's tokenizer and token embedding: a few keywords, and one token for each value of each coordinate."""

import math

import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from twoam.messages import HINTS, POINT_RANGE
from twoam.prompt import IMAGE_END, IMAGE_START, IMAGE_TOKEN
from twoam_model.families.qwen_flow.model import ActionModel

MARKERS = ("<|unknown|>", "<|im_end|>", IMAGE_START, IMAGE_TOKEN, IMAGE_END)
KEYWORDS = {
    "pick": "lift|grab|grasp|take|raise",
    "place": "put|set|lower|drop|release|return|move",
    "bowl": "bowls",
    "bottle": "bottles",
    "cheese": "box",
    "basket": "baskets",
    "plate": "plates|dish",
    "center": "centre|middle",
}
"""Each with its synonyms. Every other word is left out, so new wording cannot confuse so small a model."""
COORDINATES = [f"{hint}_{axis}" for hint in HINTS for axis in "xy"]
PERIODS = (1600, 900, 500, 280, 160)


def tokenizer() -> str:
    """Reads `Pick up the bowl\\ngrasp: (412, 655)` as `pick bowl grasp_x412 grasp_y655`."""
    numbers = [f"{coordinate}{value}" for coordinate in COORDINATES for value in range(POINT_RANGE + 1)]
    vocabulary = {token: index for index, token in enumerate([*MARKERS, *KEYWORDS, *numbers])}
    rewrites = []
    for hint in HINTS:
        after_x = "|".join(rf"{hint}_x\d{{{digits}}}" for digits in range(1, 5))  # A look-behind has fixed widths.
        rewrites += [(rf"{hint}: \((?=\d+, \d+\))", f" {hint}_x"), (f"(?<={after_x}), ", f" {hint}_y")]
    rewrites += [(rf"\b({synonyms})\b", keyword) for keyword, synonyms in KEYWORDS.items()]
    known = "|".join([*KEYWORDS, rf"({'|'.join(COORDINATES)})\d+"])
    rewrites += [(rf"\b(?!({known})\b)\w+|\W", " ")]

    result = Tokenizer(models.WordLevel(vocabulary, unk_token=MARKERS[0]))
    replacements = (normalizers.Replace(Regex(pattern), text) for pattern, text in rewrites)
    result.normalizer = normalizers.Sequence([normalizers.Lowercase(), *replacements])
    result.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    result.add_special_tokens(list(MARKERS))
    return result.to_str()


def initialise(model: ActionModel, tokens: Tokenizer) -> None:
    """Give each word a channel, and each coordinate a block of smooth features. The recipe then freezes them.

    No two share a channel, so one attention head that averages the prompt has read all of it.
    """
    table = model.language.embedding.weight.zero_()
    words = len(MARKERS) + len(KEYWORDS)
    table[:words, -words:] = 4 * torch.eye(words)
    values = torch.arange(POINT_RANGE + 1.0)[:, None] - POINT_RANGE / 2
    angles = 2 * math.pi * values / torch.tensor(PERIODS)
    features = torch.cat([torch.full_like(values, 3), values / 100, 1.5 * angles.sin(), 1.5 * angles.cos()], dim=1)
    width = features.shape[1]
    ids = tokens.get_vocab()
    for index, coordinate in enumerate(COORDINATES):
        first = ids[f"{coordinate}0"]
        table[first : first + len(values), index * width : (index + 1) * width] = features
