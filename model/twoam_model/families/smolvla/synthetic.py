"""SmolVLA at its published size and at a tiny one, for random weights."""

from typing import Any

from msgspec.structs import replace

from twoam.embodiment import Embodiment
from twoam_model.families.smolvla import lerobot
from twoam_model.families.smolvla.model import SmolVlaConfig
from twoam_model.family import Contents
from twoam_model.prefix_lm import synthetic
from twoam_model.prefix_lm.config import DecoderConfig, FlowConfig, SiglipConfig
from twoam_model.synthetic import small_tokenizer

_LLAMA: dict[str, Any] = {"norm_eps": 1e-5, "activation": "silu"}
_FULL = SmolVlaConfig(
    vision=SiglipConfig(blocks=12, width=768, heads=12, mlp_width=3072, patch=16, merge=4, projector_bias=False),
    language=DecoderConfig(layers=16, width=960, heads=15, kv_heads=5, head_dim=64, mlp_width=2560, **_LLAMA),
    expert=DecoderConfig(layers=16, width=720, heads=15, kv_heads=5, head_dim=64, mlp_width=2048, **_LLAMA),
    vocabulary=49_280,
    state_dim=8,
    cross_layers=tuple(range(1, 16, 2)),
)
_TINY = SmolVlaConfig(
    vision=SiglipConfig(blocks=1, width=32, heads=2, mlp_width=64, patch=8, merge=2, projector_bias=False),
    language=DecoderConfig(layers=2, width=128, heads=4, kv_heads=2, head_dim=32, mlp_width=128, **_LLAMA),
    expert=DecoderConfig(layers=2, width=96, heads=4, kv_heads=2, head_dim=32, mlp_width=96, **_LLAMA),
    flow=FlowConfig(steps=2),
    vocabulary=512,
    state_dim=8,
    cross_layers=(1,),
)
WORKLOADS = {"smolvla": (_FULL, 512), "tiny-smolvla": (_TINY, 64)}
"""What `random:NAME` means: the sizes, and the side of a view."""


def describe(name: str, embodiment: Embodiment | None) -> Contents:
    (config, side), robot = WORKLOADS[name], synthetic.embodiment(embodiment, rate_hz=30)
    config = replace(config, state_dim=robot.state_dim)
    spec = synthetic.spec(config, robot, side, lerobot.LETTERBOX, lerobot.prompt(48))
    return Contents(config, spec, small_tokenizer(), {})
