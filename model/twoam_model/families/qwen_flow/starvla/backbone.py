"""The Qwen3-VL that a run's `base_vlm` stands for. It is usually a path on its author's disk."""

import dataclasses
import os
import re
from pathlib import Path

from msgspec.structs import replace

from twoam.errors import InputError
from twoam_model.families.qwen_flow.qwen import Qwen
from twoam_model.families.qwen_flow.starvla.run import Run
from twoam_model.weights import Source

PREFIX = "qwen_vl_interface.model."
_TEXT = f"{PREFIX}model.language_model."
_PUBLISHERS = {
    r"Qwen3-VL-\d+B-(Instruct|Thinking)(-FP8)?": "Qwen",
    r"Qwen3-VL-4B-Instruct-Action": "StarVLA",
    r"Cosmos-Reason2-\d+B": "nvidia",
}


def open_backbone(run: Run, source: Source, name: str | None) -> Qwen:
    base_vlm = run.framework.qwenvl.base_vlm
    # Qwen2.5-VL has no key norms, and Qwen3.5's first layer has no such attention.
    if f"{_TEXT}layers.0.self_attn.k_norm.weight" not in source:
        raise InputError(f"{source.name} does not hold a whole Qwen3-VL, the only backbone that twoam has: {base_vlm}")
    qwen = Qwen.open(name or _locate(base_vlm, run.folder))
    # StarVLA's -Action backbones add rows for tokens that no prompt holds, so Qwen's own description serves them too.
    rows = max(qwen.language.vocabulary, len(source.peek(f"{_TEXT}embed_tokens.weight")))
    return dataclasses.replace(qwen, language=replace(qwen.language, vocabulary=rows))


def _locate(base_vlm: str, run: Path) -> str:
    # A relative path counts from StarVLA's checkout, and runs are usually somewhere inside that.
    for start in (Path(), *run.parents):
        if os.path.isfile(start / base_vlm / "config.json"):  # noqa: PTH113  # Path's raises in a stranger's home.
            return str(start / base_vlm)
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)(/snapshots/(\w+))?", base_vlm):
        return f"hf://{cached[1]}/{cached[2]}" + (f"@{cached[4]}" if cached[4] else "")
    name = Path(base_vlm).name
    for pattern, owner in _PUBLISHERS.items():
        if re.fullmatch(pattern, name, re.IGNORECASE):
            return f"hf://{owner}/{name}"
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", base_vlm):
        return f"hf://{base_vlm}"
    raise InputError(
        f"the checkpoint's backbone, {base_vlm}, is not here. Name its folder or id with --backbone. Only its "
        "description is read, so the model that it was tuned from will do"
    )
