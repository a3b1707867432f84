"""π0 and π0.5, as a `Family`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from twoam.config import Settings
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model import unsupported
from twoam_model.families.pi import lerobot, model, openpi, synthetic, tensors
from twoam_model.family import Contents, Options
from twoam_model.lerobot.folder import policy_source, policy_type
from twoam_model.prefix_lm.family import PrefixFamily
from twoam_model.prefix_lm.model import PrefixModel


class Pi(PrefixFamily):
    name = "pi"
    config: type[Settings] = model.PiConfig
    workloads: Sequence[str] = tuple(synthetic.WORKLOADS)

    def recognises(self, content: Mapping[str, Any]) -> bool:
        return any(tensors.ROOT in key for key in content)

    def load(self, path: Path, content: dict[str, Any], options: Options) -> Contents:
        source, kind = policy_source(path, content), policy_type(path.parent)
        if kind is None:
            return openpi.load(path.parent, source, options)
        if kind not in lerobot.PROMPT_STEPS:
            raise unsupported.lerobot_policy(path.parent, kind)
        return lerobot.load(path.parent, kind, source, options)

    def workload(self, name: str, options: Options) -> Contents:
        options.allow(f"random:{name}", "embodiment")
        return synthetic.describe(name, options.embodiment)

    def build(self, config: model.PiConfig, spec: Spec, prompt: PromptEncoder) -> PrefixModel:
        self.check_tokenizer(config, spec, prompt)
        return model.build(config, spec)
