"""The paper's π0 baseline at the starter's size: whole tasks, told only by their own sentence."""

from pathlib import Path
from typing import Any

import numpy as np

from twoam.errors import InputError
from twoam.messages import HINTS, Array
from twoam.pose import GRIPPER
from twoam.spec import Contract
from twoam_sim.tasks import TASKS, Goal, Move
from twoam_sim.truth import Truth
from twoam_train.starter.demos import PICKING, PLACING, RESTING, Demonstration
from twoam_train.starter.source import StarterSource
from twoam_train.starter.teacher import plan

LET_GO = 0.4
"""The closure below which the fingers are clear of anything that the teacher grasps."""


class WholeTaskSource(StarterSource):
    """It has the starter's teacher and extra losses. Each frame is labelled for what its episode does next."""

    def __init__(self, options: dict[str, Any], contract: Contract) -> None:
        if contract.takes_hints:
            raise InputError("the baseline gets no points. Set contract.takes_hints = false")
        super().__init__(options, contract)

    def _chosen(self, folder: Path) -> list[Demonstration]:
        return [episode for episode in super()._chosen(folder) if episode.task]

    def _lesson(
        self, episode: Demonstration, frame: int, truth: Truth, move: Move, prefix: Array, rng: np.random.Generator
    ) -> tuple[Goal, Array, str | None, Array]:
        goal, no_points = _next_goal(episode, frame, truth, move), np.full((len(HINTS), 2), np.nan)
        return goal, plan(truth, goal, prefix), TASKS[episode.task].instruction, no_points


def _next_goal(episode: Demonstration, frame: int, truth: Truth, move: Move) -> Goal:
    """The recorded teacher waited between subtasks for its next look. A policy that copied that would dither there."""
    phase = episode.phases[frame]
    if phase == RESTING:
        return Goal()
    if truth.lifted(move.item) or (phase == PLACING and truth.held == move.item):
        return Goal(place=move.place)
    if phase == PICKING or not truth.rests_at(*move):
        return Goal(item=move.item)
    later = episode.moves[frame:][episode.phases[frame:] == PICKING]
    if truth.state[GRIPPER] < LET_GO and len(later):
        return Goal(item=truth.names[later[0, 0]])
    return Goal(place=move.place)
