"""The starter's training data: recorded frames, each labelled by the teacher for a command drawn afresh."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from msgspec import Meta

from twoam import pose
from twoam.config import Settings, convert
from twoam.errors import InputError
from twoam.messages import POINT_RANGE, Array
from twoam.spec import Contract
from twoam_sim.frames import AGENT_CAMERA, wrist_camera
from twoam_sim.scripted import subtask
from twoam_sim.tasks import CATEGORIES, CENTER, Goal, Move, kind_of
from twoam_sim.truth import HEIGHT_M, Truth
from twoam_train.samples import Samples
from twoam_train.sightings import Answer, Sighting
from twoam_train.starter import teacher
from twoam_train.starter.demos import FRAME_EVERY, IMAGE_SIDE, Demonstration, free_places, record_missing

T = TypeVar("T")

GRID = 4
"""Tokens along one side of a view."""
_CELLS = (np.stack(np.meshgrid(*[np.arange(GRID)] * 2), axis=-1).reshape(-1, 2) + 0.5) * POINT_RANGE / GRID
_KINDS = list(CATEGORIES)
_TABLE_MIDDLE = np.array([0.58, 0.03, 0.03])


class StarterOptions(Settings, frozen=True):
    folder: str
    """Every demonstration in it is used."""
    episodes: Annotated[int, Meta(ge=0)] = 0
    """How many of random moves to record first, unless they are there."""
    whole_tasks: Annotated[int, Meta(ge=0)] = 0
    """The same for episodes of the ten tasks."""
    pinned_share: Annotated[float, Meta(ge=0, le=1)] = 0.35


class Steering(NamedTuple):
    goal: Goal
    words: list[str]
    grasp: Array | None = None
    place: Array | None = None
    """Base-frame positions."""


class StarterSource:
    def __init__(self, options: dict[str, Any], contract: Contract) -> None:
        self._options, self._max_pinned = convert(options, StarterOptions, "data.options"), contract.max_pinned
        if (contract.image_size, contract.horizon) != ((IMAGE_SIDE, IMAGE_SIDE), teacher.HORIZON):
            raise InputError(f"the starter's data has {IMAGE_SIDE}-pixel views and chunks of {teacher.HORIZON} actions")
        folder = Path(self._options.folder).expanduser()
        record_missing(folder, self._options.episodes, seed=0)
        record_missing(folder, self._options.whole_tasks, seed=0, whole_tasks=True)
        self._frames = [(episode, frame) for episode in self._chosen(folder) for frame in range(len(episode.views))]
        self._scene_features: dict[int, Array] = {}
        if not self._frames:
            raise InputError(f"{folder} has no demonstrations. Record some with twoam-demos")

    def draw(self, rng: np.random.Generator, count: int) -> Samples:
        rows = [self._sample(index, rng) for index in rng.integers(len(self._frames), size=count)]
        views, state, actions, subtasks, points, pinned, aux, view_aux = zip(*rows, strict=True)
        both = np.stack(views)
        return Samples(
            agent_view=both[:, 0],
            wrist_view=both[:, 1],
            state=np.stack(state),
            actions=np.stack(actions),
            subtasks=subtasks,
            points=np.stack(points),
            pinned=np.array(pinned),
            aux=np.stack(aux),
            view_aux=np.stack(view_aux),
        )

    def draw_sightings(self, rng: np.random.Generator, count: int) -> list[Sighting]:
        frames = [self._frames[index] for index in rng.integers(len(self._frames), size=count)]
        return [_sighting(episode.views[frame, 0], episode.truth(frame), rng) for episode, frame in frames]

    def _chosen(self, folder: Path) -> list[Demonstration]:
        return [Demonstration.load(path) for path in sorted(folder.glob("*.npz"))]

    def _sample(self, index: int, rng: np.random.Generator) -> tuple[Any, ...]:
        episode, frame = self._frames[index]
        truth = episode.truth(frame)
        move = Move(*(CENTER if code < 0 else truth.names[code] for code in episode.moves[frame]))
        # The prefix is what the arm went on to do, errors and all, so the model cannot get by on extending it.
        pinned = int(np.ceil(rng.random() * self._max_pinned)) if rng.random() < self._options.pinned_share else 0
        prefix = episode.actions[frame * FRAME_EVERY :][:pinned]
        goal, actions, words, points = self._lesson(episode, frame, truth, move, prefix, rng)
        if index not in self._scene_features:
            self._scene_features[index] = _scene_features(truth).astype(np.float32)
        targets = _target_features(truth, goal), self._scene_features[index]
        return episode.views[frame], truth.state, actions, words, points, len(prefix), *targets

    def _lesson(
        self, episode: Demonstration, frame: int, truth: Truth, move: Move, prefix: Array, rng: np.random.Generator
    ) -> tuple[Goal, Array, str | None, Array]:
        """A goal, the teacher's chunk for it, and the subtask and points that ask for it."""
        steering = (_while_holding if truth.held in _items(truth) else _while_empty)(truth, move, rng)
        if rng.random() < 0.005:
            steering = Steering(Goal(), [])
        actions = teacher.plan(truth, steering.goal, prefix)
        return steering.goal, actions, *_phrase(steering, actions[-1, pose.XYZ], rng)


