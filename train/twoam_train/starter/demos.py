"""Demonstrations for the starter: random moves and whole tasks by a clumsy teacher, with the truth of each frame.

The teacher labels the frames later, so a mistake here is a lesson in recovery, and never something to imitate.
"""

import functools
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path

import numpy as np

from twoam import pose
from twoam.errors import InputError
from twoam.files import atomic
from twoam.images import resize
from twoam.messages import Array
from twoam_sim.knock import Knock
from twoam_sim.layouts import start_at_random
from twoam_sim.parallel import each
from twoam_sim.physics import Simulation
from twoam_sim.render import CAMERAS, render
from twoam_sim.scripted import Script
from twoam_sim.tasks import (
    BASKETS,
    CENTER,
    CHEESE,
    LIFTING,
    ROTATING,
    SCENES,
    SWAPPING,
    TASKS,
    Goal,
    Move,
    Scene,
    Task,
    kind_of,
)
from twoam_sim.truth import Truth
from twoam_train.starter import teacher

FORMAT = 2
IMAGE_SIDE = 64
FRAME_EVERY = 3
MOVES, STEPS_PER_MOVE = 2, 128
FALLEN_RAD = 0.8
KNOCKED_SHARE = 0.15
PICKING, PLACING, RESTING = range(3)
SCENE_CYCLE = (LIFTING, ROTATING, BASKETS, LIFTING, SWAPPING, LIFTING, ROTATING, BASKETS, LIFTING, LIFTING)
STREAM = 2**31
"""Keeps these layouts apart from every seed of twoam-eval, which has a task's number in this place."""


@dataclass(frozen=True)
class Demonstration:
    scene: Scene
    views: Array
    """uint8 [frames, 2, side, side, 3], on every `FRAME_EVERY`-th step."""
    truths: Array
    """[frames, …], from `Truth.pack`."""
    moves: Array
    """[frames, 2]: the item and the place of the move under way, as indices of the objects. −1 is the centre."""
    actions: Array
    """[steps, 8]: what the arm was sent."""
    task: int = 0
    """The LIBERO-Mem task that it shows whole, or 0 for random moves."""
    phases: Array = field(default_factory=lambda: np.empty(0, "i1"))
    """[frames]: `PICKING`, `PLACING` or `RESTING`. Format 1 has none, and no whole tasks."""

    def truth(self, frame: int) -> Truth:
        return Truth.unpack(self.scene, self.truths[frame].astype(float))

    def save(self, path: Path) -> None:
        arrays = {f.name: getattr(self, f.name) for f in fields(self)[1:]}
        with atomic(path) as draft:
            np.savez(draft, format=FORMAT, scene=self.scene.name, **arrays)

    @staticmethod
    def load(path: Path) -> "Demonstration":
        try:
            with np.load(path) as file:
                if file["format"] not in (1, FORMAT):
                    raise ValueError(f"it has format {file['format']}, and this twoam reads up to {FORMAT}")
                arrays = [file[name] for name in ("views", "truths", "moves", "actions")]
                added = [] if file["format"] == 1 else [int(file["task"]), file["phases"]]
                return Demonstration(SCENES[str(file["scene"])], *arrays, *added)
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"{path} is not a whole demonstration ({error}). Delete it and record again") from None


def record_missing(folder: Path, episodes: int, seed: int, jobs: int | None = None, whole_tasks: bool = False) -> None:
    """Record those of a seed's first `episodes` that are not in `folder` yet. Whole tasks are taken in turn."""
    missing = [index for index in range(episodes) if not _episode_path(folder, seed, whole_tasks, index).exists()]
    for _ in each(functools.partial(_record_to, folder, seed, whole_tasks), missing, jobs, "Recording"):
        pass


def free_places(truth: Truth, item: str) -> list[str]:
    """Where `item` could go."""
    if truth.scene is BASKETS:
        return [name for name in truth.names if kind_of(name) == "basket"] if item == CHEESE else [CENTER]
    others = [name for name in truth.names if name != item and kind_of(name) != "plate"]
    plates = [name for name in truth.names if kind_of(name) == "plate"]
    return [plate for plate in plates if all(truth.distance(plate, other) > 0.06 for other in others)] or plates


