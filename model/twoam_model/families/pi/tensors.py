"""π0's and π0.5's tensors, which LeRobot and openpi name alike, to twoam's config and weights."""

from typing import Any

from torch import Tensor

from twoam.errors import InputError
from twoam_model.families.pi.model import PiConfig
from twoam_model.prefix_lm import decoder, expert, siglip
from twoam_model.prefix_lm.config import DecoderConfig, FlowConfig
from twoam_model.weights import Source

ROOT = "paligemma_with_expert."
VISION_HEADS = 16
GEMMA: dict[str, Any] = {"kv_heads": 1, "norm_eps": 1e-6, "activation": "tanh_gelu"}

_PALIGEMMA, _EXPERT = f"{ROOT}paligemma", f"{ROOT}gemma_expert.model"
_TOWER, _LANGUAGE = f"{_PALIGEMMA}.model.vision_tower", f"{_PALIGEMMA}.model.language_model"


def is_pi05(source: Source) -> bool:
    return f"{_EXPERT}.norm.dense.weight" in source


def is_bf16(source: Source) -> bool:
    return source.peek(f"{_LANGUAGE}.layers.0.self_attn.k_proj.weight").element_size() == 2


def take(
    source: Source, pi05: bool, state_dim: int, flow: FlowConfig, bf16_frequencies: bool
) -> tuple[PiConfig, dict[str, Tensor]]:
    """Sizes come from the tensors, as a config only names a variant."""
    if pi05 != is_pi05(source):
        found, expected = ("π0", "π0.5") if pi05 else ("π0.5", "π0")
        raise InputError(f"{source.name} holds the weights of {found}, and its config is for {expected}")
    source.rename(f"{_TOWER}.vision_model.", f"{_TOWER}.")  # transformers 5 removed that level.
    # The two were tied, and a file then holds either.
    table = next((key for key in [f"{_LANGUAGE}.embed_tokens.weight"] if key in source), f"{_PALIGEMMA}.lm_head.weight")
    config = PiConfig(
        vision=siglip.measure(source, _TOWER, VISION_HEADS),
        language=_gemma(source, _LANGUAGE),
        expert=_gemma(source, _EXPERT),
        flow=flow,
        vocabulary=source.shape(table)[0],
        state_dim=None if pi05 else state_dim,
        bf16_frequencies=bf16_frequencies,
    )
    if config.expert.layers != config.language.layers:
        raise InputError(f"{source.name} has {config.language.layers} layers, and {config.expert.layers} in its expert")
    weights = decoder.take_prefix(source, _LANGUAGE, config.language.layers)
    weights |= _pi05_expert(source, config) if pi05 else _pi0_expert(source, config, state_dim)
    weights |= {
        name: 1 + gain.float() for name, gain in weights.items() if name.endswith("norm.weight")
    }  # Gemma's way.
    weights |= siglip.take(source, _TOWER, f"{_PALIGEMMA}.model.multi_modal_projector.linear", config.vision)
    weights |= {"embedding.weight": source.take(table)} | expert.take_ends(source)
    source.drop(f"{_PALIGEMMA}.lm_head.", f"{ROOT}gemma_expert.lm_head.")
    source.finish()
    return config, weights


def _gemma(source: Source, model: str) -> DecoderConfig:
    queries, head_dim = (source.shape(f"{model}.layers.0.self_attn.{name}_proj.weight")[0] for name in "qk")
    return DecoderConfig(**decoder.sizes(source, model), heads=queries // head_dim, head_dim=head_dim, **GEMMA)


def _pi0_expert(source: Source, config: PiConfig, state_dim: int) -> dict[str, Tensor]:
    weights = expert.take_mixer(source) | expert.take_state(source, "expert.state_in", state_dim)
    for index in config.taps:
        parts = decoder.ATTENTION | decoder.MLP | decoder.NORMS
        weights |= source.modules(f"expert.layers.{index}", f"{_EXPERT}.layers.{index}", parts, bias=False)
    return weights | source.module("expert.norm", f"{_EXPERT}.norm", bias=False)


def _pi05_expert(source: Source, config: PiConfig) -> dict[str, Tensor]:
    weights = source.module("expert.time_embedding.up", "time_mlp_in")
    weights |= source.module("expert.time_embedding.down", "time_mlp_out")
    modulation = {"modulation": [f"{norm}.dense" for (norm,) in decoder.NORMS.values()]}
    for index in config.taps:
        layer = f"expert.layers.{index}", f"{_EXPERT}.layers.{index}"
        weights |= source.modules(*layer, decoder.ATTENTION | decoder.MLP, bias=False)
        weights |= source.modules(*layer, modulation)
    return weights | source.module("expert.modulation", f"{_EXPERT}.norm.dense")
