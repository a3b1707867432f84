"""An Agent that reads simulator truth in place of the image. It never sees the scorer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from twoam.config import Settings, convert
from twoam.errors import InputError
from twoam.messages import POINT_RANGE, Command, Point
from twoam.steering import AgentView, Decision
from twoam_sim.tasks import CENTER, Goal, Move, Task, find_task, kind_of
from twoam_sim.truth import Truth

CAVEAT = "The scripted Agent reads simulator truth, which is not the paper's deployment contract."
HINT_BIAS = 15.0


class ScriptedOptions(Settings, frozen=True, kw_only=True):
    task: int
    truth_file: str
    """Where the world publishes its truth."""
    seed: tuple[int, ...] = (0,)
    hint_bias: Annotated[float, Meta(ge=0, le=POINT_RANGE)] = HINT_BIAS
    """σ of the offset that every hint of an episode shares. Unlike fresh noise, it does not average out."""


class Script:
    """Works through a list of moves: each item is lifted, and then placed."""

    def __init__(self, moves: tuple[Move, ...]) -> None:
        self.moves, self.stage = moves, 0
        self._lifted = self._carrying = False

    def next_goal(self, truth: Truth) -> Goal | None:
        """None once every move is made."""
        if self._lifted and truth.rests_at(*self.moves[self.stage]):
            self.stage, self._lifted, self._carrying = self.stage + 1, False, False
        if self.stage == len(self.moves):
            return None
        item, place = self.moves[self.stage]
        # An item that has left the hand may still be falling into place, so `_lifted` outlasts `_carrying`.
        self._carrying = truth.lifted(item) or (self._carrying and truth.held == item)
        self._lifted |= self._carrying
        return Goal(place=place) if self._carrying else Goal(item=item)


def subtask(move: Move, goal: Goal) -> str:
    if goal.place is None:
        return f"pick up the {kind_of(move.item)}"
    place = "center" if move.place == CENTER else kind_of(move.place)
    return f"place the {kind_of(move.item)} {'on' if place == 'plate' else 'in'} the {place}"


class ScriptedAgent:
    def __init__(self, options: ScriptedOptions) -> None:
        self._task: Task = find_task(options.task)
        self._truth_file = Path(options.truth_file)
        self._bias = np.random.default_rng([*options.seed, options.task]).normal(0, options.hint_bias, 2)
        self._episode: str | None = None
        self._script = Script(())

    def decide(self, view: AgentView) -> Decision:
        truth = Truth.unpack(self._task.scene, np.fromfile(self._truth_file))
        if view.episode != self._episode:
            self._episode, self._script = view.episode, Script(truth.plan(self._task))
        script = self._script
        goal = script.next_goal(truth)
        memory = (
            CAVEAT,
            *(
                f"{'done' if index < script.stage else 'now' if index == script.stage else 'next'}: {item} to {place}"
                for index, (item, place) in enumerate(script.moves)
            ),
        )
        if goal is None:
            return Decision(view.episode, view.frame, done=True, memory=memory)
        hints = self._hint(truth, goal.item), self._hint(truth, goal.place)
        command = Command(subtask(script.moves[script.stage], goal), *hints)
        return Decision(view.episode, view.frame, command, memory=memory)

    def _hint(self, truth: Truth, name: str | None) -> Point | None:
        if name is None:
            return None
        x, y = (self._bias + truth.point(name)).clip(0, POINT_RANGE)
        return float(x), float(y)


def open_agent(options: Mapping[str, Any]) -> ScriptedAgent:
    """`options` are a LIBERO world's `agent_options`."""
    if "truth_file" not in options:
        raise InputError("the scripted Agent reads simulator truth, so it works only with --robot libero")
    return ScriptedAgent(convert(dict(options), ScriptedOptions, "the scripted Agent's options"))
