"""π0, π0.5 and SmolVLA at tiny sizes, from transformers' own SigLIP, Gemma, Llama and SmolVLM connector.

It is the oracle for twoam's forward passes and shares no code with them. As the references do, it keeps absent cameras
and padding in its prefix, and masks them.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from transformers import (
    DynamicCache,
    GemmaConfig,
    GemmaModel,
    LlamaConfig,
    LlamaModel,
    SiglipVisionConfig,
    SiglipVisionModel,
    SmolVLMConfig,
)
from transformers.models.llama.modeling_llama import rotate_half
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector

VOCABULARY, WIDTH, EXPERT_WIDTH, HEAD_DIM, PADDED = 512, 48, 36, 8, 32
SMOL_BACKBONE = {
    "scale_factor": 2,
    "text_config": {"hidden_size": WIDTH, "num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-5},
    "vision_config": {"hidden_size": 32, "num_attention_heads": 4},
}


class AdaptiveNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(EXPERT_WIDTH, 3 * EXPERT_WIDTH)

    def forward(self, x, condition):
        scale, shift, gate = self.dense(condition).chunk(3, dim=-1)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + scale) + shift, gate


class Network(nn.Module):
    def __init__(self, kind, side, layers=2, expert_layers=2, cross=(1,), markers=None):
        """`cross` and `markers` are SmolVLA's: its expert's cross-attention layers, and the ids around a view."""
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.smol, self.markers = kind, kind == "smolvla", markers
        self.cross = cross if self.smol else ()
        vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vision_use_head": False}
        vision |= (
            {"num_attention_heads": 4, "patch_size": 8} if self.smol else {"num_attention_heads": 16, "patch_size": 14}
        )
        self.tower = SiglipVisionModel(SiglipVisionConfig(image_size=side, **vision))
        self.projector = SmolVLMConnector(SmolVLMConfig(**SMOL_BACKBONE)) if self.smol else nn.Linear(32, WIDTH)
        self.language, self.expert = self._decoder(WIDTH, layers), self._decoder(EXPERT_WIDTH, expert_layers)
        self.expert.embed_tokens = None
        ends = {"action_in_proj": (PADDED, EXPERT_WIDTH), "action_out_proj": (EXPERT_WIDTH, PADDED)}
        if kind == "pi05":
            ends |= dict.fromkeys(["time_mlp_in", "time_mlp_out"], (EXPERT_WIDTH, EXPERT_WIDTH))
            self.expert.norm = AdaptiveNorm()
            for layer in self.expert.layers:
                layer.input_layernorm, layer.post_attention_layernorm = AdaptiveNorm(), AdaptiveNorm()
        else:
            ends["state_proj"] = (PADDED, WIDTH if self.smol else EXPERT_WIDTH)
            ends["action_time_mlp_in"] = (2 * EXPERT_WIDTH, EXPERT_WIDTH)
            ends["action_time_mlp_out"] = (EXPERT_WIDTH, EXPERT_WIDTH)
        self.ends = nn.ModuleDict({name: nn.Linear(*sides) for name, sides in ends.items()})
        for index in self.cross:
            attention = self.expert.layers[index].self_attn
            attention.k_proj, attention.v_proj = (nn.Linear(2 * HEAD_DIM, 2 * HEAD_DIM, bias=False) for _ in "kv")
        self.eval().requires_grad_(False)
        for weight in self.parameters():  # Large enough for attention to be sharp, and for every norm to count.
            if weight.ndim == 1:
                weight += 0.2 * torch.randn_like(weight)
            else:
                weight.normal_(0, 1.3 * weight[0].numel() ** -0.5)

    def _decoder(self, width, layers):
        sizes = {"hidden_size": width, "intermediate_size": 56, "num_hidden_layers": layers, "head_dim": HEAD_DIM}
        sizes |= {"vocab_size": VOCABULARY, "attn_implementation": "eager"}
        if self.smol:
            return LlamaModel(LlamaConfig(**SMOL_BACKBONE["text_config"] | sizes))
        return GemmaModel(GemmaConfig(num_attention_heads=8, num_key_value_heads=1, **sizes))

    def tensors(self):
        """Under the names that LeRobot and openpi give them."""
        if self.smol:
            vlm = "vlm_with_expert.vlm.model"
            parts = {f"{vlm}.vision_model": self.tower, f"{vlm}.connector": self.projector}
            parts |= {f"{vlm}.text_model": self.language, "vlm_with_expert.lm_expert": self.expert}
        else:
            vlm = "paligemma_with_expert.paligemma.model"
            parts = {f"{vlm}.vision_tower": self.tower, f"{vlm}.multi_modal_projector.linear": self.projector}
            parts |= {f"{vlm}.language_model": self.language, "paligemma_with_expert.gemma_expert.model": self.expert}
        parts |= self.ends
        return {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}

    def forward(self, views, ids, state, noise, steps, absent=1, padding=5):
        """`views` is [n, 3, side, side] in [−1, 1], and `state` normalised. Returns normalised actions."""
        state = F.pad(state, (0, PADDED - len(state)))
        table, scale = self.language.embed_tokens.weight, math.sqrt(WIDTH)
        views = torch.cat([views, -torch.ones(absent, *views.shape[1:])])
        images = self.projector(self.tower(views).last_hidden_state) * (scale if self.smol else 1)
        if self.markers:
            images = torch.stack([torch.cat([table[self.markers], view, table[self.markers[:1]]]) for view in images])
        rows = [images.flatten(0, 1), table[ids + [0] * padding] * scale]
        real = [True] * (len(views) - absent) * images.shape[1] + [False] * absent * images.shape[1]
        real += [True] * len(ids) + [False] * padding
        blocks = [0] * len(real)
        if self.smol:
            rows, real, blocks = [*rows, self.ends["state_proj"](state)[None]], [*real, True], [*blocks, 1]
        prefix, real, cache = torch.cat(rows)[None], torch.tensor(real), DynamicCache()
        places = real.cumsum(0)[None] - 1
        self.language(inputs_embeds=prefix, attention_mask=_mask(real, blocks), position_ids=places, cache=cache)
        for step in range(steps):
            noise = noise - self._velocity(noise, 1 - step / steps, state, cache, real) / steps
        return noise

    def _velocity(self, actions, time, state, cache, real):
        ends, horizon = self.ends, len(actions)
        periods = 0.004 * 1000 ** torch.linspace(0, 1, EXPERT_WIDTH // 2, dtype=torch.float64)
        time = torch.cat([wave(2 * math.pi * time / periods) for wave in (torch.sin, torch.cos)]).float()
        x, blocks = ends["action_in_proj"](actions), list(range(horizon)) if self.smol else [1] * horizon
        if self.kind == "pi05":
            condition = F.silu(ends["time_mlp_out"](F.silu(ends["time_mlp_in"](time))))
        else:
            x = torch.cat([x, time.expand(horizon, -1)], dim=1)
            x = ends["action_time_mlp_out"](F.silu(ends["action_time_mlp_in"](x)))
        if self.kind == "pi0":
            x, blocks = torch.cat([ends["state_proj"](state)[None], x]), [0, *blocks]

        def norm(module, x):
            return module(x, condition) if self.kind == "pi05" else (module(x), 1)

        x, own = x[None], torch.arange(len(x))[None]
        seen = torch.cat([real, torch.ones(len(blocks), dtype=torch.bool)])
        mask = _mask(seen, [-1] * len(real) + blocks)[:, :, len(real) :]
        stride = len(self.language.layers) // len(self.expert.layers)
        for index, layer in enumerate(self.expert.layers):
            read, (normed, gate) = cache.layers[index * stride], norm(layer.input_layernorm, x)
            if index in self.cross:
                mixed = _cross(layer.self_attn, normed, self.expert.rotary_emb(x, own), read, real)
            else:
                past = DynamicCache()
                past.update(read.keys, read.values, index)
                turn = self.expert.rotary_emb(x, own + real.sum())
                mixed = layer.self_attn(normed, position_embeddings=turn, attention_mask=mask, cache=past)[0]
            x = x + gate * mixed
            normed, gate = norm(layer.post_attention_layernorm, x)
            x = x + gate * layer.mlp(normed)
        return ends["action_out_proj"](norm(self.expert.norm, x)[0][0, -horizon:])


def _mask(real, blocks):
    """A token sees the real ones of its own block and of earlier blocks."""
    blocks = torch.tensor(blocks)
    return torch.where(real & (blocks <= blocks[:, None]), 0, torch.finfo(torch.float32).min)[None, None]


def _cross(attention, x, turn, read, real):
    def heads(rows):
        return rows.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)

    q = heads(attention.q_proj(x))
    k = heads(attention.k_proj(read.keys.transpose(1, 2).flatten(2)))
    v = heads(attention.v_proj(read.values.transpose(1, 2).flatten(2)))
    mixed = F.scaled_dot_product_attention(q * turn[0] + rotate_half(q) * turn[1], k, v, real[None], enable_gqa=True)
    return attention.o_proj(mixed.transpose(1, 2).flatten(2))
