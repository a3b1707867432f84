"""Everything that `--ckpt` can name."""

from pathlib import Path
from typing import Any, Literal

import torch

from twoam import hub
from twoam.config import suggest
from twoam.errors import InputError
from twoam_model import unsupported
from twoam_model.checkpoint import FORMAT, STARTER, Checkpoint
from twoam_model.families.registry import FAMILIES
from twoam_model.family import Options
from twoam_model.weights import read_file

_CANDIDATES = (
    "*.pt",
    "steps_*.safetensors",
    "checkpoints/*.pt",
    "checkpoints/*.safetensors",
    "checkpoints/*/*/model.safetensors",
)
"""A folder that is no family's run must hold just one of these."""


def open_checkpoint(
    name: str, conventions: Literal["libero", "raw"] | None = None, backbone: str | None = None, **more: Any
) -> Checkpoint:
    """`name` is `starter`, `random:NAME`, or a checkpoint: a file, folder or repository. The rest are `Options`."""
    options = Options(conventions, backbone, **more)
    if name.startswith("random:"):
        return _random(name.removeprefix("random:").lower(), options)
    path = STARTER if name == "starter" else _file(name)
    content = read_file(path)
    if content.get("format") == FORMAT:
        options.allow(f"{path}, which describes itself")
        return Checkpoint.from_content(content, str(path))
    if (family := next((family for family in FAMILIES if family.recognises(content)), None)) is None:
        if path.suffix.lower() == ".safetensors":
            unsupported.check_folder(path.parent)
        raise unsupported.file(path, content)
    checkpoint = Checkpoint(*family.load(path, content, options))
    checkpoint.model(f"{path} with the backbone {backbone}" if backbone else str(path))
    return checkpoint


def _random(workload: str, options: Options) -> Checkpoint:
    families = {name: family for family in FAMILIES for name in family.workloads}
    if workload not in families:
        raise InputError(f"there is no workload random:{workload}. {suggest(workload, [*families])}")
    empty = Checkpoint(*families[workload].workload(workload, options))
    return empty.randomized(torch.float32 if workload.startswith("tiny") else torch.bfloat16)


def _file(name: str) -> Path:
    unsupported.check_address(name)
    if not hub.is_repository(name) and not Path(name).is_dir():
        return Path(name)
    for family in FAMILIES:
        if found := family.find(hub.folder(name, list(family.files))):
            return found
    folder = hub.folder(name, [*_CANDIDATES, "checkpoints/*.json"])
    files = sorted(file for pattern in _CANDIDATES for file in folder.glob(pattern))
    if len(files) != 1:
        unsupported.check_folder(folder)
        raise InputError(f"{name} holds {len(files)} checkpoints, so name one file: {', '.join(map(str, files))}")
    return files[0]
