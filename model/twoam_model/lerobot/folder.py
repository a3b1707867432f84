"""A policy's `config.json` and its two processor pipelines: cameras, normalisation, relative actions and tokenizer."""

import re
from pathlib import Path
from typing import Any, Generic, TypeVar

from msgspec import Struct
from torch import Tensor

from twoam.cli import say
from twoam.config import convert, read_json
from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam.spec import Count, Stats
from twoam_model.lerobot import embodiment_record
from twoam_model.lerobot.statistics import ACTION, STATE, stats
from twoam_model.weights import Source, read_file

CONFIG, PREPROCESSOR, POSTPROCESSOR = "config.json", "policy_preprocessor.json", "policy_postprocessor.json"
_RENAME, _TOKENIZE = "rename_observations_processor", "tokenizer_processor"
_NORMALIZE, _UNNORMALIZE = "normalizer_processor", "unnormalizer_processor"
_RELATIVE = ("relative_actions_processor", "delta_actions_processor")  # The second is its name in LeRobot 0.5.1.
_ABSOLUTE = "absolute_actions_processor"
_KNOWN = {_RENAME, _TOKENIZE, _NORMALIZE, _UNNORMALIZE, *_RELATIVE, _ABSOLUTE, "to_batch_processor", "device_processor"}


class _Feature(Struct):
    type: str
    shape: tuple[Count, ...]


class PolicyConfig(Struct, kw_only=True):
    """What every policy's config says. Keys that no subclass names concern training alone."""

    type: str
    input_features: dict[str, _Feature]
    output_features: dict[str, _Feature]
    chunk_size: Count
    n_action_steps: Count
    max_state_dim: Count
    max_action_dim: Count
    min_period: float
    max_period: float
    use_peft: bool = False


class _Step(Struct):
    registry_name: str = "a step of its own"
    config: dict[str, Any] = {}
    state_file: str | None = None


class _Pipeline(Struct):
    steps: list[_Step]


class _Renaming(Struct):
    rename_map: dict[str, str] = {}


class _Normalization(Struct):
    norm_map: dict[str, str]
    eps: float = 1e-8
    normalize_observation_keys: list[str] | None = None


class _Relative(Struct):
    enabled: bool = False
    exclude_joints: list[str] = []
    action_names: list[str] | None = None


class Tokenization(Struct):
    max_length: Count
    tokenizer_name: str


Config = TypeVar("Config", bound=PolicyConfig)
T = TypeVar("T")


def policy_type(folder: Path) -> str | None:
    """None if LeRobot did not write `folder`."""
    config = read_json(folder / CONFIG) if (folder / CONFIG).is_file() else {}
    return str(config["type"]) if "type" in config and "input_features" in config else None


def policy_source(path: Path, content: dict[str, Any]) -> Source:
    """A policy's tensors, without the prefixes that its wrapper and `torch.compile` add."""
    return Source(
        {key.replace("_orig_mod.", "").removeprefix("model."): value for key, value in content.items()}, str(path)
    )


