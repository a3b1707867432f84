"""LIBERO-Mem's raw demonstrations hold simulator states alone. The simulator supplies all the rest."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from twoam.cli import say
from twoam.errors import InputError
from twoam.libero import BASE_IN_WORLD
from twoam.messages import POINT_RANGE, Array
from twoam.pose import GRIPPER, XYZ
from twoam_sim.frames import AGENT_CAMERA
from twoam_sim.physics import Simulation
from twoam_sim.render import AGENT_VIEW, WRIST_VIEW, render
from twoam_sim.scoring import Scorer
from twoam_sim.tasks import SCENES, Task, kind_of
from twoam_train.data.episode import Episode, Stage
from twoam_train.data.libero import CENTER, libero_goals

# As in the official conversion to full files: the wait before the first move goes, and the end is a release and a stop.
IDLE_INPUT, CLOSING_STEPS = 1e-4, 20
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


@dataclass(frozen=True)
class _RenderedViews:
    scene: str
    flat_states: Array
    size: int

    def __call__(self, step: int) -> tuple[Array, Array]:
        simulation = _simulation(self.scene)
        simulation.restore(self.flat_states[step])
        return render(simulation, AGENT_VIEW, self.size), render(simulation, WRIST_VIEW, self.size)


def rebuild(name: str, task: Task, flat_states: Array, actions: Array, render_size: int) -> Episode | None:
    """`flat_states[t]` is robosuite's state before `actions[t]`. None if the demonstration fails its task."""
    if len(flat_states) != len(actions):
        raise InputError(f"it is truncated: it has {len(flat_states)} states and {len(actions)} actions")
    # The first state is never kept: it is the collector's own reset, from before the layout was set.
    first = 1 + int((np.linalg.norm(actions[1:, :6], axis=-1) >= IDLE_INPUT).argmax())
    if not (period_s := np.median(np.diff(flat_states[first:, 0]))) > 0:
        raise InputError("its rate is unknown, as its clock does not advance")
    simulation, scorer, flats = _simulation(task.scene.name), Scorer(task), list(flat_states[first:])
    actions = np.concatenate([actions[first:], np.zeros((CLOSING_STEPS, actions.shape[1]))])
    deltas, closed = actions[:, :6], actions[:, 6] > 0
    states, corners, stages = list[Array](), list[list[Array]](), list[Stage]()

    def observe() -> None:
        scorer.step(simulation.holds)
        stages.extend(Stage(len(states), *map(_name, move)) for move in scorer.credited[len(stages) :])
        states.append(simulation.state)
        corners.append(_object_corners(simulation))

    for flat, is_closed in zip(flats, closed, strict=False):
        simulation.restore(flat, gripping=is_closed)
        observe()
    goal = libero_goals(np.array(states), deltas[: len(states)], closed[: len(states)])[-1]
    for _ in range(CLOSING_STEPS):
        simulation.step(goal)
        flats.append(np.concatenate([[0], simulation.data.qpos, simulation.data.qvel]))
        observe()
        goal[XYZ], goal[GRIPPER] = states[-1][XYZ], 0
    if not scorer.score.relaxed:
        say(f"warning: leaving out episode {name}: {scorer.score}")
        return None

    state = np.array(states)
    boxes = {
        _name(item): _boxes(np.array(path))
        for item, path in zip(simulation.bodies, zip(*corners, strict=True), strict=True)
    }
    views = _RenderedViews(task.scene.name, np.array(flats, np.float32), render_size)
    goals = libero_goals(state, deltas, closed)
    return Episode(
        name, round(1 / period_s, 3), task.instruction, state, goals, views, None, AGENT_CAMERA, boxes, stages
    )


@functools.cache
def _simulation(scene: str) -> Simulation:
    return Simulation(SCENES[scene])


def _object_corners(simulation: Simulation) -> list[Array]:
    """The corners of each object's collision shapes, in the base frame."""
    model, data = simulation.model, simulation.data
    local = model.geom_aabb[:, None, :3] + _CORNERS * model.geom_aabb[:, None, 3:]
    corners = local @ data.geom_xmat.reshape(-1, 3, 3).transpose(0, 2, 1) + data.geom_xpos[:, None] - BASE_IN_WORLD
    owners = np.where(model.geom_group == 0, model.body_rootid[model.geom_bodyid], -1)
    return [corners[owners == body].reshape(-1, 3) for body in simulation.bodies.values()]


def _boxes(corners: Array) -> Array:
    """[T, corners, 3] to boxes round the whole object, seen or not. Masks would cost a rendering a step."""
    points = (AGENT_CAMERA.project(corners) / POINT_RANGE).clip(0, 1)
    low, high = points.min(axis=1), points.max(axis=1)
    return np.where((high > low).all(axis=-1, keepdims=True), np.hstack([low, high - low]), np.nan)


def _name(name: str) -> str:
    """The official annotations' name for an object."""
    return CENTER if name.endswith(CENTER) else f"{kind_of(name)} {name.rpartition('_')[2]}"
