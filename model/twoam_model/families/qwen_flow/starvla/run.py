"""A run's folder, as StarVLA's trainer leaves it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml

from twoam.cli import say
from twoam.config import convert
from twoam.errors import InputError
from twoam_model.family import Size

_FULL_CONFIG, _CONFIG, STATISTICS = "config.full.yaml", "config.yaml", "dataset_statistics.json"
_LOGS = "wandb/wandb/*run-*"
"""Weights & Biases makes one for each start of the trainer, with its date in the name."""
_PACKAGES = "files/requirements.txt"
FILES = [_FULL_CONFIG, _CONFIG, STATISTICS, f"{_LOGS}/{_PACKAGES}"]
"""All that is read beside the weights."""
_FINAL = re.compile(r"final_model/(pytorch_model\.pt|model\.safetensors)")
_STEP = re.compile(r"checkpoints/steps_(\d+)_(pytorch_model\.pt|model\.safetensors)")


class _Table(msgspec.Struct, frozen=True):
    """The keys that matter here, under StarVLA's names and with its defaults. The others are ignored."""


class Dit(_Table, frozen=True):
    attention_head_dim: Size | None = None
    interleave_self_attention: bool | None = None
    use_canonical_forward: bool | None = None


class Head(_Table, frozen=True):
    action_model_type: str | None = None
    action_horizon: Size | None = None
    future_action_window_size: int | None = None
    num_inference_timesteps: Size = 4
    num_timestep_buckets: Size = 1000
    add_pos_embed: bool = True
    diffusion_model_cfg: Dit = Dit()


class Backbone(_Table, frozen=True):
    base_vlm: str = "Qwen/Qwen3-VL-4B-Instruct"


class Framework(_Table, frozen=True):
    name: str
    qwenvl: Backbone = Backbone()
    action_model: Head = Head()


class Data(_Table, frozen=True):
    data_mix: str = ""
    include_state: bool | int | str | None = None
    action_mode: str = "abs"
    obs_image_size: tuple[Size, Size] | None = None
    """Width, then height."""
    CoT_prompt: str = ""


class _Datasets(_Table, frozen=True):
    vla_data: Data = Data()


class _Config(_Table, frozen=True):
    framework: Framework
    datasets: _Datasets = _Datasets()
    output_dir: str | None = None
    version_id: str | float | None = None


@dataclass(frozen=True)
class Run:
    folder: Path
    framework: Framework
    data: Data
    from_trainer: bool
    """The trainer wrote the config. Otherwise a person did, and a missing key says nothing of the run's age."""
    whole: bool
    """The config has every key, and not only those that the trainer's main process read."""
    early: bool
    """Its files are those of the trainer before 26 April 2026."""

    @staticmethod
    def of(weights: Path) -> "Run":
        place = Path(os.path.abspath(weights)).parent  # noqa: PTH100  # In the hub's cache a link leads out of the run.
        folder = next((folder for folder in (place, place.parent) if _configs(folder)), None)
        if folder is None:
            raise InputError(
                f"{place.parent / _CONFIG} is missing. Keep a StarVLA checkpoint in its run folder, under checkpoints/"
            )
        files = {file.name: _read_yaml(file) for file in _configs(folder)}
        full, read = (_over({}, files.get(name, {})) for name in (_FULL_CONFIG, _CONFIG))
        config = convert(_over(full, read), _Config, str(_configs(folder)[-1]))
        from_trainer = config.output_dir is not None
        # Since then it stamps a version and reads action_horizon, and it had stopped writing config.json by then.
        head = read.get("framework", {}).get("action_model", {})
        old_keys = config.version_id is None and "action_horizon" not in head
        early = from_trainer and (old_keys or (folder / "config.json").is_file())
        return Run(folder, config.framework, config.datasets.vla_data, from_trainer, _FULL_CONFIG in files, early)

    @property
    def name(self) -> str:
        """The folder's, or the repository's where it lies in the hub's cache."""
        cached = self.folder.parent.name == "snapshots"
        return (self.folder.parents[1] if cached else self.folder).name.rpartition("--")[2]

    def start_days(self) -> set[str]:
        """As 2026-06-16."""
        found = (re.search(r"run-(\d{4})(\d\d)(\d\d)_", log.name) for log in self.folder.glob(_LOGS))
        return {"-".join(day.groups()) for day in found if day}

    def transformers_versions(self) -> set[str]:
        """Those that the trainer was started with."""
        lists = (file.read_text("utf-8-sig", "replace") for file in self.folder.glob(f"{_LOGS}/{_PACKAGES}"))
        return {version for text in lists for version in re.findall(r"^transformers==(\d+\.\S+)", text, re.MULTILINE)}


def newest_checkpoint(folder: Path) -> Path | None:
    """The final model or else the last step's, if `folder` is a run. It says which, where there is a choice."""
    if not _configs(folder):
        return None
    names = sorted(file.relative_to(folder).as_posix() for file in folder.glob("*/*"))
    steps = sorted((int(step[1]), name) for name in names if (step := _STEP.fullmatch(name)))
    ordered = [name for _, name in steps] + [name for name in names if _FINAL.fullmatch(name)]
    if not ordered:  # A file that a person has named has no place in the order.
        return None
    if (count := sum(name.endswith((".pt", ".safetensors")) for name in names)) > 1:
        say(f"Taking {ordered[-1]}, of the run's {count} checkpoints. Name a file to take another.")
    return folder / ordered[-1]


def _configs(folder: Path) -> list[Path]:
    """The later one overrules: StarVLA itself loads config.yaml, so that is the one that people edit."""
    return [folder / name for name in (_FULL_CONFIG, _CONFIG) if (folder / name).is_file()]


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        return convert(yaml.safe_load(path.read_bytes()), dict[str, Any], str(path))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _over(base: dict[str, Any], top: dict[str, Any], depth: int = 4) -> dict[str, Any]:
    """Table by table, as deep as `_Config` goes. A null is an absent key."""
    merged = dict(base)
    for key, value in top.items():
        if isinstance(value, dict) and depth:
            below = base.get(key)
            merged[key] = _over(below if isinstance(below, dict) else {}, value, depth - 1)
        elif value is not None:
            merged[key] = value
    return merged
