"""Checkpoints with random weights, for benchmarks and tests. They need no download and never drive hardware."""

import dataclasses

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from twoam.codec import ACTION_FEATURES, STATE_FEATURES
from twoam.prompt import IMAGE_END, IMAGE_START, IMAGE_TOKEN
from twoam.spec import Contract, PromptSpec, Spec, Stats
from twoam_model.checkpoint import Checkpoint
from twoam_model.families.qwen_flow.config import ExpertConfig, LanguageConfig, ModelConfig, VisionConfig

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

_POOL = 1 << 20
_MARKERS = ["<|im_start|>", "<|im_end|>", IMAGE_START, IMAGE_END, IMAGE_TOKEN]
_WORDS = """user assistant grasp place move pick put lift up down back it the a an and then on onto in into to from of
    with bowl plate bottle basket cream cheese cup cube block drawer table black red blue left right empty center"""


def small_tokenizer() -> str:
    """A byte-level tokenizer that splits commands about as Qwen's does: a token for each common word and digit."""
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    space = "Ġ"
    vocabulary += [f"{space}(", *(start + word for word in _WORDS.split() for start in ("", space))]
    numbered = {token: index for index, token in enumerate(dict.fromkeys(vocabulary))}
    tokenizer = Tokenizer(models.BPE(numbered, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_MARKERS)
    return tokenizer.to_str()


def describe(config: ModelConfig, image_size: tuple[int, int], buckets: tuple[int, ...]) -> Checkpoint:
    """A checkpoint with no weights yet, whose actions stay within centimetres of the present pose."""
    horizon = config.expert.horizon
    spec = Spec(
        contract=Contract(image_size=image_size, horizon=horizon, max_pinned=horizon // 2, weights="random"),
        prompt=PromptSpec(view_grid=config.vision.grid(image_size), buckets=buckets),
        action_stats=Stats((0.0,) * (ACTION_FEATURES - 1) + (0.5,), (0.01,) * 3 + (0.02,) * 3 + (0.25,)),
        state_stats=Stats((0.0,) * STATE_FEATURES, (1.0,) * STATE_FEATURES),
    )
    return Checkpoint(config, spec, small_tokenizer(), {})


def randomize(empty: Checkpoint, dtype: torch.dtype = torch.float32, seed: int = 0) -> Checkpoint:
    with torch.device("meta"):
        model = empty.untrained_model()
    return dataclasses.replace(empty, weights=random_weights(model, dtype, seed))


def random_weights(module: torch.nn.Module, dtype: torch.dtype, seed: int = 0) -> dict[str, torch.Tensor]:
    """A state dict for `module`, which may be on the meta device, of uniform weights that keep activations small."""
    shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
    generator = torch.Generator().manual_seed(seed)
    # Drawing 4.4 billion numbers takes a minute. Copying stretches of one pool takes seconds.
    pool = torch.empty(_POOL, dtype=dtype).uniform_(-1, 1, generator=generator)
    weights = {}
    for name, shape in shapes.items():
        weights[name] = values = torch.empty(shape, dtype=dtype)
        scale = 0.1 if len(shape) == 1 else 1.0 if "embed" in name and "language" in name else shape[1:].numel() ** -0.5
        for piece in values.view(-1).split(_POOL // 2):
            start = int(torch.randint(_POOL // 2, (), generator=generator))
            torch.mul(pool[start : start + len(piece)], scale, out=piece)
        if len(shape) == 1 and name.endswith("weight"):  # Only a norm has a one-dimensional weight.
            values += 1
    return weights
