"""Checkpoints with random weights, for benchmarks and tests. They need no download and never drive hardware."""

from twoam.codec import ACTION_FEATURES, STATE_FEATURES
from twoam.spec import Contract, PromptSpec, Spec, Stats
from twoam_model.families.qwen_flow.config import ExpertConfig, LanguageConfig, ModelConfig, VisionConfig
from twoam_model.family import Contents
from twoam_model.synthetic import small_tokenizer

REFERENCE_COMMAND_TOKENS = 57
"""With the 135 tokens up to the command, the reference workload's prompt is always 192 long."""

_LAYERWISE = ExpertConfig(
    blocks=36,
    width=1024,
    heads=16,
    self_attention=False,
    layerwise=True,
    project_context=True,
    output_width=None,
    learned_tokens=0,
    state_dim=None,
)
_TINY = ModelConfig(
    vision=VisionConfig(blocks=2, width=32, heads=2, mlp_width=64, position_side=6, deepstack=(0,)),
    language=LanguageConfig(
        layers=2, width=128, heads=4, kv_heads=2, head_dim=32, mlp_width=128, vocabulary=512, mrope_section=(6, 5, 5)
    ),
    expert=ExpertConfig(
        blocks=2, width=128, heads=2, output_width=32, decoder_width=32, learned_tokens=2, state_width=32, flow_steps=2
    ),
)
WORKLOADS = {
    "4b": (ModelConfig(), (256, 256), (REFERENCE_COMMAND_TOKENS,)),
    "4b-layerwise": (ModelConfig(expert=_LAYERWISE), (256, 256), (REFERENCE_COMMAND_TOKENS,)),
    "4b-10step": (ModelConfig(expert=ExpertConfig(flow_steps=10)), (256, 256), (REFERENCE_COMMAND_TOKENS,)),
    "tiny": (_TINY, (64, 64), (32, 64)),
}
"""What `random:NAME` means: the config, the image size and the command buckets."""


def describe(config: ModelConfig, image_size: tuple[int, int], buckets: tuple[int, ...]) -> Contents:
    """A checkpoint with no weights yet, whose actions stay within centimetres of the present pose."""
    horizon = config.expert.horizon
    spec = Spec(
        contract=Contract(image_size=image_size, horizon=horizon, max_pinned=horizon // 2, weights="random"),
        prompt=PromptSpec(view_grid=config.vision.grid(image_size), buckets=buckets),
        action_stats=Stats((0.0,) * (ACTION_FEATURES - 1) + (0.5,), (0.01,) * 3 + (0.02,) * 3 + (0.25,)),
        state_stats=Stats((0.0,) * STATE_FEATURES, (1.0,) * STATE_FEATURES),
    )
    return Contents(config, spec, small_tokenizer(), {})
