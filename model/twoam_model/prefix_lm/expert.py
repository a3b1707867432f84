"""The flow from noise to actions. Time runs from 1 (noise) to 0 (actions), and the velocity is `noise − actions`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam_model.prefix_lm.config import PrefixConfig
from twoam_model.weights import Source

Timing = Sequence[Tensor]
"""All that depends on one step's time alone, so that it is computed once, at export."""
KeysValues = Sequence[Sequence[Tensor]]
"""For each layer of the expert, the keys and the values that it reads: [1, prefix, kv heads, dim]."""


class Memory(NamedTuple):
    """All that depends on the observation and command alone, so that the flow steps share it."""

    keys_values: KeysValues
    rotary: Tensor
    """The rotary table's rows for the expert's tokens, whose positions follow the prefix's last real token."""
    bias: Tensor
    """[1, 1, tokens or 1, prefix + tokens]"""
    own: Sequence[Tensor] = ()
    """Whatever else a family's expert keeps."""


class Expert(nn.Module):
    """A family supplies `timing`, `read` and `forward`, which takes the action tokens through its layers."""

    layers: nn.ModuleList
    state_tokens = 0
    """How many of its own tokens hold the state."""

    def __init__(self, config: PrefixConfig) -> None:
        super().__init__()
        self.config = config
        self.action_in = nn.Linear(config.flow.width, config.expert.width)
        self.action_out = nn.Linear(config.expert.width, config.flow.width)

    def timing(self, embedding: Tensor) -> Timing:
        """`embedding` is the time's, [width]."""
        raise NotImplementedError

    def read(self, keys_values: KeysValues, rotary: Tensor, padding: Tensor, state: Tensor | None) -> Memory:
        """`rotary` is the whole table, and `padding` [prefix] an attention bias that is 0 on real tokens."""
        raise NotImplementedError

    def schedule(self) -> list[Timing]:
        """The timing of each Euler step."""
        flow, weight = self.config.flow, next(self.parameters())
        shares = torch.linspace(0, 1, self.config.expert.width // 2, dtype=torch.float64)
        periods = flow.min_period * (flow.max_period / flow.min_period) ** shares
        times = torch.tensor([1 - step / flow.steps for step in range(flow.steps)], dtype=torch.float32)
        angles = 2 * math.pi * times[:, None].double() / periods
        return [self.timing(row) for row in torch.cat([angles.sin(), angles.cos()], dim=1).float().to(weight.device)]

    def flow(self, noise: Tensor, memory: Memory, schedule: Sequence[Timing]) -> tuple[Tensor, Tensor]:
        """Normalised actions [1, horizon, width] and each step's velocity. The sum is in fp32 at every precision."""
        actions, velocities = noise, []
        for timing in schedule:
            tokens = self.action_in(actions.to(memory.keys_values[0][0].dtype))
            velocities.append(self.action_out(self(tokens, timing, memory)).float())
            actions = actions - velocities[-1] / len(schedule)
        return actions, torch.cat(velocities)


class TimeMixer(nn.Module):
    """How π0 and SmolVLA tell their action tokens the time: an MLP on [action, time], with time's half apart."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.action, self.time = nn.Linear(width, width, bias=False), nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, time_share: Tensor) -> Tensor:
        return self.out(F.silu(self.action(tokens) + time_share))


def real_tokens(padding: Tensor) -> Tensor:
    """How many tokens the bias `padding` leaves visible."""
    return (padding > -1).float().sum().long()


def rows_after(rotary: Tensor, padding: Tensor, count: int) -> Tensor:
    """The rotary table for `count` tokens that follow the prefix. Its padding takes no positions."""
    return rotary.index_select(1, real_tokens(padding) + torch.arange(count, device=rotary.device))


def bias_with(padding: Tensor, mask: Tensor) -> Tensor:
    """The attention bias of tokens that all see the prefix, and see each other as `mask` says."""
    return torch.cat([padding.expand(len(mask), -1), mask], dim=1)[None, None]


def take_ends(source: Source) -> dict[str, Tensor]:
    return source.module("expert.action_in", "action_in_proj") | source.module("expert.action_out", "action_out_proj")


def take_mixer(source: Source) -> dict[str, Tensor]:
    weights = source.module("time", "action_time_mlp_in") | source.module("out", "action_time_mlp_out")
    weights["action.weight"], weights["time.weight"] = map(torch.clone, weights["time.weight"].chunk(2, dim=-1))
    return {f"expert.mixer.{name}": tensor for name, tensor in weights.items()}


def take_state(source: Source, ours: str, state_dim: int) -> dict[str, Tensor]:
    """The state's projection, less the columns that only ever meet the zeros that it is padded with."""
    weights = source.module(ours, "state_proj")
    return weights | {f"{ours}.weight": weights[f"{ours}.weight"][..., :state_dim].clone()}
