"""Labelled episodes as a source of samples. Numbers stay in memory, and images are read as they are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from twoam.embodiment import Parts
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.images import resize
from twoam.messages import Array, check_image
from twoam.spec import Contract
from twoam_train.data.episode import Episode, Views, blame, next_poses
from twoam_train.data.settings import DataSet, DataSettings
from twoam_train.labels import Labels, label
from twoam_train.resampling import resampled
from twoam_train.samples import Samples
from twoam_train.sightings import Sighting, answers_at
from twoam_train.transfers import can_find_transfers

RATE_TOLERANCE = ASPECT_TOLERANCE = 0.02
INSTRUCTION_CHANCE, CHANCE_WHEN_VAGUE = 0.1, 0.5
"""With no name and no point, `pick up the object` is vague, and only the instruction says which object is meant."""
KEPT_BYTES = 1 << 30
"""Of resized views, in each process. A small model learns from a frame faster than the frame can be decoded."""


@dataclass(frozen=True)
class Demonstration:
    """It stays at the data's own rate, so that every sample has a real frame and the state that was measured then."""

    name: str
    state: Array
    actions: Array
    action_parts: Parts
    labels: Labels
    views: Views
    steps: Array
    """The steps that can be drawn: those with views and something to be told."""
    weight: float
    instruction_chance: float
    stride: float
    """How many of its steps pass in one of the policy's."""
    body: Body
    measured: Array
    """The state in the parts of `body`."""
    aspect_ratios: Sequence[float] = ()
    """Width over height of each view."""

    @staticmethod
    def of(episode: Episode, origin: DataSet, settings: DataSettings, contract: Contract) -> "Demonstration | None":
        """None for an episode in which the policy would never be told what to do."""
        _check_labelling(episode, origin)
        labels = label(episode, settings.wording, origin.objects, origin.level)
        told = np.array([text is not None for text in labels.subtasks])
        if contract.takes_hints:
            told |= ~np.isnan(labels.grasp[:, 0]) | ~np.isnan(labels.place[:, 0])
        steps = np.flatnonzero(told)
        if episode.view_steps is not None:
            steps = np.intersect1d(steps, episode.view_steps)
        if not len(steps):
            return None

        body, stride = episode.body, episode.rate_hz / contract.rate_hz
        goals = episode.goals if settings.action_label == "goal" else next_poses(episode.state, episode.goals, body)
        actions = episode.expressed(goals, body.target, contract.action).astype(np.float32)
        state = episode.expressed(episode.state, body.state, contract.state).astype(np.float32)
        stride = stride if abs(stride - 1) > RATE_TOLERANCE else 1
        if (chance := settings.instruction_probability) is None:
            points = contract.takes_hints and not np.isnan(labels.grasp).all()
            vague = not points and any(binding.item is None for _, binding in labels.transfers)
            chance = CHANCE_WHEN_VAGUE if vague else INSTRUCTION_CHANCE
        drawing = steps, origin.weight, chance, stride
        found = Demonstration(
            episode.name, state, actions, contract.action, labels, episode.views, *drawing, body, episode.state
        )
        views = found.read(steps[-1])  # A truncated file should stop the run now, not hours into it.
        _check_calibration(origin, views[0])
        return replace(found, aspect_ratios=[view.shape[1] / view.shape[0] for view in views])

    def read(self, step: int) -> Sequence[Array]:
        with blame(self.name):
            views = self.views(int(step))
            for place, view in enumerate(views):
                check_image(f"view {place + 1}" if place else "the agent view", view)
        return views

    def points(self, step: int, lead: int) -> Array:
        """Grasp, place and move, the last being where the hand is `lead` of the policy's steps later at most."""
        labels, later = self.labels, min(step + round(lead * self.stride), len(self.state) - 1)
        return np.stack([labels.grasp[step], labels.place[step], labels.hand[later]])

    def sighting(self, step: int) -> Sighting:
        return Sighting(self.read(step)[0], self.body.hand(self.measured[step]), *answers_at(self.labels, step))

    def window(self, step: int, horizon: int) -> Array:
        """The next actions. They cross subtask boundaries, and the episode's last one is held."""
        if self.stride != 1:
            return resampled(self.actions, self.action_parts, step, self.stride, horizon)
        return self.actions.take(np.arange(step, step + horizon), axis=0, mode="clip")


