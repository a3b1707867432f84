"""Checkpoints that twoam knows and cannot run: each is named, with the next step."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from twoam.config import read_json
from twoam.errors import InputError
from twoam_model.lerobot.folder import CONFIG, policy_type

_SUPPORTED = "twoam runs its own checkpoints, StarVLA's Qwen3-VL ones, and π0, π0.5 and SmolVLA from LeRobot or openpi"
_SERVE = "Serve it with its own code over openpi's websocket, and give twoam-run --policy openpi://HOST:PORT"
_JAX = (
    "is an openpi JAX (Orbax) checkpoint. Convert it with openpi's examples/convert_jax_model_to_pytorch.py, copy its "
    "`assets` folder into the result, and export that with --openpi-config"
)
_DEEPSPEED = "is a DeepSpeed checkpoint in shards. Join them with its zero_to_fp32.py, or use the run's final model"
_GR00T = f"is a GR00T checkpoint, which twoam does not run. {_SERVE}"
_FOLDERS = {
    "params/_METADATA": _JAX,
    "_METADATA": _JAX,
    "_CHECKPOINT_METADATA": _JAX,
    "params/manifest.ocdbt": _JAX,
    "zero_to_fp32.py": _DEEPSPEED,
    "*_model_states.pt": _DEEPSPEED,
    "*/*_model_states.pt": _DEEPSPEED,
    "experiment_cfg": _GR00T,
    "adapter_config.json": "is a PEFT adapter alone. Merge it into its base with merge_and_unload(), and save that",
}
"""A file that gives each kind of folder away."""


def lerobot_policy(path: Path, kind: str) -> InputError:
    return InputError(f"{path} is a LeRobot `{kind}` policy, and twoam runs pi0, pi05 and smolvla. {_SERVE}")


def check_address(name: str) -> None:
    if name.lower().startswith("gs://"):
        raise InputError(f"{name} must be downloaded first (gsutil -m cp -r). If it is openpi's own, it {_JAX}")


def check_folder(folder: Path) -> None:
    """Raise if `folder`, in which no checkpoint was recognised, is of a known kind."""
    for pattern, advice in _FOLDERS.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder} {advice}")
    if kind := policy_type(folder):
        if kind in ("pi0", "pi05", "smolvla"):
            raise InputError(f"{folder} lacks the model.safetensors of a LeRobot `{kind}`. Copy or download it again")
        raise lerobot_policy(folder, kind)
    if (folder / CONFIG).is_file() and (kind := read_json(folder / CONFIG).get("model_type")):
        gr00t = "gr00t" in str(kind).lower()
        raise InputError(f"{folder} {_GR00T}" if gr00t else f"{folder} is a `{kind}` model. {_SUPPORTED}. {_SERVE}")


def file(path: Path, content: Mapping[str, Any]) -> InputError:
    """The error for a file that no family recognises."""
    if "pytorch-lightning_version" in content:
        return InputError(
            f"{path} is a Lightning checkpoint. Load it in its own code, and save the policy. {_SUPPORTED}"
        )
    if "ds_version" in content:
        return InputError(f"{path} {_DEEPSPEED}")
    if content and all(isinstance(value, Tensor) for value in content.values()):
        what = f"a bare state dict of a model that twoam does not know, with tensors such as {min(content)}"
        return InputError(f"{path} is {what}. {_SUPPORTED}. {_SERVE}")
    return InputError(f"{path} is neither a twoam checkpoint nor one that it imports. {_SUPPORTED}")
