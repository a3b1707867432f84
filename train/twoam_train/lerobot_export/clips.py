"""A demonstration as LeRobot needs it: at one rate, with a picture and a task on every frame."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from twoam.embodiment import Embodiment, vectors
from twoam.errors import InputError
from twoam.messages import HINTS, Array
from twoam.spec import Contract
from twoam_runtime.control.limits import Limits
from twoam_train.config import Config
from twoam_train.corruption import corrupt_commands
from twoam_train.data.episode import blame
from twoam_train.data.gripper import stretches
from twoam_train.demonstrations import Demonstration, draw_commands
from twoam_train.samples import command_from

MAX_VIEW_AGE_S = Limits().frame_age_s
"""A picture stands in for the missing ones after it for as long as a running policy would act on it."""


@dataclass(frozen=True)
class Clip:
    """Consecutive frames, in the exported embodiment's parts."""

    source: Demonstration
    seen: Array
    """The step of `source` whose views and command each frame has."""
    state: Array
    actions: Array
    sentences: list[str | None]
    """Each frame's words before any were dropped, and without points."""
    tasks: list[str]


def cut_clips(
    episode: Demonstration, contract: Contract, policy: Embodiment, config: Config, rng: np.random.Generator
) -> Iterator[Clip]:
    """`episode` is in the parts of `contract`. Where it has no picture or no command, one clip ends."""
    step_s = 1 / (episode.stride * contract.rate_hz)
    _check_view_rate(episode, step_s)
    steps = np.round(np.arange(0, len(episode.state) - 0.5, episode.stride)).astype(int)
    state = vectors.convert(episode.state[steps], contract.state, policy.state)
    actions = vectors.convert(episode.window(0, len(steps)), contract.action, policy.action)
    seen = episode.steps[(np.searchsorted(episode.steps, steps, side="right") - 1).clip(0)]
    sentences, points = _commands(episode, seen, policy, config, rng)

    has_view = (seen <= steps) & ((steps - seen) * step_s <= MAX_VIEW_AGE_S + 1e-6)
    has_command = np.array([text is not None for text in sentences]) | ~np.isnan(points).all(axis=(1, 2))
    for span in (slice(*ends) for ends in stretches(has_view & has_command)):
        said, pointed = corrupt_commands(sentences[span], points[span], config.corruption, rng)
        commands = map(command_from, said, pointed.tolist())
        tasks = [policy.hints.text(policy.orient(command)) for command in commands]
        yield Clip(episode, seen[span], state[span], actions[span], sentences[span], tasks)


def _commands(
    episode: Demonstration, steps: Array, policy: Embodiment, config: Config, rng: np.random.Generator
) -> tuple[list[str | None], Array]:
    sentences, points = draw_commands([(episode, step) for step in steps], config.data, rng)
    if config.lerobot.tasks == "instructions":
        sentences = [episode.labels.instructions[step] or episode.labels.subtasks[step] for step in steps]
    # A point that has no wording must not be the one field that survives corruption.
    points[:, [getattr(policy.hints, name) is None for name in HINTS]] = np.nan
    return [text if text and text.strip() else None for text in sentences], points


def _check_view_rate(episode: Demonstration, step_s: float) -> None:
    gaps_s = np.diff(episode.steps) * step_s
    if len(gaps_s) and (gap_s := np.median(gaps_s)) > MAX_VIEW_AGE_S + 1e-6:
        with blame(episode.name):
            raise InputError(
                f"it has a picture every {gap_s:.2g} s, and LeRobot needs one every {MAX_VIEW_AGE_S:g} s at least. "
                f"Record with --set recording.view_hz={1 / step_s:g}"
            )
