"""The flow-matching action expert: a transformer that reads the backbone and moves noise towards actions.

Flow time runs from 0 (noise) to 1 (actions), and the velocity to learn is `actions − noise`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam_model import layers
from twoam_model.families.qwen_flow.config import ExpertConfig
from twoam_model.layers import LayerNorm, Mlp

TIME_CHANNELS = 256
BLOCK_NORM_EPS, OUTPUT_NORM_EPS = 1e-5, 1e-6


class Timing(NamedTuple):
    """All that depends on flow time alone, so that a fixed schedule computes it once, at export."""

    actions: Tensor
    """[batch, 1, width]: time's share of the action encoder."""
    pinned: Tensor
    """The same at time 1, for actions that are already final."""
    gains: Sequence[Tensor]
    shifts: Sequence[Tensor]
    """AdaLN, [batch, 1, width] for each block and then for the output."""


class Memory(NamedTuple):
    """All that depends on the observation and command alone, so that the flow steps share it."""

    keys_values: dict[int, Sequence[Tensor]]
    bias: Tensor
    """[batch, 1, 1, tokens]: hides the prompt's padding."""
    leading: Tensor | None
    """[batch, tokens, width]: the state token and the learned tokens."""


class ExpertBlock(nn.Module):
    def __init__(self, config: ExpertConfig, context_width: int | None) -> None:
        """With a `context_width` the block attends to the backbone, and otherwise to its own tokens."""
        super().__init__()
        width, self.heads = config.width, config.heads
        self.modulation = nn.Linear(width, 2 * width)
        if context_width is None:
            self.qkv = nn.Linear(width, 3 * width)
        else:
            self.project = nn.Sequential()
            if config.project_context:
                self.project.extend([LayerNorm(context_width), nn.Linear(context_width, width)])
            self.q = nn.Linear(width, width)
            self.kv = nn.Linear(width if config.project_context else context_width, 2 * width)
        self.attend, self.out = layers.Attention(), nn.Linear(width, width)
        self.mlp = Mlp(width, 4 * width, width, layers.tanh_gelu)

    def read(self, context: Tensor) -> Sequence[Tensor]:
        return layers.split_heads(self.kv(self.project(context)), self.heads, self.heads)

    def forward(self, x: Tensor, gain: Tensor, shift: Tensor, kv: Sequence[Tensor] | None, bias: Tensor) -> Tensor:
        normed = _adaptive_norm(x, gain, shift, BLOCK_NORM_EPS)
        if kv is None:
            mixed = self.attend(*layers.split_heads(self.qkv(normed), *[self.heads] * 3))
        else:
            # Flow samples of one observation become more queries on its keys, which are not copied.
            q = self.q(normed).reshape(kv[0].shape[0], -1, *kv[0].shape[2:])
            mixed = self.attend(q, kv[0], kv[1], bias).reshape(x.shape)
        x = x + self.out(mixed)
        return x + self.mlp(layers.layer_norm(x, None, None, BLOCK_NORM_EPS))