def record(scene: Scene, rng: np.random.Generator, task: Task | None = None) -> Demonstration:
    """The whole of `task`, or else random moves."""
    simulation = Simulation(scene)
    start_at_random(simulation, rng)
    side = 256 if rng.random() < 0.25 else 128  # Users' images are shrunk from various sizes.
    moves = _random_moves(simulation, rng) if task is None else simulation.truth().plan(task)
    views, truths, codes, phases = [], [], [], []
    actions: list[Array] = []
    for move, goal, action in _drive(simulation, moves, rng, rest=task is not None):
        if len(actions) % FRAME_EVERY == 0:
            views.append([resize(render(simulation, name, side), (IMAGE_SIDE, IMAGE_SIDE)) for name in CAMERAS])
            truths.append(simulation.truth().pack())
            codes.append([-1 if name == CENTER else scene.objects.index(name) for name in move])
            phases.append(PICKING if goal.item else PLACING if goal.place else RESTING)
        actions.append(action)
        simulation.step(action)
    return Demonstration(
        scene,
        np.array(views),
        np.array(truths, "f4"),
        np.array(codes, "i1"),
        np.array(actions, "f4"),
        task=0 if task is None else task.number,
        phases=np.array(phases, "i1"),
    )


def _drive(
    simulation: Simulation, moves: Iterable[Move], rng: np.random.Generator, rest: bool
) -> Iterator[tuple[Move, Goal, Array]]:
    """Each action of the moves, and then of a `rest`. It ends early if a move drags on or something falls over."""
    for move in moves:
        knock = Knock(rng) if rng.random() < KNOCKED_SHARE else None
        script, steps = Script((move,)), 0
        while (goal := script.next_goal(truth := simulation.truth())) is not None:
            chunk = _fumble(teacher.plan(truth, goal), kind_of(move.item) == "bottle", rng)[: rng.integers(6, 24)]
            for action in chunk:
                yield move, goal, action
                if knock:
                    knock.step(simulation)
            steps += len(chunk)
            if steps >= STEPS_PER_MOVE * (1 + bool(knock)) or simulation.worst_tilt_rad > FALLEN_RAD:
                return
    if rest:
        yield from ((move, Goal(), action) for action in teacher.plan(simulation.truth(), Goal()))


def _random_moves(simulation: Simulation, rng: np.random.Generator) -> Iterator[Move]:
    move = None
    for _ in range(MOVES):
        yield (move := _choose_move(simulation.truth(), move, rng))


def _choose_move(truth: Truth, last: Move | None, rng: np.random.Generator) -> Move:
    items = [name for name in truth.names if kind_of(name) != "plate"]
    if truth.scene is BASKETS:
        item = CHEESE if last is None else str(rng.choice(items[1:]))
    else:
        item = last.item if last and truth.scene is LIFTING and rng.random() < 0.8 else str(rng.choice(items))
    places = sorted(free_places(truth, item), key=lambda place: truth.distance(item, place))
    nearest = rng.random() < (0.7 if truth.scene in (LIFTING, BASKETS) else 0.1)
    return Move(item, places[0] if nearest else str(rng.choice(places[1:] or places)))


def _fumble(chunk: Array, gently: bool, rng: np.random.Generator) -> Array:
    """The errors of a learner: a chunk that is off as a whole, and now and then a gripper at the wrong moment."""
    spread_m = rng.choice([0.003, 0.008, 0.016]) * (0.6 if gently else 1)
    chunk[:, pose.XYZ] += rng.normal(0, spread_m, 3) * [1, 1, 0.5]
    chunk[:, pose.QUAT] = pose.turn(chunk[:, pose.QUAT], rng.normal(0, 0.015, 3))
    if rng.random() < 0.04:
        chunk[:, pose.XYZ] += [0, 0, 0.05]
    if rng.random() < 0.15:
        steps = (np.arange(len(chunk)) + rng.integers(-3, 4)).clip(0, len(chunk) - 1)
        chunk[:, pose.GRIPPER] = chunk[steps, pose.GRIPPER]
    return chunk


def _episode_path(folder: Path, seed: int, whole_tasks: bool, index: int) -> Path:
    return folder / f"{'task' if whole_tasks else 'teacher'}-{seed}-{index:05}.npz"


def _record_to(folder: Path, seed: int, whole_tasks: bool, index: int) -> None:
    task = TASKS[1 + index % len(TASKS)] if whole_tasks else None
    scene = SCENE_CYCLE[index % len(SCENE_CYCLE)] if task is None else task.scene
    demonstration = record(scene, np.random.default_rng([seed, STREAM + whole_tasks, index]), task)
    demonstration.save(_episode_path(folder, seed, whole_tasks, index))
