"""π0 and π0.5 in openpi's PyTorch form. What they take and give stands only in openpi's training configs."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from twoam.config import Settings, convert, read_json, read_toml, suggest
from twoam.embodiment.description import CameraName
from twoam.errors import InputError
from twoam.spec import Count, Letterbox, Stats
from twoam_model.families.pi import prompts, tensors
from twoam_model.family import Contents, Index, Options
from twoam_model.prefix_lm.config import FlowConfig
from twoam_model.prefix_lm.description import describe, embodied
from twoam_model.weights import Source

_EPS = 1e-6
_IMAGE_SIZE = (224, 224)
_STATS = "norm_stats.json"


class TrainingConfig(Settings, frozen=True, kw_only=True):
    """What inference needs of one of openpi's. A user's own is a TOML file with these keys."""

    pi05: bool
    cameras: Annotated[tuple[CameraName, ...], Meta(min_length=1)]
    """Those that are not masked, in the order of base_0_rgb, left_wrist_0_rgb and right_wrist_0_rgb."""
    state_dim: Count
    action_dim: Count
    action_horizon: Count
    executed: Count
    """What openpi's example client for that robot plays of a chunk."""
    delta_columns: tuple[Index, ...] = ()
    """Where the mask of `DeltaActions` is true."""
    discrete_state_input: bool | None = None
    max_token_len: Count | None = None
    asset_id: str | None = None
    """Which statistics, if the checkpoint has several."""


_LIBERO = TrainingConfig(
    pi05=False,
    cameras=("image", "wrist_image"),
    state_dim=8,
    action_dim=7,
    action_horizon=50,
    executed=5,
    asset_id="physical-intelligence/libero",
)
_DROID = TrainingConfig(
    pi05=False,
    cameras=("exterior_image_1_left", "wrist_image_left"),
    state_dim=8,
    action_dim=8,
    action_horizon=10,
    executed=8,
    asset_id="droid",
)
_JOINT_POSITIONS = replace(_DROID, delta_columns=tuple(range(7)))
CONFIGS = {
    "pi0_libero": replace(_LIBERO, delta_columns=tuple(range(6))),
    "pi05_libero": replace(_LIBERO, pi05=True, action_horizon=10, discrete_state_input=False),
    "pi0_droid": _DROID,
    "pi05_droid": replace(_DROID, pi05=True, action_horizon=15),
    "pi05_droid_finetune": replace(_DROID, pi05=True, action_horizon=16),
    "pi05_full_droid_finetune": replace(_JOINT_POSITIONS, pi05=True, action_horizon=16),
    "pi05_droid_jointpos_polaris": replace(_JOINT_POSITIONS, pi05=True, action_horizon=15),
    "pi0_droid_jointpos_polaris": replace(_JOINT_POSITIONS, max_token_len=100),
    "pi0_droid_jointpos_100k_polaris": replace(_JOINT_POSITIONS, max_token_len=100),
    "paligemma_diffusion_droid": _DROID,
}
_LORA = (
    "openpi's converter drops LoRA weights without a word, which leaves the base model. Merge them into the JAX "
    "weights before converting, and pass the config without LoRA. Or serve it with openpi, and use --policy openpi://"
)
_REFUSED = {
    "lora": _LORA,
    "low_mem": _LORA,
    "fast": "twoam does not run models that give actions as tokens. Serve it with openpi, and use --policy openpi://",
    "aloha": "twoam lacks openpi's conversions of ALOHA's joints. Serve it with openpi, and use --policy openpi://",
}


class _Conversion(Struct):
    """The `config.json` of openpi's converter. Its PyTorch trainer writes none."""

    action_horizon: int | None = None
    paligemma_variant: str = ""
    action_expert_variant: str = ""


class _Statistics(Struct):
    mean: list[float]
    std: list[float]
    q01: list[float] | None = None
    q99: list[float] | None = None


class _StatisticsFile(Struct):
    norm_stats: dict[str, _Statistics]