def _sighting(view: Array, truth: Truth, rng: np.random.Generator) -> Sighting:
    """Each object, and each destination of one of them, under the scripted Agent's subtasks."""
    items = _items(truth)
    moved = _choose(items, rng)
    alike = [item for item in items if kind_of(item) == kind_of(moved)]
    places = [name for name in truth.names if kind_of(name) == "plate"] or free_places(truth, moved)
    points = AGENT_CAMERA.project(np.array([truth.middle(name) for name in (*items, *places)]))
    subtasks = [subtask(Move(item, CENTER), Goal(item=item)) for item in items]
    subtasks += [subtask(Move(moved, place), Goal(place=place)) for place in places]
    reached = [truth.held == item for item in items]
    reached += [any(truth.rests_at(item, place) for item in alike) for place in places]
    return Sighting(view, truth.state, truth.held in items, list(map(Answer, subtasks, points, reached)))


def _choose(options: list[T], rng: np.random.Generator) -> T:
    return options[int(rng.random() * len(options))]


def _items(truth: Truth) -> list[str]:
    return [name for name in truth.names if kind_of(name) != "plate"]


def _place_words(item: str, place: str) -> list[str]:
    return ["place", kind_of(item), "center" if place == CENTER else kind_of(place)]


def _whole_move(truth: Truth, item: str, place: str, stale: bool, rng: np.random.Generator) -> Steering:
    """Both points in one command. An operator's grasp point stays where the item was, which makes it `stale`."""
    grasp = truth.middle(item)
    if stale:
        plates = [name for name in free_places(truth, item) if "plate" in name and name != place]
        grasp = (
            truth.middle(_choose(plates, rng)) if plates else _TABLE_MIDDLE + rng.uniform(-0.15, 0.15, 3) * [1, 1, 0]
        )
    words = _place_words(item, place)
    words = ["pick", words[1], "place", words[2]] if rng.random() < 0.25 else words
    return Steering(Goal(item, place), words, grasp, truth.middle(place))


def _pick(truth: Truth, item: str, rng: np.random.Generator) -> Steering:
    # With the verb to say so, a place point beside the grasp point is only a preview.
    preview = truth.middle(_choose(free_places(truth, item), rng)) if rng.random() < 0.06 else None
    return Steering(Goal(item=item), ["pick", kind_of(item)], truth.middle(item), preview)


def _while_holding(truth: Truth, move: Move, rng: np.random.Generator) -> Steering:
    item = str(truth.held)
    if rng.random() < (0.15 if truth.lifted(item) else 0.4):
        return _pick(truth, item, rng)
    place = move.place if item == move.item and rng.random() < 0.65 else _choose(free_places(truth, item), rng)
    if rng.random() < 0.15:
        return _whole_move(truth, item, place, rng.random() < 0.6, rng)
    return Steering(Goal(place=place), _place_words(item, place), place=truth.middle(place))