class Folder(Generic[Config]):
    def __init__(self, path: Path, kind: type[Config], prompt_step: str) -> None:
        """`prompt_step` is the one step that only this policy has, whose work the caller describes."""
        self.path, self.config = path, convert(read_json(path / CONFIG), kind, str(path / CONFIG))
        if self.config.use_peft:
            raise InputError(
                f"{path} was trained with use_peft. Merge its adapter with PEFT's merge_and_unload(), set use_peft "
                "to false, and save the policy again"
            )
        if not (path / PREPROCESSOR).is_file():
            raise InputError(
                f"{path} has no {PREPROCESSOR}. Copy the whole pretrained_model folder. If LeRobot 0.3 or older wrote "
                "it, export the copy that this makes: "
                f"python -m lerobot.processor.migrate_policy_normalization --pretrained-path {path}"
            )
        self._steps: dict[str, _Step] = {}
        for file in (path / PREPROCESSOR, path / POSTPROCESSOR):
            self._steps |= {step.registry_name: step for step in convert(read_json(file), _Pipeline, str(file)).steps}
        if unknown := sorted(self._steps.keys() - _KNOWN - {prompt_step}):
            raise InputError(f"{path} processes its data with {', '.join(unknown)}, which twoam cannot reproduce")
        if missing := sorted({_TOKENIZE, _NORMALIZE, _UNNORMALIZE, prompt_step} - self._steps.keys()):
            raise InputError(f"the processors of {path} lack {', '.join(missing)}, so they are not this policy's")
        self.tokenization = self._settings(_TOKENIZE, Tokenization)

    def state(self) -> Stats:
        found = self._stats(_NORMALIZE, STATE, "STATE", self.config.input_features)
        if len(found.offset) > self.config.max_state_dim:
            raise InputError(f"{self.path}: its state has {len(found.offset)} numbers, which is over max_state_dim")
        return found

    def action(self) -> Stats:
        found = self._stats(_UNNORMALIZE, ACTION, "ACTION", self.config.output_features)
        if (declared := self.config.output_features[ACTION].shape) != (len(found.offset),):
            raise InputError(f"{self.path}: its action has shape {list(declared)}, and {len(found.offset)} statistics")
        return found

    def relative(self, action_dim: int) -> list[int]:
        """The columns of the actions to which the state is added."""
        found = [self._settings(name, _Relative) for name in _RELATIVE if name in self._steps]
        step = found[0] if found else _Relative()
        if step.enabled != self._settings(_ABSOLUTE, _Relative).enabled:
            raise InputError(f"{self.path}: only one of its two processors has relative actions enabled")
        names, words = step.action_names or [], [word.lower() for word in step.exclude_joints if word]
        absolute = {index for index, name in enumerate(names) if any(word in name.lower() for word in words)}
        return [index for index in range(action_dim) if step.enabled and index not in absolute]

    def camera_features(self) -> list[str]:
        return [key for key, feature in self.config.input_features.items() if feature.type == "VISUAL"]

    def cameras(self) -> list[str]:
        """Those that training fed, in the model's order and under the data set's names. The rest were masked."""
        if self._settings(_NORMALIZE, _Normalization).norm_map.get("VISUAL", "IDENTITY") != "IDENTITY":
            raise InputError(f"{self.path} normalises its images by their statistics, which twoam does not do")
        sources = {target: key for key, target in self._settings(_RENAME, _Renaming).rename_map.items()}
        features = self.camera_features()
        # A fine-tuned policy inherits its base's cameras. Only those in its data set have statistics, or are renamed.
        measured = {name.rpartition(".")[0] for name in self._tensors(_NORMALIZE)}
        fed = [key for key in features if key in sources or key in measured]
        fed = fed or [key for key in features if "empty_camera" not in key]
        if not fed:
            raise InputError(f"{self.path / CONFIG} has no camera among its input_features")
        if absent := [_short(key) for key in features if key not in fed and "empty_camera" not in key]:
            say(f"Leaving out {', '.join(absent)}: the rename_map and the data set's statistics have no such camera.")
        return [_short(sources.get(key, key)) for key in fed]

    def embodiment(self, given: Embodiment | None) -> Embodiment | None:
        """`given`, or else that of the data set, if twoam wrote it."""
        tensors = self._tensors(_NORMALIZE)
        if given is not None:
            if any(name.startswith(embodiment_record.KEY) for name in tensors):
                say("--embodiment replaces the one that this policy has from its data set, with its wording of hints.")
            return given
        try:
            return embodiment_record.from_statistics(tensors)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def tokenizer(self) -> str:
        """The folder that it was saved in, or else its name."""
        name = self.tokenization.tokenizer_name
        return str(self.path / name) if (self.path / name).is_dir() else name

    def _settings(self, name: str, kind: type[T]) -> T:
        return convert(self._steps.get(name, _Step()).config, kind, f"{self.path}: {name}")

    def _tensors(self, name: str) -> dict[str, Tensor]:
        return read_file(self.path / file) if (file := self._steps[name].state_file) else {}

    def _stats(self, step: str, key: str, kind: str, features: dict[str, _Feature]) -> Stats:
        if key not in features:
            raise InputError(f"{self.path / CONFIG} has no feature {key}")
        settings = self._settings(step, _Normalization)
        chosen = settings.normalize_observation_keys
        mode = "IDENTITY" if key == STATE and key not in (chosen or [key]) else settings.norm_map.get(kind, "IDENTITY")
        tensors = self._tensors(step)
        try:
            return stats(tensors, key, mode, settings.eps, features[key].shape[0])
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None


def _short(key: str) -> str:
    return re.sub(r"^observation\.(images\.)?", "", key)
