"""Qwen3-VL as Hugging Face publishes it, to twoam's config and tensors."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from torch import Tensor

from twoam import hub
from twoam.config import read_json
from twoam.errors import InputError
from twoam.prompt import IMAGE_END, IMAGE_START, IMAGE_TOKEN
from twoam.spec import PromptSpec
from twoam_model.families.qwen_flow.config import LanguageConfig, ModelConfig, VisionConfig
from twoam_model.weights import Source, read_file

_DESCRIPTION_FILES = ["config.json", "tokenizer*.json", "*processor_config.json", "chat_template.*"]
_TEXT = "<TEXT>"


@dataclass(frozen=True)
class Qwen:
    """A backbone's description, without its weights."""

    name: str
    folder: Path
    vision: VisionConfig
    language: LanguageConfig
    tokenizer: str
    pixel_mean: list[float]
    pixel_std: list[float]
    min_pixels: int
    """The processor enlarges smaller images to this area."""

    @staticmethod
    def open(name: str) -> "Qwen":
        """`name` is a folder or a Hugging Face id."""
        folder = hub.folder(name, _DESCRIPTION_FILES)
        model, tokenizer = (
            read_json(_file(folder, "config.json")),
            _file(folder, "tokenizer.json").read_text("utf-8-sig"),
        )
        # transformers 5 saves the image processor inside the whole processor's file.
        pixels = _entry(folder / "processor_config.json", "image_processor")
        pixels = pixels or read_json(_file(folder, "preprocessor_config.json"))
        try:
            if model["model_type"] != "qwen3_vl":
                raise InputError(f"its model type is {model['model_type']}")
            vision, language = _vision_config(model["vision_config"]), _language_config(model["text_config"])
            area = pixels.get("min_pixels") or pixels["size"]["shortest_edge"]
            return Qwen(name, folder, vision, language, tokenizer, pixels["image_mean"], pixels["image_std"], area)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{name} does not describe a dense Qwen3-VL model: {cause}") from None

    def processed_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The size to which its processor brings an image: whole tokens, and at least its minimum area."""
        side = self.vision.patch * self.vision.merge
        height, width = (round(length / side) * side for length in size)
        if height * width < self.min_pixels:
            zoom = math.sqrt(self.min_pixels / (size[0] * size[1]))
            height, width = (math.ceil(length * zoom / side) * side for length in size)
        return height, width

    def chat_turn(self) -> tuple[str, str]:
        """What its chat template puts before a user's images, and after the text. A Thinking model opens a thought."""
        if (file := self.folder / "chat_template.jinja").is_file():
            template = file.read_text("utf-8-sig")
        else:
            files = (self.folder / name for name in ("chat_template.json", "tokenizer_config.json"))
            template = next(filter(None, (_entry(file, "chat_template") for file in files)), "")
        if not template:
            instruct = PromptSpec(view_grid=(1, 1))
            return instruct.head, instruct.tail
        turn = [{"role": "user", "content": [{"type": "image", "image": ""}, {"type": "text", "text": _TEXT}]}]
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
        remedy = "If it was trained with the usual prompt, give the model that it was tuned from as the backbone"
        try:
            text = jinja.from_string(template).render(messages=turn, add_generation_prompt=True)
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template of {self.name} cannot be used: {error}. {remedy}") from None
        head, middle, tail = text.partition(IMAGE_START + IMAGE_TOKEN + IMAGE_END + _TEXT)
        if not middle:
            raise InputError(f"the chat template of {self.name} is not of Qwen3-VL's kind. {remedy}")
        return head, tail

    def pretrained(self, config: ModelConfig) -> dict[str, Tensor]:
        """The published weights, under the names of an `ActionModel`'s `vision` and `language`."""
        files = sorted(hub.folder(self.name, ["*.safetensors"]).glob("*.safetensors"))
        if not files:
            raise InputError(f"{self.name} has no .safetensors weights")
        source = Source({key: value for file in files for key, value in read_file(file).items()}, self.name)
        weights = self.take(source, "", config)
        source.finish()
        return weights

    def take(self, source: Source, prefix: str, config: ModelConfig) -> dict[str, Tensor]:
        """Take the backbone that `source` holds under `prefix`, leaving out what `config` never reads."""
        visual, text = f"{prefix}model.visual", f"{prefix}model.language_model"
        weights = self._patch_embedding(source, f"{visual}.patch_embed.proj")
        weights["vision.positions"] = source.take(f"{visual}.pos_embed.weight")
        mlp = {"mlp.up": "linear_fc1", "mlp.down": "linear_fc2"}
        block = {"attention_norm": "norm1", "mlp_norm": "norm2", "qkv": "attn.qkv", "out": "attn.proj"}
        block |= {ours: f"mlp.{theirs}" for ours, theirs in mlp.items()}
        merger = {"norm": "norm", **mlp}
        modules = [(f"blocks.{i}", f"blocks.{i}", block) for i in range(self.vision.blocks)]
        modules += [(f"deepstack.{i}", f"deepstack_merger_list.{i}", merger) for i in range(len(self.vision.deepstack))]
        for ours, theirs, parts in [*modules, ("merger", "merger", merger)]:
            for our_part, their_part in parts.items():
                weights |= source.module(f"vision.{ours}.{our_part}", f"{visual}.{theirs}.{their_part}")

        layer = {
            "attention_norm": ["input_layernorm"],
            "mlp_norm": ["post_attention_layernorm"],
            "q_norm": ["self_attn.q_norm"],
            "k_norm": ["self_attn.k_norm"],
            "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "out": ["self_attn.o_proj"],
            "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
            "down": ["mlp.down_proj"],
        }
        weights |= source.module("language.embedding", f"{text}.embed_tokens", bias=False)
        depth = max(config.taps.values()) + 1
        for index in range(depth):
            for ours, names in layer.items():
                stacked = (f"{text}.layers.{index}.{name}" for name in names)
                weights |= source.module(f"language.layers.{index}.{ours}", *stacked, bias=False)
        if config.language.outputs == "normed" and depth == self.language.layers:
            weights |= source.module("language.norm", f"{text}.norm", bias=False)
        unread = (f"{text}.layers.{index}." for index in range(depth, self.language.layers))
        source.drop(f"{prefix}lm_head.", f"{text}.norm.", *unread)
        return weights

    def _patch_embedding(self, source: Source, name: str) -> dict[str, Tensor]:
        """Qwen convolves two copies of a normalised frame. Ours multiplies one frame, scaled to [−1, 1]."""
        kernel = source.take(f"{name}.weight").float().sum(dim=2).permute(0, 2, 3, 1) / torch.tensor(self.pixel_std)
        bias = source.take(f"{name}.bias").float() + (kernel * (0.5 - torch.tensor(self.pixel_mean))).sum(dim=(1, 2, 3))
        return {"vision.patch_embedding.weight": kernel.flatten(1) / 2, "vision.patch_embedding.bias": bias}


