"""`model.pt`: weights with everything needed to use them."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from twoam import version_1
from twoam.config import Settings, convert
from twoam.errors import InputError
from twoam.files import atomic
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model import weights as tensor_files
from twoam_model.families import registry
from twoam_model.family import Family
from twoam_model.synthetic import random_weights

FORMAT, VERSION = "twoam-checkpoint", 2
STARTER = Path(__file__).with_name("starter.pt")


class _Description(Settings, frozen=True):
    format: str
    version: int
    config: dict[str, Any]
    spec: Spec
    tokenizer: str
    family: str = "qwen_flow"


@dataclass(frozen=True)
class Checkpoint:
    config: Any
    """The sizes, in its family's own kind of config."""
    spec: Spec
    tokenizer: str
    """The text of a `tokenizer.json`."""
    weights: dict[str, Tensor]
    """The model's state dict, at any floating-point precision. Empty for a model that is yet to be made."""

    @property
    def family(self) -> Family:
        return registry.of(self.config)

    @cached_property
    def prompt(self) -> PromptEncoder:
        return PromptEncoder(self.spec, self.tokenizer)

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.weights.values())

    def untrained_model(self) -> Any:
        """A model of this shape with freshly initialised weights."""
        return self.family.build(self.config, self.spec, self.prompt)

    def randomized(self, dtype: torch.dtype = torch.float32, seed: int = 0) -> "Checkpoint":
        with torch.device("meta"):
            model = self.untrained_model()
        return replace(self, weights=random_weights(model, dtype, seed))

    def model(self, source: str = "the checkpoint") -> Any:
        """The model on these very tensors, at their own precision: nothing is copied."""
        with torch.device("meta"):
            model = self.untrained_model()
        tensor_files.check(model, self.weights, source)
        model.load_state_dict(self.weights, assign=True)
        return model.eval()

    def save(self, path: Path) -> None:
        config = msgspec.to_builtins(self.config)
        description = msgspec.to_builtins(
            _Description(FORMAT, VERSION, config, self.spec, self.tokenizer, self.family.name)
        )
        with atomic(path) as draft:
            torch.save({**description, "weights": dict(self.weights)}, draft)

    @staticmethod
    def load(path: Path) -> "Checkpoint":
        return Checkpoint.from_content(tensor_files.read_file(path), str(path))

    @staticmethod
    def from_content(content: dict[str, Any], source: str) -> "Checkpoint":
        if content.get("format") != FORMAT:
            raise InputError(f"{source} is not a twoam checkpoint")
        if (version := content.get("version")) not in (1, VERSION):
            raise InputError(f"{source} has format version {version}, not 1 to {VERSION}. Upgrade twoam")
        if not isinstance(weights := content.pop("weights", None), dict):
            raise InputError(f"{source} has no weights")
        try:
            content = content | {"spec": version_1.spec(content["spec"])} if version == 1 else content
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{source} has a damaged description: {error!r}") from None
        found = convert(content, _Description, source)
        config = convert(found.config, registry.named(found.family).config, source)
        checkpoint = Checkpoint(config, found.spec, found.tokenizer, weights)
        checkpoint.model(source)
        return checkpoint
