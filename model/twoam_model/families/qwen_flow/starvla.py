"""StarVLA's Qwen3-VL flow-matching checkpoints (QwenGR00T, QwenPI and QwenPI_v3) as twoam checkpoints."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import yaml
from torch import Tensor

from twoam.embodiment import Numbers
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS
from twoam.spec import Contract, PromptSpec, Spec, Stats
from twoam_model.families.qwen_flow.config import ExpertConfig, ModelConfig
from twoam_model.families.qwen_flow.qwen import Qwen
from twoam_model.family import Contents
from twoam_model.weights import Source

Conventions = Literal["libero", "raw"]

FRAMEWORKS = ("QwenGR00T", "QwenPI", "QwenFM", "QwenPI_v3")  # QwenFM is another name for QwenPI.
_BACKBONE, _HEAD, _DIT = "qwen_vl_interface.model.", "action_model.", "action_model.model."
_BLOCKS = f"{_DIT}transformer_blocks."
_LIBERO_IMAGE_SIZE = (224, 224)


def is_starvla(content: Mapping[str, Any]) -> bool:
    return any(key.startswith(_BACKBONE) for key in content)


def import_starvla(
    path: Path, content: dict[str, Any], conventions: Conventions | None, backbone: str | None = None
) -> Contents:
    """`content` is the file at `path`, which lies in the `checkpoints` folder of a StarVLA run."""
    if conventions is None:
        raise InputError(
            f"{path} is a StarVLA checkpoint, which does not record its conventions. Pass --conventions libero "
            "(trained on LIBERO's delta actions) or --conventions raw (normalised actions, which drive no robot)"
        )
    run = path.absolute().parent.parent
    settings = _read(run / "config.yaml")
    try:
        framework, data = settings["framework"], (settings.get("datasets") or {}).get("vla_data") or {}
        if framework["name"] not in FRAMEWORKS:
            raise InputError(f"{run} is a {framework['name']} run, and twoam imports {', '.join(FRAMEWORKS)}")
        if data.get("include_state") not in (None, False, "False"):
            raise InputError(f"{run} was trained with include_state, and does not record what its state numbers mean")
        qwen = Qwen.open(backbone or _published_backbone(framework["qwenvl"]["base_vlm"]))
        source = Source(content, str(path))
        head = framework.get("action_model") or {}
        expert = _expert_config(source, framework["name"], head)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{run / 'config.yaml'} is not a whole StarVLA config: {error!r}") from None
    config = ModelConfig(vision=qwen.vision, language=qwen.language, expert=expert)
    weights = qwen.take(source, _BACKBONE, config) | _take_expert(source, config, head.get("add_pos_embed", True))
    source.finish()

    libero = conventions == "libero"
    trained_size = data.get("obs_image_size")  # StarVLA writes it as PIL does: width, then height.
    via = (trained_size[1], trained_size[0]) if trained_size else _LIBERO_IMAGE_SIZE if libero else None
    size = _processed_size(via or _LIBERO_IMAGE_SIZE, qwen)
    contract = Contract(
        image_size=size,
        horizon=expert.horizon,
        action=BINARY_DELTAS if libero else (Numbers(count=expert.action_dim),),
        simulator_only=libero,
        noise_width=expert.action_dim,
        takes_hints=False,
    )
    identity = Stats((0.0,) * expert.action_dim, (1.0,) * expert.action_dim)
    spec = Spec(
        contract=contract,
        prompt=PromptSpec(template=data.get("CoT_prompt") or "{instruction}", view_grid=qwen.vision.grid(size)),
        action_stats=_libero_stats(run / "dataset_statistics.json") if libero else identity,
        state_stats=None,
        features="direct",
        clip_actions=libero,
        mirror_images=libero,
        resize_via=via,
    )
    return Contents(config, spec, qwen.tokenizer, weights)


def _read(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is missing. Keep a StarVLA checkpoint in its run folder, under checkpoints/")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def _published_backbone(base_vlm: str) -> str:
    """`base_vlm` is usually a path on its author's disk that ends in the published model's name."""
    if Path(base_vlm).is_dir():
        return base_vlm
    if not (name := Path(base_vlm).name).startswith("Qwen3-VL"):
        raise InputError(f"the checkpoint's backbone, {base_vlm}, is not here. Name its folder or id with --backbone")
    return f"hf://Qwen/{name}"


def _processed_size(size: tuple[int, int], qwen: Qwen) -> tuple[int, int]:
    """The size to which Qwen's processor brings an image: whole tokens, and at least its minimum area."""
    side = qwen.vision.patch * qwen.vision.merge
    height, width = (round(length / side) * side for length in size)
    if height * width < qwen.min_pixels:
        zoom = math.sqrt(qwen.min_pixels / (size[0] * size[1]))
        height, width = (math.ceil(length * zoom / side) * side for length in size)
    return height, width


def _libero_stats(path: Path) -> Stats:
    """Six motions span their minimum to maximum, and the gripper is not normalised."""
    robots = _read(path)
    try:
        if len(robots) != 1:
            raise InputError(f"it must describe one robot, not {len(robots)}: keep only LIBERO's")
        (action,) = (robot["action"] for robot in robots.values())
        if not len(action["min"]) == len(action["max"]) == 7:
            raise InputError("LIBERO's action min and max have 7 dimensions")
        spans = [*zip(action["min"][:6], action["max"][:6], strict=True), (-1, 1)]
        return Stats(tuple((high + low) / 2 for low, high in spans), tuple((high - low) / 2 for low, high in spans))
    except (KeyError, TypeError, AttributeError, InputError) as error:
        cause = f"the action statistic {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: {cause}") from None


def _expert_config(source: Source, framework: str, head: dict[str, Any]) -> ExpertConfig:
    """Sizes come from the tensors, as released configs often disagree with them. The defaults are StarVLA's."""
    dit, gr00t = head.get("diffusion_model_cfg") or {}, framework == "QwenGR00T"
    width, action_dim = source.peek(f"{_HEAD}action_encoder.layer1.weight").shape
    head_dim = dit.get("attention_head_dim") or (48 if gr00t and head.get("action_model_type") == "DiT-L" else 64)
    interleaved = dit.get("use_canonical_forward")
    if interleaved is None:
        interleaved = dit.get("interleave_self_attention", framework != "QwenPI_v3")
    horizon = head.get("action_horizon") or head.get("future_action_window_size", 7 if gr00t else 15) + 1
    return ExpertConfig(
        blocks=source.count(_BLOCKS),
        width=width,
        heads=max(1, width // head_dim),
        self_attention=bool(interleaved),
        layerwise=not gr00t,
        project_context="project_layers.0.1.weight" in source,
        output_width=len(source.peek(f"{_DIT}proj_out_2.weight")) if gr00t else None,
        decoder_width=len(source.peek(f"{_HEAD}action_decoder.layer1.weight")),
        # Without self-attention no action ever sees the learned tokens.
        learned_tokens=len(source.peek(f"{_HEAD}future_tokens.weight")) if interleaved else 0,
        state_dim=None,
        action_dim=action_dim,
        horizon=horizon,
        flow_steps=head.get("num_inference_timesteps", 4),
        time_buckets=head.get("num_timestep_buckets", 1000),
    )


def _take_expert(source: Source, config: ModelConfig, has_positions: bool) -> dict[str, Tensor]:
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
    source.drop(f"{_HEAD}state_encoder.", f"{_HEAD}future_tokens.", f"{_DIT}proj_out_", "project_layers.")
    return {f"expert.{name}": tensor for name, tensor in weights.items()}
