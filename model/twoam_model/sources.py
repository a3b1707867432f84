"""Everything that `--ckpt` can name."""

from pathlib import Path

import torch

from twoam import hub
from twoam.config import suggest
from twoam.errors import InputError
from twoam_model.checkpoint import FORMAT, STARTER, Checkpoint
from twoam_model.families.qwen_flow import starvla, synthetic
from twoam_model.weights import read_file


def open_checkpoint(
    name: str, conventions: starvla.Conventions | None = None, backbone: str | None = None
) -> Checkpoint:
    """`name` is `starter`, `random:NAME`, or a twoam or StarVLA checkpoint: a file, folder or repository."""
    if name.startswith("random:"):
        if (workload := name.removeprefix("random:").lower()) not in synthetic.WORKLOADS:
            raise InputError(f"there is no workload {name}. {suggest(workload, list(synthetic.WORKLOADS))}")
        dtype = torch.float32 if workload == "tiny" else torch.bfloat16
        return synthetic.randomize(synthetic.describe(*synthetic.WORKLOADS[workload]), dtype)
    path = STARTER if name == "starter" else _file(name)
    content = read_file(path)
    if starvla.is_starvla(content):
        return starvla.import_starvla(path, content, conventions, backbone)
    if content.get("format") != FORMAT:
        raise InputError(f"{path} is neither a twoam checkpoint nor a StarVLA Qwen3-VL one")
    if conventions or backbone:
        raise InputError(f"{path} describes itself. --conventions and --backbone are for StarVLA checkpoints")
    return Checkpoint.from_content(content, str(path))


def _file(name: str) -> Path:
    if not hub.is_repository(name) and not Path(name).is_dir():
        return Path(name)
    folder = hub.folder(name, ["*.pt", "*.safetensors", "config.yaml", "dataset_statistics.json"])
    patterns = ("*.pt", "checkpoints/*.pt", "checkpoints/*.safetensors")
    files = sorted(file for pattern in patterns for file in folder.glob(pattern))
    if len(files) != 1:
        raise InputError(f"{name} holds {len(files)} checkpoints, so name one file: {', '.join(map(str, files))}")
    return files[0]
