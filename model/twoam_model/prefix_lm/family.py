"""The part of a `Family` that is the same for every prefix model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from twoam.errors import InputError
from twoam.graphs import DType, Program
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model.family import Request, Tensors
from twoam_model.prefix_lm import stages
from twoam_model.prefix_lm.config import PrefixConfig
from twoam_model.prefix_lm.model import PrefixModel
from twoam_model.stages import StageModule

_WEIGHTS = "model.safetensors"
_PLACES = (".", "pretrained_model", "checkpoints/last/pretrained_model")
"""Where LeRobot and openpi keep them: in a policy's folder, in one step's, and in a whole run's."""


class PrefixFamily:
    files: Sequence[str] = (
        _WEIGHTS,
        "config.json",
        "adapter_config.json",
        "policy_*",
        "tokenizer/*",
        "assets/*.json",
        "metadata.pt",
    )
    """A policy's repository often holds every step of its training too, which need not be downloaded."""

    def find(self, folder: Path) -> Path | None:
        return next((path for place in _PLACES if (path := folder / place / _WEIGHTS).is_file()), None)

    def check_tokenizer(self, config: PrefixConfig, spec: Spec, prompt: PromptEncoder) -> None:
        # A token table may be padded, and PaliGemma's tokenizer has one token, <image>, beyond it.
        fits = config.vocabulary / 2 < prompt.vocabulary <= config.vocabulary + 1
        if not fits and spec.contract.weights != "random":
            raise InputError(
                f"the tokenizer has {prompt.vocabulary} tokens, and the model {config.vocabulary}. "
                "Give --tokenizer the one that it was trained with"
            )

    def token_table(self, model: PrefixModel) -> Tensor:
        return model.embedding.weight

    def blocks(self, model: PrefixModel) -> list[nn.Module]:
        return [*model.vision.blocks, *model.layers, *model.expert.layers]

    def cut(self, model: PrefixModel, spec: Spec, dtype: DType) -> tuple[Program, Sequence[StageModule[Any]]]:
        return stages.cut(model, spec, dtype)

    def reference(self, model: PrefixModel, requests: Sequence[Request]) -> list[Tensors]:
        return [model(buffers["pixels"], ids, buffers.get("state"), buffers["start"]) for buffers, ids in requests]
