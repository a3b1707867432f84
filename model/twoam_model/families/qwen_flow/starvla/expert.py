"""StarVLA's flow-matching heads as twoam's expert."""

import torch
from msgspec.structs import replace
from torch import Tensor

from twoam_model.families.qwen_flow.config import ExpertConfig, ModelConfig
from twoam_model.families.qwen_flow.starvla.run import Framework
from twoam_model.weights import Source

_HEAD, _DIT = "action_model.", "action_model.model."
_BLOCKS = f"{_DIT}transformer_blocks."
STATE_ENCODER = f"{_HEAD}state_encoder."


def expert_config(source: Source, framework: Framework, interleaved: bool, takes_state: bool) -> ExpertConfig:
    """Sizes come from the tensors, as released configs often disagree with them. The defaults are StarVLA's."""
    head, gr00t = framework.action_model, framework.name == "QwenGR00T"
    width, action_dim = source.peek(f"{_HEAD}action_encoder.layer1.weight").shape
    head_dim = head.diffusion_model_cfg.attention_head_dim or (
        48 if gr00t and head.action_model_type == "DiT-L" else 64
    )
    window = head.future_action_window_size
    config = ExpertConfig(
        blocks=source.count(_BLOCKS),
        width=width,
        heads=max(1, width // head_dim),
        self_attention=interleaved,
        layerwise=not gr00t,
        project_context="project_layers.0.1.weight" in source,
        output_width=len(source.peek(f"{_DIT}proj_out_2.weight")) if gr00t else None,
        decoder_width=len(source.peek(f"{_HEAD}action_decoder.layer1.weight")),
        # Without self-attention no action ever sees the learned tokens.
        learned_tokens=len(source.peek(f"{_HEAD}future_tokens.weight")) if interleaved else 0,
        state_dim=None,
        action_dim=action_dim,
        horizon=head.action_horizon or ((8 if gr00t else 16) if window is None else window + 1),
        flow_steps=head.num_inference_timesteps,
        time_buckets=head.num_timestep_buckets,
    )
    if not takes_state or framework.name == "QwenPI_v3":  # That one reads the state as text.
        return config
    state_width, state_dim = source.peek(f"{STATE_ENCODER}layer1.weight").shape
    return replace(config, state_dim=state_dim, state_width=state_width)


def take_expert(source: Source, config: ModelConfig, has_positions: bool) -> dict[str, Tensor]:
    expert, width = config.expert, config.expert.width
    modules = {
        "time_embedding.up": [f"{_DIT}timestep_encoder.timestep_embedder.linear_1"],
        "time_embedding.down": [f"{_DIT}timestep_encoder.timestep_embedder.linear_2"],
        "action_in": [f"{_HEAD}action_encoder.layer1"],
        "time_mix": [f"{_HEAD}action_encoder.layer2"],
        "action_out": [f"{_HEAD}action_encoder.layer3"],
        "decoder.up": [f"{_HEAD}action_decoder.layer1"],
        "decoder.down": [f"{_HEAD}action_decoder.layer2"],
    }
    if expert.output_width:
        modules |= {"output_modulation": [f"{_DIT}proj_out_1"], "output": [f"{_DIT}proj_out_2"]}
    if expert.state_dim:
        modules |= {"state_encoder.up": [f"{STATE_ENCODER}layer1"], "state_encoder.down": [f"{STATE_ENCODER}layer2"]}
    for index in range(expert.blocks):
        q, k, v = "attn1.to_q", "attn1.to_k", "attn1.to_v"
        parts = {"modulation": ["norm1.linear"], "out": ["attn1.to_out.0"]}
        parts |= {"mlp.up": ["ff.net.0.proj"], "mlp.down": ["ff.net.2"]}
        parts |= {"q": [q], "kv": [k, v]} if index in config.taps else {"qkv": [q, k, v]}
        modules |= {f"blocks.{index}.{ours}": [f"{_BLOCKS}{index}.{n}" for n in names] for ours, names in parts.items()}
        if expert.project_context and index in config.taps:
            modules |= {f"blocks.{index}.project.{part}": [f"project_layers.{index}.{part}"] for part in (0, 1)}
    weights: dict[str, Tensor] = {}
    for ours, theirs in modules.items():
        weights |= source.module(ours, *theirs)

    # One matrix mixes [action, time]. Apart, time's half can be computed at export.
    weights["action_mix.weight"], weights["time_mix.weight"] = map(torch.clone, weights["time_mix.weight"].chunk(2, 1))
    if expert.output_width:  # Their output AdaLN is (shift, scale), unlike their blocks'.
        for name in ("output_modulation.weight", "output_modulation.bias"):
            weights[name] = weights[name].roll(width, dims=0)
    if expert.learned_tokens:
        weights["learned"] = source.take(f"{_HEAD}future_tokens.weight")
    if has_positions:
        weights["positions"] = source.take(f"{_HEAD}position_embedding.weight")[: expert.horizon].clone()
    else:
        weights["positions"] = torch.zeros(expert.horizon, width)
    source.drop(STATE_ENCODER, f"{_HEAD}future_tokens.", f"{_DIT}proj_out_", "project_layers.")
    return {f"expert.{name}": tensor for name, tensor in weights.items()}
