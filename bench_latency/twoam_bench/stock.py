"""The baseline: transformers' Qwen3-VL and a plain PyTorch expert, at a bundle's sizes, with random bf16 weights.

It is used as a careful user would: no LM head, no KV cache, fused attention, inference mode, every core, and the
expert's keys and values computed once a chunk.
"""

import time
from typing import Any

import numpy as np
import torch
from transformers import Qwen3VLConfig, Qwen3VLModel

from twoam.bundle import TOKENIZER, Bundle
from twoam.codec import Codec
from twoam.config import convert
from twoam.images import encode_view
from twoam.messages import Command, Observation
from twoam.prompt import PromptEncoder
from twoam_model.families.qwen_flow.config import ModelConfig
from twoam_model.families.qwen_flow.expert import Expert
from twoam_model.synthetic import random_weights


def transformers_config(config: ModelConfig, image_token: int) -> Any:
    vision, text = config.vision, config.language
    return Qwen3VLConfig(
        image_token_id=image_token,
        vision_config={
            "depth": vision.blocks,
            "hidden_size": vision.width,
            "num_heads": vision.heads,
            "intermediate_size": vision.mlp_width,
            "patch_size": vision.patch,
            "spatial_merge_size": vision.merge,
            "num_position_embeddings": vision.position_side**2,
            "deepstack_visual_indexes": list(vision.deepstack),
            "out_hidden_size": text.width,
        },
        text_config={
            "num_hidden_layers": text.layers,
            "hidden_size": text.width,
            "num_attention_heads": text.heads,
            "num_key_value_heads": text.kv_heads,
            "head_dim": text.head_dim,
            "intermediate_size": text.mlp_width,
            "vocab_size": text.vocabulary,
            "rms_norm_eps": text.norm_eps,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": text.rope_theta,
                "mrope_section": list(text.mrope_section),
            },
        },
    )


class Stock:
    def __init__(self, bundle: Bundle, compiled: bool = False) -> None:
        self._spec, self._device = bundle.manifest.spec, bundle.manifest.device
        self._config = config = convert(bundle.manifest.model, ModelConfig, "the bundle's model")
        self._prompt = PromptEncoder(self._spec, bundle.path(TOKENIZER).read_text(encoding="utf-8"))
        self._codec = Codec(self._spec)
        self._image_token = int(self._prompt.view_ids[self._prompt.is_image][0])
        with torch.device("meta"):
            backbone: Any = Qwen3VLModel._from_config(
                transformers_config(config, self._image_token), attn_implementation="sdpa"
            )
            expert = Expert(config.expert, config.taps, config.language.width)
        for tower in (backbone.visual, backbone.language_model):  # Their frequency tables are no weights.
            for name, child in tower.named_children():
                if hasattr(child, "inv_freq"):
                    setattr(tower, name, type(child)(tower.config))
        for module in (backbone, expert):
            module.load_state_dict(random_weights(module, torch.bfloat16), assign=True)
        self._backbone, self._expert = backbone.to(self._device).eval(), expert.to(self._device)
        if compiled:
            for module in (backbone.visual, backbone.language_model, expert):
                module.compile(mode="reduce-overhead")

    @torch.inference_mode()
    def time_chunk(self, observation: Observation, command: Command) -> float:
        """Milliseconds from the frames to the decoded actions."""
        began = time.perf_counter()
        torch.compiler.cudagraph_mark_step_begin()
        state = self._codec.encode_state(observation.state)
        ids = self._prompt.encode(command, state)
        if len(buckets := self._spec.prompt.buckets) == 1:  # A workload of one fixed length is that long for both.
            ids += ids[-1:] * (buckets[0] - len(ids))
        tokens = torch.tensor([[*self._prompt.view_ids, *ids]], device=self._device)
        patches, grid = self._patches(observation)
        output = self._backbone(
            input_ids=tokens,
            mm_token_type_ids=(tokens == self._image_token).int(),
            pixel_values=patches,
            image_grid_thw=grid,
            use_cache=False,
            output_hidden_states=self._config.expert.layerwise,
        )
        layers = self._config.language.layers
        hidden = output.hidden_states[1:] if output.hidden_states else {layers - 1: output.last_hidden_state}
        features = None if state is None else torch.from_numpy(state[None]).to(self._device)
        memory = self._expert.read(hidden, torch.zeros(tokens.shape, device=self._device), features)
        noise = torch.randn(1, self._config.expert.horizon, self._config.expert.action_dim, device=self._device)
        actions, _ = self._expert.flow(noise, torch.zeros_like(noise[..., :1]), memory, self._expert.schedule())
        self._codec.decode_actions(actions[0].cpu().numpy(), observation.state)
        return 1e3 * (time.perf_counter() - began)

    def _patches(self, observation: Observation) -> tuple[torch.Tensor, torch.Tensor]:
        """What Qwen's image processor gives, which cannot be imported without torchvision."""
        patch, merge = self._config.vision.patch, self._config.vision.merge
        rows, columns = self._spec.prompt.view_grid
        views = np.stack([encode_view(view, self._spec) for view in observation.images.values()])
        pixels = (torch.from_numpy(views).to(self._device) / 127.5 - 1).view(
            len(views), rows, merge, patch, columns, merge, patch, 3
        )
        cells = pixels.permute(0, 1, 4, 2, 5, 7, 3, 6).reshape(-1, 3, 1, patch * patch)
        grid = torch.tensor([[1, rows * merge, columns * merge]] * len(views), device=self._device)
        return cells.expand(-1, -1, 2, -1).flatten(1).bfloat16(), grid
