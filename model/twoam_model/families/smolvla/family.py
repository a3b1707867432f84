"""SmolVLA, as a `Family`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from twoam.config import Settings
from twoam.errors import InputError
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model import unsupported
from twoam_model.families.smolvla import lerobot, synthetic
from twoam_model.families.smolvla.model import SmolVlaConfig, SmolVlaModel
from twoam_model.family import Contents, Options
from twoam_model.lerobot.folder import policy_source, policy_type
from twoam_model.prefix_lm.family import PrefixFamily


class SmolVla(PrefixFamily):
    name = "smolvla"
    config: type[Settings] = SmolVlaConfig
    workloads: Sequence[str] = tuple(synthetic.WORKLOADS)

    def recognises(self, content: Mapping[str, Any]) -> bool:
        return any(lerobot.ROOT in key for key in content)

    def load(self, path: Path, content: dict[str, Any], options: Options) -> Contents:
        if (kind := policy_type(path.parent)) is None:
            raise InputError(f"{path} holds SmolVLA's weights alone. Copy LeRobot's whole pretrained_model folder")
        if kind != self.name:
            raise unsupported.lerobot_policy(path.parent, kind)
        return lerobot.load(path.parent, policy_source(path, content), options)

    def workload(self, name: str, options: Options) -> Contents:
        options.allow(f"random:{name}", "embodiment")
        return synthetic.describe(name, options.embodiment)

    def build(self, config: SmolVlaConfig, spec: Spec, prompt: PromptEncoder) -> SmolVlaModel:
        self.check_tokenizer(config, spec, prompt)
        return SmolVlaModel(config, spec)