class Expert(nn.Module):
    def __init__(self, config: ExpertConfig, taps: Mapping[int, int], context_width: int) -> None:
        super().__init__()
        self.config, self.taps, width = config, taps, config.width
        self.time_embedding = Mlp(TIME_CHANNELS, width, width, F.silu)
        self.state_encoder = Mlp(config.state_dim, config.state_width, width, F.relu) if config.state_dim else None
        self.learned = nn.Parameter(0.02 * torch.randn(config.learned_tokens, width)) if config.learned_tokens else None
        self.action_in = nn.Linear(config.action_dim, width)
        self.action_mix, self.time_mix = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.action_out = nn.Linear(width, width)
        self.positions = nn.Parameter(0.02 * torch.randn(config.horizon, width))
        self.blocks = nn.ModuleList(
            ExpertBlock(config, context_width if index in taps else None) for index in range(config.blocks)
        )
        if config.output_width:
            self.output_modulation, self.output = nn.Linear(width, 2 * width), nn.Linear(width, config.output_width)
        self.decoder = Mlp(config.output_width or width, config.decoder_width, config.action_dim, F.relu)

    def timing(self, time: Tensor) -> Timing:
        """`time` is [batch], in [0, 1]."""
        buckets, half, dtype = self.config.time_buckets, self.config.width // 2, self.positions.dtype
        bucket = (time * buckets).floor()[:, None, None]

        def action_share(bucket: Tensor) -> Tensor:
            angles = _angles(bucket, half, half)
            return self.time_mix(torch.cat([angles.sin(), angles.cos()], dim=-1).to(dtype))

        angles = _angles(bucket, TIME_CHANNELS // 2, TIME_CHANNELS // 2 - 1)
        embedding = F.silu(self.time_embedding(torch.cat([angles.cos(), angles.sin()], dim=-1).to(dtype)))
        heads = [block.get_submodule("modulation") for block in self.blocks]
        heads += [self.output_modulation] if self.config.output_width else []
        scales, shifts = zip(*(head(embedding).chunk(2, dim=-1) for head in heads), strict=True)
        final = torch.full_like(bucket[:1], buckets)
        return Timing(action_share(bucket), action_share(final), [1 + scale for scale in scales], shifts)

    def schedule(self) -> list[Timing]:
        """The timing of each Euler step."""
        steps = self.config.flow_steps
        # float64, so that a time such as 0.7 falls in the same bucket as `int(0.7 * 1000)`.
        times = torch.arange(steps, dtype=torch.float64, device=self.positions.device) / steps
        return [self.timing(time[None]) for time in times]

    def read(self, hidden: Mapping[int, Tensor] | Sequence[Tensor], bias: Tensor, state: Tensor | None) -> Memory:
        """`hidden[layer]` is a language layer's output, and `bias` [batch, tokens] is 0, or `MASKED` on padding."""
        leading = []
        if self.state_encoder is not None and state is not None:
            leading.append(self.state_encoder(state[:, None].to(self.positions.dtype)))
        if self.learned is not None:
            leading.append(self.learned.expand(bias.shape[0], -1, -1))
        blocks = [block for block in self.blocks if isinstance(block, ExpertBlock)]
        keys_values = {index: blocks[index].read(hidden[layer]) for index, layer in self.taps.items()}
        return Memory(keys_values, bias[:, None, None], torch.cat(leading, dim=1) if leading else None)

    def forward(self, actions: Tensor, timing: Timing, memory: Memory, pin: Tensor | None = None) -> Tensor:
        """The fp32 velocity at noisy `actions` [batch · samples, horizon, action_dim].

        One observation's samples are adjacent, as `repeat_interleave` leaves them. `pin` [batch · samples, horizon, 1]
        is 1 on the rows of `actions` that are already final, and 0 on the rest.
        """
        x = self.action_mix(self.action_in(actions.to(self.positions.dtype))) + timing.actions
        if pin is not None:
            x = x + pin.to(x.dtype) * (timing.pinned - timing.actions)
        x = self.action_out(F.silu(x)) + self.positions
        if (leading := memory.leading) is not None:
            samples = x.shape[0] // leading.shape[0]
            x = torch.cat([leading.repeat_interleave(samples, dim=0) if samples > 1 else leading, x], dim=1)
        for index, block in enumerate(self.blocks):
            x = block(x, timing.gains[index], timing.shifts[index], memory.keys_values.get(index), memory.bias)
        x = x[:, -self.config.horizon :]
        if self.config.output_width:
            x = self.output(_adaptive_norm(x, timing.gains[-1], timing.shifts[-1], OUTPUT_NORM_EPS))
        return self.decoder(x).float()

    def flow(
        self, start: Tensor, pin: Tensor, memory: Memory, schedule: Sequence[Timing]
    ) -> tuple[Tensor, list[Tensor]]:
        """Normalised actions and each step's velocity. `start` is noise, with final actions on its pinned rows."""
        actions, velocities = start, []
        step = (1 - pin) / len(schedule)
        for timing in schedule:
            velocities.append(self(actions, timing, memory, pin))
            actions = actions + step * velocities[-1]
        return actions, velocities


def _angles(bucket: Tensor, count: int, decay: int) -> Tensor:
    return bucket.float() * torch.exp(torch.arange(count, device=bucket.device) * (-math.log(10_000) / decay))


def _adaptive_norm(x: Tensor, gain: Tensor, shift: Tensor, eps: float) -> Tensor:
    if gain.shape[0] == 1:  # One time for the whole batch: the norm's own scale and bias can apply it.
        return layers.layer_norm(x, gain.flatten(), shift.flatten(), eps)
    return layers.layer_norm(x, None, None, eps) * gain + shift