def _check_labelling(episode: Episode, origin: DataSet) -> None:
    """Settings that could have no effect on the labels."""
    if episode.hand_m is None and (origin.camera or origin.objects):
        raise InputError(
            f"{origin.path} has joints alone, so `camera` and `objects` cannot label it. "
            'Give it its `kinematics`, such as "franka", or remove them and set contract.takes_hints = false'
        )
    if origin.objects and not can_find_transfers(episode):
        raise InputError(f"picks are found for one arm with a gripper, which {origin.path} is not. Remove `objects`")


def _check_calibration(origin: DataSet, view: Array) -> None:
    if origin.camera is None:
        return
    (width, height), (rows, columns) = origin.camera.size_px, view.shape[:2]
    if abs(width / height * rows / columns - 1) > ASPECT_TOLERANCE:
        raise InputError(
            f"the calibration of {origin.path} is for {width:g} × {height:g} pixels, and its agent view is "
            f"{columns} × {rows}. It is likely of another camera or mode, or size_px is not [width, height]. "
            "If the pictures were cropped or squeezed, give size_px, focal_px and centre_px as they are now"
        )


def draw_commands(
    moments: Sequence[tuple[Demonstration, int]], settings: DataSettings, rng: np.random.Generator
) -> tuple[list[str | None], Array]:
    """The clean words and points for steps of episodes. A move point's lead and the choice of words are random."""
    leads = rng.integers(*settings.move_window, len(moments), endpoint=True)
    points = np.stack([episode.points(step, lead) for (episode, step), lead in zip(moments, leads, strict=True)])
    whole_task = rng.random(len(moments)) < [episode.instruction_chance for episode, _ in moments]
    subtasks = [
        (whole and episode.labels.instructions[step]) or episode.labels.subtasks[step]
        for (episode, step), whole in zip(moments, whole_task, strict=True)
    ]
    return subtasks, points


class Demonstrations:
    def __init__(self, episodes: Sequence[Demonstration], settings: DataSettings, contract: Contract) -> None:
        self.episodes, self._settings, self._contract = episodes, settings, contract
        weights = np.array([len(episode.steps) * episode.weight for episode in episodes])
        self._chances = weights / weights.sum()
        self._kept: dict[tuple[int, int], Array] = {}

    def draw(self, rng: np.random.Generator, count: int) -> Samples:
        moments = self._moments(rng, count)
        views = np.array([self._resized(episode, step) for episode, step in moments])
        subtasks, points = draw_commands(moments, self._settings, rng)
        agent_view, *others = views.swapaxes(0, 1)
        wrist_view = others[0] if others else None
        return Samples(agent_view, wrist_view, *self._motions(moments), subtasks, points, more_views=others[1:])

    def draw_sightings(self, rng: np.random.Generator, count: int) -> list[Sighting]:
        return [episode.sighting(step) for episode, step in self._moments(rng, count)]

    def draw_motions(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """States and actions alone, which need no image to be read."""
        return self._motions(self._moments(rng, count))

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_kept": {}}  # Its keys hold for this process alone.

    def _resized(self, episode: Demonstration, step: int) -> Array:
        if (views := self._kept.get(key := (id(episode), step))) is None:
            views = np.array([resize(view, self._contract.image_size) for view in episode.read(step)])
            if len(self._kept) * views.nbytes < KEPT_BYTES:
                self._kept[key] = views
        return views

    def _moments(self, rng: np.random.Generator, count: int) -> list[tuple[Demonstration, int]]:
        chosen = [self.episodes[index] for index in rng.choice(len(self.episodes), count, p=self._chances)]
        return [(episode, rng.choice(episode.steps)) for episode in chosen]

    def _motions(self, moments: Sequence[tuple[Demonstration, int]]) -> tuple[Array, Array]:
        state = np.stack([episode.state[step] for episode, step in moments])
        return state, np.stack([episode.window(step, self._contract.horizon) for episode, step in moments])
