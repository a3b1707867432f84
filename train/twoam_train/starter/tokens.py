"""The starter's tokenizer and token embedding: a few keywords, and one token for each value of each coordinate."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from msgspec import structs
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from twoam.messages import HINTS, POINT_RANGE
from twoam.prompt import IMAGE_END, IMAGE_START, IMAGE_TOKEN
from twoam_model.checkpoint import Checkpoint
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
"""Each with its synonyms. A word that was not trained on is left out, so it cannot confuse so small a model."""
COORDINATES = [f"{hint}_{axis}" for hint in HINTS for axis in "xy"]
PERIODS = (1600, 900, 500, 280, 160)
ARTICLES = {"the", "a", "an"}
WORD_NORM = 4.0
SENTENCE_BUCKET = 64
"""Room for whole sentences, once it keeps their words."""
_EMBEDDING = "language.embedding.weight"


def tokenizer(words: Sequence[str] = ()) -> str:
    """Reads `Pick up the bowl\\ngrasp: (412, 655)` as `pick bowl grasp_x412 grasp_y655`. `words` are kept too."""
    vocabulary = {token: index for index, token in enumerate([*_vocabulary(), *words])}
    rewrites = []
    for hint in HINTS:
        after_x = "|".join(rf"{hint}_x\d{{{digits}}}" for digits in range(1, 5))  # A look-behind has fixed widths.
        rewrites += [(rf"{hint}: \((?=\d+, \d+\))", f" {hint}_x"), (f"(?<={after_x}), ", f" {hint}_y")]
    for keyword, synonyms in KEYWORDS.items():
        if left := [synonym for synonym in synonyms.split("|") if synonym not in words]:
            rewrites += [(rf"\b({'|'.join(left)})\b", keyword)]
    known = "|".join([*KEYWORDS, *words, rf"({'|'.join(COORDINATES)})\d+"])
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
    table[:words, -words:] = WORD_NORM * torch.eye(words)
    values = torch.arange(POINT_RANGE + 1.0)[:, None] - POINT_RANGE / 2
    angles = 2 * math.pi * values / torch.tensor(PERIODS)
    features = torch.cat([torch.full_like(values, 3), values / 100, 1.5 * angles.sin(), 1.5 * angles.cos()], dim=1)
    width = features.shape[1]
    ids = tokens.get_vocab()
    for index, coordinate in enumerate(COORDINATES):
        first = ids[f"{coordinate}0"]
        table[first : first + len(values), index * width : (index + 1) * width] = features


def missing_words(tokenizer_json: str, sentences: Iterable[str]) -> tuple[str, ...]:
    """Those that a starter's tokenizer would drop, or take for a synonym. Any other tokenizer misses none."""
    vocabulary = Tokenizer.from_str(tokenizer_json).get_vocab()
    if f"{COORDINATES[-1]}{POINT_RANGE}" not in vocabulary:
        return ()
    said = {word for sentence in sentences for word in re.findall(r"\w+", sentence.lower())}
    return tuple(sorted(said - vocabulary.keys() - ARTICLES))


def with_words(checkpoint: Checkpoint, words: Sequence[str]) -> Checkpoint:
    """A token for each. A synonym starts as its keyword, and the rest as random directions that tell them apart."""
    old, table = Tokenizer.from_str(checkpoint.tokenizer), checkpoint.weights[_EMBEDDING]
    rows = WORD_NORM * torch.nn.functional.normalize(torch.randn(len(words), table.shape[1]))
    for row, word in zip(rows, words, strict=True):
        if ids := old.encode(word).ids:
            row.copy_(table[ids[0]])
    table = torch.cat([table[: old.get_vocab_size()], rows.to(table.dtype)])
    learnt = sorted(ids_of := old.get_vocab(), key=ids_of.__getitem__)[len(_vocabulary()) :]
    config = checkpoint.config
    return replace(
        checkpoint,
        config=structs.replace(config, language=structs.replace(config.language, vocabulary=len(table))),
        tokenizer=tokenizer([*learnt, *words]),
        weights=checkpoint.weights | {_EMBEDDING: table},
    )


def _vocabulary() -> list[str]:
    numbers = (f"{coordinate}{value}" for coordinate in COORDINATES for value in range(POINT_RANGE + 1))
    return [*MARKERS, *KEYWORDS, *numbers]
