"""`model.pt`: weights with everything needed to use them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from twoam import version_1
from twoam.codec import Codec
from twoam.config import Settings, convert
from twoam.errors import InputError
from twoam.files import atomic
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model import weights as tensor_files
from twoam_model.families.qwen_flow.config import ModelConfig
from twoam_model.families.qwen_flow.model import ActionModel

FORMAT, VERSION = "twoam-checkpoint", 2
STARTER = Path(__file__).with_name("starter.pt")


class _Description(Settings, frozen=True):
    format: str
    version: int
    config: ModelConfig
    spec: Spec
    tokenizer: str


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    spec: Spec
    tokenizer: str
    """The text of a `tokenizer.json`."""
    weights: dict[str, Tensor]
    """An `ActionModel`'s state dict, at any floating-point precision. Empty for a model that is yet to be made."""

    def __post_init__(self) -> None:
        expert, spec = self.config.expert, self.spec
        agreements = {
            "horizon": (expert.horizon, spec.contract.horizon),
            "action width": (expert.action_dim, Codec(spec).action_width),
            "view grid": (self.config.vision.grid(spec.contract.image_size), spec.prompt.view_grid),
        }
        for name, (in_model, in_spec) in agreements.items():
            if in_model != in_spec:
                raise InputError(f"the model's {name} is {in_model}, but its description says {in_spec}")
        if (expert.state_dim or spec.prompt.state_as_text) and spec.state_stats is None:
            raise InputError("the model takes the robot's state, but its state statistics are missing")
        if expert.state_dim not in (None, state_width := Codec(spec).state_width):
            raise InputError(f"the model's state has {expert.state_dim} dimensions, not {state_width}")

    @cached_property
    def prompt(self) -> PromptEncoder:
        return PromptEncoder(self.spec, self.tokenizer)

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.weights.values())

    def untrained_model(self) -> ActionModel:
        """A model of this shape with freshly initialised weights."""
        return ActionModel(self.config, self.spec, self.prompt)

    def model(self, source: str = "the checkpoint") -> ActionModel:
        """The model on these very tensors, at their own precision: nothing is copied."""
        with torch.device("meta"):
            model = self.untrained_model()
        tensor_files.check(model, self.weights, source)
        model.load_state_dict(self.weights, assign=True)
        return model.eval()

    def save(self, path: Path) -> None:
        description = msgspec.to_builtins(_Description(FORMAT, VERSION, self.config, self.spec, self.tokenizer))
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
        checkpoint = Checkpoint(found.config, found.spec, found.tokenizer, weights)
        checkpoint.model(source)
        return checkpoint
