"""π0 and π0.5 at their published sizes and at tiny ones, for random weights."""

from msgspec.structs import replace

from twoam.embodiment import Embodiment
from twoam.spec import Letterbox
from twoam_model.families.pi import prompts
from twoam_model.families.pi.model import PiConfig
from twoam_model.families.pi.tensors import GEMMA, VISION_HEADS
from twoam_model.family import Contents
from twoam_model.prefix_lm import synthetic
from twoam_model.prefix_lm.config import DecoderConfig, FlowConfig, SiglipConfig
from twoam_model.synthetic import small_tokenizer

_FULL = PiConfig(
    vision=SiglipConfig(blocks=27, width=1152, heads=VISION_HEADS, mlp_width=4304, patch=14),
    language=DecoderConfig(layers=18, width=2048, heads=8, head_dim=256, mlp_width=16384, **GEMMA),
    expert=DecoderConfig(layers=18, width=1024, heads=8, head_dim=256, mlp_width=4096, **GEMMA),
    vocabulary=257_152,
    state_dim=None,
)
_TINY = PiConfig(
    vision=SiglipConfig(blocks=1, width=32, heads=2, mlp_width=64, patch=14),
    language=DecoderConfig(layers=2, width=128, heads=4, head_dim=32, mlp_width=128, **GEMMA),
    expert=DecoderConfig(layers=2, width=96, heads=4, head_dim=32, mlp_width=96, **GEMMA),
    flow=FlowConfig(steps=2),
    vocabulary=512,
    state_dim=None,
)
WORKLOADS = {"pi05": (_FULL, 224), "pi0": (_FULL, 224), "tiny-pi05": (_TINY, 56), "tiny-pi0": (_TINY, 56)}
"""What `random:NAME` means: the sizes, and the side of a view."""


def describe(name: str, embodiment: Embodiment | None) -> Contents:
    (config, side), robot = WORKLOADS[name], synthetic.embodiment(embodiment, rate_hz=20)
    prompt = prompts.with_state(200, robot.state_dim)
    if name.endswith("pi0"):
        config, prompt = replace(config, state_dim=robot.state_dim), prompts.lerobot_stateless(48)
    tokenizer = small_tokenizer([prompts.BOS], "Task State Action")
    return Contents(config, synthetic.spec(config, robot, side, Letterbox(), prompt), tokenizer, {})
