"""A training run's settings."""

import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from twoam.config import Settings, apply_change, convert, parse_change, read_toml, suggest
from twoam.embodiment import Wording
from twoam.errors import InputError
from twoam.messages import STANDARD_VIEWS
from twoam.spec import Contract
from twoam_train.contract import taught
from twoam_train.corruption import Chance, Corruption
from twoam_train.data.settings import DataSettings

SHIPPED = Path(__file__).parent / "configs"
_STARTER_V1 = {
    "twoam_train.starter:StarterSource": "twoam_train.starter.source:StarterSource",
    "twoam_train.starter_tokens:tokenizer": "twoam_train.starter.tokens:tokenizer",
    "twoam_train.starter_tokens:initialise": "twoam_train.starter.tokens:initialise",
}

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[float, Meta(ge=0)]


class ModelSettings(Settings, frozen=True):
    """Where the weights start: from `start`, from `backbone` alone, or else from scratch."""

    start: str | None = None
    """A twoam or StarVLA checkpoint."""
    backbone: str | None = None
    """A Qwen3-VL folder or hub id."""
    conventions: Literal["libero", "raw"] | None = None
    """What a StarVLA checkpoint was trained with."""
    starvla: dict[str, Any] | None = None
    """The keys of `twoam-export --starvla`."""
    sizes: dict[str, Any] = msgspec.field(default_factory=dict)
    """Fields of `ModelConfig`."""
    prompt: dict[str, Any] = msgspec.field(default_factory=dict)
    """Fields of `PromptSpec`."""
    tune: Literal["full", "lora", "frozen"] = "full"
    """How the backbone learns. The expert always learns in full."""
    lora_rank: Count = 32
    freeze: tuple[str, ...] = ()
    """Glob patterns of further parameters to leave as they are."""
    tokenizer: str | None = None
    """`module:function` that returns tokenizer JSON, for a model from scratch."""
    initialise: str | None = None
    """`module:function` that is given a model from scratch and its tokenizer, and may set weights."""


class TrainSettings(Settings, frozen=True):
    steps: Count = 10_000
    batch: Count = 32
    """Samples in one forward pass of one process."""
    accumulate: Count = 1
    seed: Annotated[int, Meta(ge=0)] = 0
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: Amount = 1e-4
    muon_lr: Amount = 0.02
    backbone_lr_scale: Amount = 1.0
    weight_decay: Amount = 0.01
    warmup_steps: Annotated[int, Meta(ge=0)] = 100
    decay_fraction: Chance = 0.5
    """The share of the run, at its end, over which the rate falls to zero."""
    max_grad_norm: Annotated[float, Meta(gt=0)] = 1.0
    ema: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    """Above 0, the checkpoint holds a moving average of the weights with this decay."""
    flow_samples: Count = 4
    """Draws of noise and time for each pass through the backbone."""
    pin_probability: Chance = 0.5
    aux_weight: Amount = 1.0
    view_aux_weight: Amount = 1.0
    bf16: bool = True
    compile: bool = False
    recompute: bool = False
    """Recompute each block's activations in the backward pass, to save memory."""
    workers: Annotated[int, Meta(ge=0)] = 0
    log_every: Count = 20
    save_every: Count = 1000
    keep: Annotated[int, Meta(ge=0)] = 3
    """How many of the saves before the last stay in `earlier/`."""
    save_dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """The precision of `model.pt`. What a run resumes from is always exact."""


Side = Annotated[int, Meta(ge=16, le=1024, multiple_of=8)]


class EyesSettings(Settings, frozen=True):
    """For `twoam-train --eyes`, which also reads `seed` and `bf16` from `[train]`."""

    image_size: tuple[Side, Side] = (96, 96)
    width: Count = 24
    """Channels at the finest scale."""
    steps: Annotated[int, Meta(ge=40)] = 3000
    batch: Annotated[int, Meta(ge=2)] = 48
    lr: Amount = 4e-3


# SmolVLA reads 48 tokens, and spends one on each digit and each space before a number. A hundredth of the image is
# still finer than the noise on a point.
SHORT_HINTS = Wording(grasp="grasp {x} {y}", place="place {x} {y}", move="move {x} {y}", point_range=100)


class LeRobotSettings(Settings, frozen=True):
    """For `twoam-train --lerobot`, which also reads `[corruption]`, and `seed` from `[train]`."""

    tasks: Literal["instructions", "commands"] = "instructions"
    """Each frame's task: its episode's instruction, or its corrupted steering command."""
    hints: Wording = SHORT_HINTS
    mirrored: bool = False
    """Store the mirror image of each view, for a base model that was trained on those."""
    max_tokens: Annotated[int, Meta(ge=0, le=4096)] = 48
    """A task must fit a SmolVLA's prompt of this length. 0 checks nothing."""
    tokenizer: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


class Config(Settings, frozen=True):
    data: DataSettings
    model: ModelSettings = ModelSettings()
    contract: dict[str, Any] = msgspec.field(default_factory=dict)
    """Fields of `Contract`, laid over those of the data and of `model.start`."""
    corruption: Corruption = Corruption()
    train: TrainSettings = TrainSettings()
    eyes: EyesSettings = EyesSettings()
    lerobot: LeRobotSettings = LeRobotSettings()

    def final_contract(self, start: Contract | None = None) -> Contract:
        contract = taught(self.contract, self.data.sets, start)
        if "max_pinned" not in self.contract:
            pinned = contract.horizon // 2 if self.train.pin_probability else 0
            return msgspec.structs.replace(contract, max_pinned=pinned)
        if contract.max_pinned >= contract.horizon or (contract.max_pinned and not self.train.pin_probability):
            raise InputError("contract.max_pinned must be below the horizon, and 0 if train.pin_probability is 0")
        return contract


def load_config(name: str, overrides: Sequence[str] = ()) -> Config:
    """The TOML file or shipped config called `name`, with each `table.key=value` of `overrides` applied."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.toml"))}
    path = Path(name) if Path(name).is_file() else shipped.get(name)
    if path is None:
        raise InputError(f"`{name}` is neither a file nor a config that ships with twoam. {suggest(name, [*shipped])}")
    tables = read_toml(path)
    for override in overrides:
        apply_change(tables, *parse_change(override))
    return upgraded(convert(tables, Config, name))


def upgraded(config: Config) -> Config:
    """A version 1 config, as also in its run folder: the starter's functions have moved, and a contract has parts."""
    replace, moved = msgspec.structs.replace, _STARTER_V1.get
    data, model = config.data, config.model
    functions = {key: moved(name, name) for key in ("tokenizer", "initialise") if (name := getattr(model, key))}
    source = data.source and moved(data.source, data.source)
    said_nothing = [("action_space", "absolute_pose"), ("action_dim", 8), ("cameras", list(STANDARD_VIEWS))]
    contract = {key: value for key, value in config.contract.items() if (key, value) not in said_nothing}
    return replace(config, contract=contract, data=replace(data, source=source), model=replace(model, **functions))


def find_function(key: str, reference: str) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{key} must name a `module:function`, and `{reference}` does not: {error}") from None
