"""π0 and π0.5. Their prefix is the plain one, and they differ in how the expert learns the time and the state."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam.graphs import MASKED
from twoam.spec import Spec
from twoam_model.layers import Mlp, RMSNorm, rms_norm
from twoam_model.prefix_lm.config import DecoderConfig, PrefixConfig
from twoam_model.prefix_lm.decoder import GatedMlp, Layer, SelfAttention
from twoam_model.prefix_lm.expert import Expert, KeysValues, Memory, TimeMixer, Timing, bias_with, rows_after
from twoam_model.prefix_lm.model import PrefixModel

_MODULATIONS = 3
"""What the time sets in each of π0.5's norms: a gain, a shift, and a gate on the branch that follows."""


class PiConfig(PrefixConfig, frozen=True, kw_only=True):
    """With a `state_dim` it is π0. π0.5 has no state token, and may read the state as text."""


class Pi0Expert(Expert):
    """A state token, and then action tokens that carry the time. The state token cannot see the actions."""

    state_tokens = 1
    mask: Tensor

    def __init__(self, config: PiConfig, state_dim: int, horizon: int) -> None:
        super().__init__(config)
        width = config.expert.width
        self.state_in, self.mixer = nn.Linear(state_dim, width), TimeMixer(width)
        self.layers = nn.ModuleList(Layer(config.expert) for _ in config.taps)
        self.norm = RMSNorm(width, config.expert.norm_eps)
        mask = torch.zeros(1 + horizon, 1 + horizon, device="cpu")
        mask[0, 1:] = MASKED
        self.register_buffer("mask", mask, persistent=False)

    def timing(self, embedding: Tensor) -> Timing:
        return [self.mixer.time(embedding)]

    def read(self, keys_values: KeysValues, rotary: Tensor, padding: Tensor, state: Tensor | None) -> Memory:
        assert state is not None
        token = self.state_in(state[None].to(keys_values[0][0].dtype))
        return Memory(keys_values, rows_after(rotary, padding, len(self.mask)), bias_with(padding, self.mask), [token])

    def forward(self, actions: Tensor, timing: Timing, memory: Memory) -> Tensor:
        x = torch.cat([*memory.own, self.mixer(actions, timing[0])], dim=1)
        for layer, past in zip(self.layers, memory.keys_values, strict=True):
            x, _, _ = layer(x, memory.rotary, memory.bias, past)
        return self.norm(x[:, 1:])


class AdaptiveLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.modulation, self.eps = nn.Linear(config.width, 2 * _MODULATIONS * config.width), config.norm_eps
        self.attention, self.mlp = SelfAttention(config), GatedMlp(config)

    def forward(self, x: Tensor, timing: Timing, rotary: Tensor, bias: Tensor, past: Sequence[Tensor]) -> Tensor:
        gain, shift, gate, mlp_gain, mlp_shift, mlp_gate = timing
        x = x + gate * self.attention(rms_norm(x, gain, self.eps) + shift, rotary, bias, past)[0]
        return x + mlp_gate * self.mlp(rms_norm(x, mlp_gain, self.eps) + mlp_shift)


class Pi05Expert(Expert):
    """Action tokens alone, which all see each other. The time sets every norm."""

    def __init__(self, config: PiConfig, horizon: int) -> None:
        super().__init__(config)
        width, self.horizon = config.expert.width, horizon
        self.time_embedding = Mlp(width, width, width, F.silu)
        self.layers = nn.ModuleList(AdaptiveLayer(config.expert) for _ in config.taps)
        self.modulation = nn.Linear(width, _MODULATIONS * width)

    def timing(self, embedding: Tensor) -> Timing:
        condition = F.silu(self.time_embedding(embedding))
        found = torch.cat([owner.get_submodule("modulation")(condition) for owner in (*self.layers, self)])
        norms = found.view(-1, _MODULATIONS, self.config.expert.width)
        return [tensor for scale, shift, gate in norms for tensor in (1 + scale, shift, gate)]

    def read(self, keys_values: KeysValues, rotary: Tensor, padding: Tensor, state: Tensor | None) -> Memory:
        bias = torch.cat([padding, padding.new_zeros(self.horizon)])[None, None, None]
        return Memory(keys_values, rows_after(rotary, padding, self.horizon), bias)

    def forward(self, actions: Tensor, timing: Timing, memory: Memory) -> Tensor:
        x, each = actions, 2 * _MODULATIONS
        for index, (layer, past) in enumerate(zip(self.layers, memory.keys_values, strict=True)):
            x = layer(x, timing[index * each : (index + 1) * each], memory.rotary, memory.bias, past)
        gain, shift, _ = timing[-_MODULATIONS:]
        return rms_norm(x, gain, self.config.expert.norm_eps) + shift


def build(config: PiConfig, spec: Spec) -> PrefixModel:
    horizon = spec.contract.horizon
    expert = Pi0Expert(config, config.state_dim, horizon) if config.state_dim else Pi05Expert(config, horizon)
    return PrefixModel(config, spec, expert)
