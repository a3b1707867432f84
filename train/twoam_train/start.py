"""The model that a run starts from: new, on a Qwen3-VL backbone, or from a twoam or StarVLA checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch
from tokenizers import Tokenizer
from torch import Tensor

from twoam.cli import say
from twoam.config import convert
from twoam.errors import InputError
from twoam.spec import Contract, PromptSpec, Spec
from twoam_model.checkpoint import Checkpoint
from twoam_model.families.qwen_flow.config import ModelConfig
from twoam_model.families.qwen_flow.expert import Expert
from twoam_model.families.qwen_flow.qwen import Qwen
from twoam_model.sources import open_checkpoint
from twoam_model.synthetic import small_tokenizer
from twoam_train.config import Config, find_function
from twoam_train.starter import tokens
from twoam_train.statistics import Statistics, inherit

# The only tensors that a new action space, horizon or state may add or reshape.
_ADAPTABLE = ("expert.state_encoder.", "expert.action_in.", "expert.decoder.down.", "expert.positions")


class Start:
    """The data is opened for `contract`, and its statistics then complete the model."""

    def __init__(self, config: Config) -> None:
        self._config, settings = config, config.model
        self._old = self._qwen = None
        if settings.start:
            self._old = open_checkpoint(
                settings.start, settings.conventions, settings.backbone, starvla=settings.starvla
            )
            if not isinstance(self._old.config, ModelConfig):
                raise InputError(
                    f"twoam-train trains Qwen3-VL models. Fine-tune {settings.start} with LeRobot or openpi"
                )
        elif settings.backbone:
            self._qwen = Qwen.open(settings.backbone)
        elif settings.tune != "full":
            raise InputError(f'model.tune = "{settings.tune}" needs trained weights: set model.backbone or model.start')
        self.contract = config.final_contract(self._old.spec.contract if self._old else None)
        if trained := self._old or self._qwen:
            self.tokenizer = trained.tokenizer
        elif settings.tokenizer:
            self.tokenizer = find_function("model.tokenizer", settings.tokenizer)()
        else:
            self.tokenizer = small_tokenizer()

    def checkpoint(self, statistics: Statistics, aspect_ratios: dict[str, float], words: Sequence[str]) -> Checkpoint:
        """`words` are those of `tokens.missing_words`."""
        sizes = self._sizes(statistics)
        contract = msgspec.structs.replace(self.contract, aspect_ratios=aspect_ratios)
        empty = Checkpoint(sizes, self._spec(contract, sizes, statistics, bool(words)), self.tokenizer, {})
        torch.manual_seed(self._config.train.seed)
        checkpoint = replace(empty, weights=self._weights(empty))
        return tokens.with_words(checkpoint, words) if words else checkpoint

    def _sizes(self, statistics: Statistics) -> ModelConfig:
        base: dict[str, Any]
        if self._old:
            base = msgspec.to_builtins(self._old.config)
        elif self._qwen:
            base = msgspec.to_builtins({"vision": self._qwen.vision, "language": self._qwen.language})
        elif self._config.model.sizes:
            base = {"language": {"vocabulary": Tokenizer.from_str(self.tokenizer).get_vocab_size()}}
        else:
            raise InputError("say what to train: set model.backbone, model.start or, from scratch, [model.sizes]")
        expert = {"action_dim": len(statistics.actions.offset), "horizon": self.contract.horizon}
        if not self._old or self._old.config.expert.self_attention:
            expert["state_dim"] = len(statistics.state.offset)
        base = _overlay(base, {"expert": expert})
        return convert(_overlay(base, self._config.model.sizes), ModelConfig, "model.sizes")

    def _spec(self, contract: Contract, sizes: ModelConfig, statistics: Statistics, adds_words: bool) -> Spec:
        old = self._old and self._old.spec
        prompt = msgspec.to_builtins(old.prompt) if old else {}
        # An expert with no self-attention cannot read a state token, so its backbone reads the state as text.
        prompt |= {
            "view_grid": sizes.vision.grid(self.contract.image_size),
            "state_as_text": not sizes.expert.state_dim,
        }
        if adds_words:
            prompt["buckets"] = sorted({*prompt.get("buckets", ()), tokens.SENTENCE_BUCKET})
        state, actions = statistics
        if old and old.features == "offsets" and old.contract.weights != "random":
            state = inherit(old.state_stats if old.contract.state == contract.state else None, state)
            actions = inherit(old.action_stats if old.contract.action == contract.action else None, actions)
        # StarVLA's mirroring is left behind: in a mirrored image a point would not lie where the backbone sees it.
        prompt = convert(prompt | self._config.model.prompt, PromptSpec, "model.prompt")
        return Spec(contract=contract, prompt=prompt, action_stats=actions, state_stats=state)

    def _weights(self, empty: Checkpoint) -> dict[str, Tensor]:
        sizes = empty.config
        if self._old or self._qwen:
            expert = Expert(sizes.expert, sizes.taps, sizes.language.width).state_dict(prefix="expert.")
        if self._old:
            return _adapt(self._old.weights, expert)
        if self._qwen:
            return self._qwen.pretrained(sizes) | expert
        model = empty.untrained_model()
        if reference := self._config.model.initialise:
            with torch.no_grad():
                find_function("model.initialise", reference)(model, Tokenizer.from_str(empty.tokenizer))
        return model.state_dict()


def _adapt(old: Mapping[str, Tensor], new_expert: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`old`, with new tensors where the state is new or the actions have another shape."""
    changed = {
        name: tensor
        for name, tensor in new_expert.items()
        if name.startswith(_ADAPTABLE) and (name not in old or old[name].shape != tensor.shape)
    }
    if (positions := changed.get("expert.positions")) is not None:
        learnt = old["expert.positions"][: len(positions)]
        if learnt.shape[1] == positions.shape[1]:
            positions[: len(learnt)] = learnt
    if changed:
        say(f"new tensors: {', '.join(changed)}")
    return {**old, **changed}


def _overlay(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Table by table. TOML has no null, so `false` stands for it in the two sizes that may be absent."""
    merged = dict(base)
    for key, value in top.items():
        if isinstance(value, dict):
            value = _overlay(base.get(key, {}), value)
        merged[key] = None if value is False and key in ("output_width", "state_dim") else value
    return merged