def _file(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise InputError(f"{folder} has no {name}, so it is not a Qwen3-VL model folder")
    return folder / name


def _entry(file: Path, key: str) -> Any:
    return read_json(file).get(key) if file.is_file() else None


def _vision_config(found: dict[str, Any]) -> VisionConfig:
    return VisionConfig(
        blocks=found["depth"],
        width=found["hidden_size"],
        heads=found["num_heads"],
        mlp_width=found["intermediate_size"],
        patch=found["patch_size"],
        merge=found["spatial_merge_size"],
        position_side=round(found["num_position_embeddings"] ** 0.5),
        deepstack=tuple(found["deepstack_visual_indexes"]),
    )


def _language_config(found: dict[str, Any]) -> LanguageConfig:
    # transformers 5 moved the rotary settings of version 4 into one table.
    rope = found.get("rope_parameters") or {**found["rope_scaling"], "rope_theta": found["rope_theta"]}
    if rope.get("rope_type", "default") != "default":
        raise InputError(f"its rotary scaling is {rope['rope_type']}")
    return LanguageConfig(
        layers=found["num_hidden_layers"],
        width=found["hidden_size"],
        heads=found["num_attention_heads"],
        kv_heads=found["num_key_value_heads"],
        head_dim=found["head_dim"],
        mlp_width=found["intermediate_size"],
        vocabulary=found["vocab_size"],
        norm_eps=found["rms_norm_eps"],
        rope_theta=float(rope["rope_theta"]),
        mrope_section=tuple(rope["mrope_section"]),
    )
