"""The prompts that π0 and π0.5 are trained on, and PaliGemma's tokenizer."""

from msgspec.structs import replace

from twoam.spec import PromptSpec
from twoam_model import tokenizer
from twoam_model.prefix_lm.description import buckets

BOS, TOKENIZER = "<bos>", "google/paligemma-3b-pt-224"
_REMEDY = (
    f"Accept the terms of {TOKENIZER} on Hugging Face and run `hf auth login`. Or download "
    "https://storage.googleapis.com/big_vision/paligemma_tokenizer.model, and give that file to --tokenizer"
)


def read_tokenizer(name: str) -> str:
    return tokenizer.read(name, _REMEDY)


def with_state(limit: int, bins: int) -> PromptSpec:
    return replace(_plain(limit), template="Task: {instruction}, State: {state};\nAction: ", state_bins=bins)


def openpi_stateless(limit: int) -> PromptSpec:
    """Its newline is a token of its own."""
    return replace(_plain(limit), tail="\n")


def lerobot_stateless(limit: int) -> PromptSpec:
    return replace(_plain(limit), template="{instruction}\n", tidy="last_newline")


def _plain(limit: int) -> PromptSpec:
    return PromptSpec(chat=False, head=BOS, tail="", tidy="spaces", view_grid=(1, 1), buckets=buckets(limit))
