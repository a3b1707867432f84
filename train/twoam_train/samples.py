"""The seam between data and the trainer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from twoam.errors import InputError
from twoam.messages import Array, Command
from twoam.spec import Contract

_COUNTED = ("views a sample", "numbers a state", "actions a sample", "numbers an action")


@dataclass(frozen=True)
class Samples:
    """B moments, each with its clean command and the actions that follow. The trainer corrupts and encodes them."""

    agent_view: Array
    """uint8 [B, height, width, 3], upright. Any size will do; the model's own costs no resizing."""
    wrist_view: Array | None
    """The contract's second camera, or None if it has only one."""
    state: Array
    """[B, width] of the contract's `state`, which by default is xyz, xyzw and gripper."""
    actions: Array
    """[B, horizon, width] of the contract's `action`, which is absolute."""
    subtasks: Sequence[str | None]
    points: Array
    """[B, 3, 2]: grasp, place and move as (x, y) in [0, 1000]², NaN where a hint does not apply."""
    aux: Array | None = None
    """[B, K] values of about unit size, NaN where unknown. A training-only head regresses them from the last token."""
    view_aux: Array | None = None
    """[B, image tokens, K]: the same for each image token, row by row and the agent view first."""
    pinned: Array | None = None
    """[B]: how many leading actions are given clean. Without it, the trainer draws that at random."""
    more_views: Sequence[Array] = ()
    """The contract's cameras after the second."""

    @property
    def views(self) -> list[Array]:
        return [view for view in (self.agent_view, self.wrist_view, *self.more_views) if view is not None]

    def check(self, contract: Contract) -> None:
        found = len(self.views), self.state.shape[-1], *self.actions.shape[1:]
        wanted = len(contract.cameras), contract.state_dim, contract.horizon, contract.action_dim
        for what, given, needed in zip(_COUNTED, found, wanted, strict=False):
            if given != needed:
                raise InputError(f"the data source gave {given} {what}, not {needed}. Make it agree with [contract]")

    def without_points(self) -> "Samples":
        return replace(self, points=np.full(self.points.shape, np.nan))

    def commands(self) -> list[Command]:
        return [command_from(text, points) for text, points in zip(self.subtasks, self.points.tolist(), strict=True)]


class Source(Protocol):
    """Where samples come from. `[data] source = "module:function"` names a `function(options, contract) -> Source`."""

    def draw(self, rng: np.random.Generator, count: int) -> Samples:
        """`count` random samples. They must depend on `rng` alone, which is what lets a run resume exactly."""
        ...


def command_from(subtask: str | None, points: Sequence[Sequence[float]]) -> Command:
    grasp, place, move = (None if math.isnan(x) else (x, y) for x, y in points)
    return Command(subtask, grasp, place, move)