def _while_empty(truth: Truth, move: Move, rng: np.random.Generator) -> Steering:
    item = move.item if rng.random() < 0.65 else _choose(_items(truth), rng)
    places = free_places(truth, item)
    nearest, kind = min(places, key=lambda place: truth.distance(item, place)), rng.random()
    if kind < 0.08:
        return Steering(Goal(place=nearest), _place_words(item, nearest), place=truth.middle(nearest))
    if kind < 0.14 and truth.rests_at(item, nearest):
        return _whole_move(truth, item, nearest, rng.random() < 0.7, rng)
    if kind < 0.26:
        return _whole_move(
            truth, item, _choose([p for p in places if not truth.rests_at(item, p)] or places, rng), False, rng
        )
    return _pick(truth, item, rng)


def _phrase(steering: Steering, chunk_end: Array, rng: np.random.Generator) -> tuple[str | None, Array]:
    """The subtask and points, with fields left out only where the rest still means the same goal."""
    goal, words, grasp, place = steering
    move = chunk_end if rng.random() < 0.1 else None
    needs_verb = goal.place is None and place is not None
    style = rng.random()
    if not words:
        words, move = ["the"], None  # A word that the tokenizer drops, which leaves the prompt empty.
    elif style < 0.06 and None in goal:
        grasp = place = move = None
    elif style < 0.08:
        words, grasp, place, move = [], None, None, chunk_end
    elif style < 0.3 and not needs_verb:
        words = []
    elif style < 0.45:
        words = [word for word in words if word in ("pick", "place") or rng.random() < 0.4]
    elif style < 0.5 and not needs_verb:
        words = [word for word in words if word not in ("pick", "place")]
    positions = np.array([np.full(3, np.nan) if at is None else at for at in (grasp, place, move)])
    return " ".join(words) or None, AGENT_CAMERA.project(positions).clip(0, POINT_RANGE)


def _target_features(truth: Truth, goal: Goal) -> Array:
    """What the prompt's last token should have worked out: where the hand must go, coarsely and finely."""
    target = np.full(3, np.nan)
    if truth.held in _items(truth):
        target = target if goal.place is None else teacher.release_position(truth, str(truth.held), goal.place)
    elif goal.item is not None and not (goal.place and truth.rests_at(goal.item, goal.place)):
        target = teacher.grasp_position(truth, goal.item)
    offset = target - truth.state[pose.XYZ]
    flags = [truth.held is not None, np.isnan(target[0])]
    return np.concatenate([offset / 0.08, np.tanh(offset / 0.03), (target - _TABLE_MIDDLE)[:2] / 0.1, flags])


def _scene_features(truth: Truth) -> Array:
    """What each image token should see: the nearest object's kind, and its offsets from the token and the hand."""
    kinds = np.eye(len(_KINDS))[[_KINDS.index(kind_of(name)) for name in truth.names]]
    heights = kinds @ [HEIGHT_M[kind] for kind in _KINDS]
    middles = truth.positions + heights[:, None] * [0, 0, 0.5]
    points = np.stack([camera.project(middles) for camera in (AGENT_CAMERA, wrist_camera(truth.state))])
    gaps = (points[:, None] - _CELLS[:, None]) * (GRID / POINT_RANGE)
    # A plate gives way to what stands on it.
    distances = np.linalg.norm(gaps, axis=-1) + 0.2 * kinds[:, _KINDS.index("plate")]
    nearest = distances.argmin(axis=-1)
    gap = np.take_along_axis(gaps, nearest[..., None, None], axis=2)[:, :, 0]
    offset = (truth.positions - truth.state[pose.XYZ])[nearest] / 0.06
    seen = distances.min(axis=-1, keepdims=True) < np.array([0.9, 1.4])[:, None, None]
    features = np.concatenate(
        [kinds[nearest] * seen, np.where(seen, np.concatenate([2 * gap, offset], -1), np.nan)], -1
    )
    return features.reshape(2 * GRID**2, -1)
