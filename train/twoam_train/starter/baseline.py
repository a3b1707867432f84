"""The paper's π0 baseline at the starter's size: whole tasks, told only by their own sentence."""

from pathlib import Path
from typing import Any

import numpy as np

from twoam.errors import InputError
from twoam.messages import HINTS, Array
from twoam.spec import Contract
from twoam_sim.tasks import TASKS, Goal, Move
from twoam_sim.truth import Truth
from twoam_train.starter.demos import PICKING, PLACING, Demonstration
from twoam_train.starter.source import StarterSource
from twoam_train.starter.teacher import plan


class WholeTaskSource(StarterSource):
    """It has the starter's teacher and extra losses. Each frame is labelled for what its episode was doing then."""

    def __init__(self, options: dict[str, Any], contract: Contract) -> None:
        if contract.takes_hints:
            raise InputError("the baseline gets no points. Set contract.takes_hints = false")
        super().__init__(options, contract)

    def _chosen(self, folder: Path) -> list[Demonstration]:
        return [episode for episode in super()._chosen(folder) if episode.task]

    def _lesson(
        self, episode: Demonstration, frame: int, truth: Truth, move: Move, prefix: Array, rng: np.random.Generator
    ) -> tuple[Goal, Array, str | None, Array]:
        phase = episode.phases[frame]
        if phase == PLACING and truth.held != move.item and not truth.rests_at(*move):
            phase = PICKING  # It was dropped, and the episode had yet to look again.
        goal = Goal(item=move.item) if phase == PICKING else Goal(place=move.place) if phase == PLACING else Goal()
        no_points = np.full((len(HINTS), 2), np.nan)
        return goal, plan(truth, goal, prefix), TASKS[episode.task].instruction, no_points
