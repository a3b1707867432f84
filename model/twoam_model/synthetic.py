"""Random weights and a made-up tokenizer, for benchmarks and tests."""

from collections.abc import Sequence

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from twoam.prompt import IMAGE_END, IMAGE_START, IMAGE_TOKEN

_POOL = 1 << 20
_MARKERS = ("<|im_start|>", "<|im_end|>", IMAGE_START, IMAGE_END, IMAGE_TOKEN)
_WORDS = """user assistant grasp place move pick put lift up down back it the a an and then on onto in into to from of
    with bowl plate bottle basket cream cheese cup cube block drawer table black red blue left right empty center"""


def small_tokenizer(markers: Sequence[str] = _MARKERS, more_words: str = "") -> str:
    """A byte-level tokenizer that splits commands about as real ones do: a token for each common word and digit."""
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    space = "Ġ"
    vocabulary += [f"{space}(", *(start + word for word in f"{_WORDS} {more_words}".split() for start in ("", space))]
    numbered = {token: index for index, token in enumerate(dict.fromkeys(vocabulary))}
    tokenizer = Tokenizer(models.BPE(numbered, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(markers))
    return tokenizer.to_str()


def random_weights(module: torch.nn.Module, dtype: torch.dtype, seed: int = 0) -> dict[str, torch.Tensor]:
    """A state dict for `module`, which may be on the meta device, of uniform weights that keep activations small."""
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    generator = torch.Generator().manual_seed(seed)
    # Drawing 4.4 billion numbers takes a minute. Copying stretches of one pool takes seconds.
    pool = torch.empty(_POOL, dtype=dtype).uniform_(-1, 1, generator=generator)
    weights = {}
    for name, shape in shapes.items():
        weights[name] = values = torch.empty(shape, dtype=dtype)
        scale = 0.1 if len(shape) == 1 else 1.0 if "embed" in name and "language" in name else shape[1:].numel() ** -0.5
        for piece in values.view(-1).split(_POOL // 2):
            start = int(torch.randint(_POOL // 2, (), generator=generator))
            torch.mul(pool[start : start + len(piece)], scale, out=piece)
        if len(shape) == 1 and name.endswith("weight"):  # Only a norm has a one-dimensional weight.
            values += 1
    return weights