def load(path: Path, source: Source, options: Options) -> Contents:
    if options.openpi_config is None:
        raise InputError(
            f"{path} holds π0 or π0.5 weights with no LeRobot config.json. If LeRobot saved them, copy its whole "
            f"folder. If openpi did, pass the config that it was trained with: --openpi-config {'|'.join(CONFIGS)}, "
            "or a TOML file that describes your own"
        )
    options.allow("an openpi checkpoint", "embodiment", "tokenizer", "openpi_config")
    training, file = _training_config(options.openpi_config), path / "config.json"
    converted = convert(read_json(file) if file.is_file() else {}, _Conversion, str(file))
    if "lora" in converted.paligemma_variant + converted.action_expert_variant:
        raise InputError(f"{path} was trained with LoRA. {_LORA}")
    # JAX keeps the rotary frequencies in fp32. openpi's PyTorch trainer, which leaves metadata.pt, rounds them.
    rounded = (path / "metadata.pt").is_file() and tensors.is_bf16(source)
    flow = FlowConfig(width=source.shape("action_out_proj.weight")[0])
    config, weights = tensors.take(source, training.pi05, training.state_dim, flow, rounded)
    if converted.action_horizon not in (None, training.action_horizon):
        raise InputError(
            f"{path} was converted with an action_horizon of {converted.action_horizon}, and {options.openpi_config} "
            f"has {training.action_horizon}. Pass the config that it was trained and converted with"
        )
    state, action = _statistics(path, training)
    limit = training.max_token_len or (200 if training.pi05 else 48)
    as_text = training.pi05 if training.discrete_state_input is None else training.discrete_state_input
    spec = describe(
        config,
        cameras=training.cameras,
        image_size=_IMAGE_SIZE,
        letterbox=Letterbox(antialias=True),
        prompt=prompts.with_state(limit, training.state_dim) if as_text else prompts.openpi_stateless(limit),
        horizon=training.action_horizon,
        executed=training.executed,
        state=state,
        action=action,
        relative=training.delta_columns,
    )
    spec = embodied(spec, options.embodiment)
    return Contents(config, spec, prompts.read_tokenizer(options.tokenizer or prompts.TOKENIZER), weights)


def _training_config(name: str) -> TrainingConfig:
    """One of `CONFIGS`, or a TOML file. With `base = "NAME"`, a file changes one of them."""
    if not Path(name).is_file():
        return _known(name)
    tables = read_toml(Path(name))
    base = msgspec.to_builtins(_known(str(tables.pop("base")))) if "base" in tables else {}
    return convert(base | tables, TrainingConfig, name)


def _known(name: str) -> TrainingConfig:
    if name.lower() in CONFIGS:
        return CONFIGS[name.lower()]
    advice = f"{suggest(name, [*CONFIGS])} For your own config, give a TOML file (see docs/checkpoints.md)"
    raise InputError(
        f"`{name}` is neither a file nor an openpi config that twoam runs. "
        + next((reason for word, reason in _REFUSED.items() if word in name.lower()), advice)
    )


def _statistics(path: Path, training: TrainingConfig) -> tuple[Stats, Stats]:
    """Of the state and of the actions. A user's data set has an id of its own, so a lone file counts."""
    files = sorted((path / "assets").rglob(_STATS))
    if not files:
        raise InputError(
            f"{path} has no assets/…/{_STATS}, as openpi's converter often leaves it behind. Copy the `assets` folder "
            "of the JAX checkpoint there"
        )
    ids = {file.parent.relative_to(path / "assets").as_posix(): file for file in files}
    if (file := files[0] if len(files) == 1 else ids.get(training.asset_id or "")) is None:
        raise InputError(f"{path} has statistics for {', '.join(ids)}. Name one as `asset_id` in a config file")
    found = convert(read_json(file), _StatisticsFile, str(file)).norm_stats

    def stats(key: str, width: int) -> Stats:
        kinds = ("q01", "q99") if training.pi05 else ("mean", "std")
        rows = [getattr(found.get(key), kind, None) or [] for kind in kinds]
        if min(map(len, rows)) < width:
            raise InputError(f"{file} lacks {width} numbers for {' and '.join(kinds)} of `{key}`")
        first, second = (np.array(row[:width]) for row in rows)  # Any more are padding.
        scale = (second - first + _EPS) / 2 if training.pi05 else second + _EPS
        return Stats(tuple((first + scale * training.pi05).tolist()), tuple(scale.tolist()))

    return stats("state", training.state_dim), stats("actions", training.action_dim)
