"""The `[data]` table to sources of samples."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from twoam.cli import say
from twoam.errors import InputError
from twoam.kinematics import Chain
from twoam.spec import Contract
from twoam_train.config import find_function
from twoam_train.data.readers import read_episodes
from twoam_train.data.settings import DataSettings
from twoam_train.demonstrations import ASPECT_TOLERANCE, Demonstration, Demonstrations
from twoam_train.samples import Source
from twoam_train.statistics import Statistics, measure

STATISTICS_DRAWS, DRAW_SIZE = 32, 128
PROGRESS_PERIOD_S = 5.0


class Data(NamedTuple):
    train: Source
    holdout: Source | None
    statistics: Statistics
    sentences: dict[str, str | None]
    """Every subtask and instruction, with an episode that has it. Of a `data.source`, those that were drawn."""
    aspect_ratios: dict[str, float]
    kinematics: dict[str, Chain]
    """By arm, from the first set that has any."""


def open_data(settings: DataSettings, contract: Contract) -> Data:
    rng = np.random.default_rng(0)
    if settings.source:
        return _open_source(find_function("data.source", settings.source)(settings.options, contract), contract, rng)

    episodes = list(read_demonstrations(settings, contract))
    check_hints(episodes, contract)
    held = int(np.ceil(settings.holdout * len(episodes)))
    if held == len(episodes):
        raise InputError(f"data.holdout leaves none of the {held} episodes to train on")
    shuffled = [episodes[index] for index in rng.permutation(len(episodes))]
    train = Demonstrations(shuffled[held:], settings, contract)
    say(f"{len(episodes)} episodes, {sum(len(episode.steps) for episode in episodes):,} frames, {held} held out")
    holdout = Demonstrations(shuffled[:held], settings, contract) if held else None
    statistics = measure(*train.draw_motions(rng, STATISTICS_DRAWS * DRAW_SIZE), contract)
    kinematics = next((episode.body.kinematics for episode in episodes if episode.body.kinematics), {})
    return Data(train, holdout, statistics, _sentences(episodes), _aspect_ratios(episodes, contract), kinematics)


def read_demonstrations(settings: DataSettings, contract: Contract) -> Iterator[Demonstration]:
    reported = time.monotonic()
    for data_set in settings.sets:
        count, untold = 0, []
        for count, episode in enumerate(read_episodes(data_set, contract), 1):
            if demonstration := Demonstration.of(episode, data_set, settings, contract):
                yield demonstration
            else:
                untold.append(episode.name)
            if time.monotonic() - reported > PROGRESS_PERIOD_S:
                say(f"reading {data_set.path}: {count} episodes so far")
                reported = time.monotonic()
        if not count:
            raise InputError(f"the data set {data_set.path} has no episodes")
        if len(untold) == count:
            raise InputError(f"no episode of {data_set.path} has a command: none has an instruction or a pick")
        if untold:
            say(f"warning: leaving out {len(untold)} episodes, such as {untold[0]}, with no instruction and no pick")


def _open_source(source: Source, contract: Contract, rng: np.random.Generator) -> Data:
    """Its views may have been resized already, so their shapes say nothing of the cameras."""
    states, actions, sentences = [], [], dict[str, str | None]()
    for _ in range(STATISTICS_DRAWS):
        samples = source.draw(rng, DRAW_SIZE)
        samples.check(contract)
        states.append(samples.state)
        actions.append(samples.actions)
        sentences |= dict.fromkeys(filter(None, samples.subtasks))
    return Data(
        source,
        None,
        measure(np.concatenate(states), np.concatenate(actions), contract),
        sentences,
        contract.aspect_ratios,
        {},
    )


def _sentences(episodes: Sequence[Demonstration]) -> dict[str, str | None]:
    sentences: dict[str, str | None] = {}
    for episode in reversed(episodes):
        instructions = episode.labels.instructions if episode.instruction_chance else ()
        sentences |= dict.fromkeys(filter(None, [*episode.labels.subtasks, *instructions]), episode.name)
    return sentences


def _aspect_ratios(episodes: Sequence[Demonstration], contract: Contract) -> dict[str, float]:
    ratios = {}
    for camera, seen in zip(contract.cameras, np.transpose([e.aspect_ratios for e in episodes]), strict=True):
        if seen.max() / seen.min() - 1 <= ASPECT_TOLERANCE:
            ratios[camera] = float(np.median(seen))
        elif camera not in contract.aspect_ratios:
            say(
                f"warning: {camera} is from {seen.min():.2f} to {seen.max():.2f} times as wide as high, so the robot's "
                f"camera will not be checked against it. Set contract.aspect_ratios.{camera} to the robot's own"
            )
    return ratios | contract.aspect_ratios


def check_hints(episodes: list[Demonstration], contract: Contract) -> None:
    """A model that never saw a point would take hints and ignore them."""
    if not contract.takes_hints:
        return
    bare = [e.name for e in episodes if np.isnan([e.labels.grasp, e.labels.place, e.labels.hand]).all()]
    if len(bare) == len(episodes):
        raise InputError(
            "no episode has a point to learn hints from. Give each set a [data.sets.camera] that has the hand in view, "
            "or train on language alone with contract.takes_hints = false"
        )
    if bare:
        say(f"warning: {len(bare)} episodes, such as {bare[0]}, have no points, and teach language alone")
