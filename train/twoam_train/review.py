"""What a run would train on, as a video to look at or as samples to calibrate an export with."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from twoam.cli import say
from twoam.errors import InputError
from twoam.files import atomic
from twoam.messages import Array
from twoam.spec import Contract
from twoam.video import VideoWriter, draw_views
from twoam_train.config import Config
from twoam_train.corruption import corrupt
from twoam_train.data.settings import DataSettings
from twoam_train.demonstrations import Demonstration
from twoam_train.samples import command_from
from twoam_train.sources import open_data, read_demonstrations


def write_overlay(path: Path, settings: DataSettings, contract: Contract, episodes: int) -> None:
    """The first `episodes` of each data set, with their clean labels."""
    if not settings.sets:
        raise InputError("--review shows the labels of [[data.sets]], and this config has a data.source instead")
    if path.suffix.lower() != ".mp4":
        raise InputError(f"--review writes a video, so {path} must end in .mp4")
    with atomic(path) as draft, closing(VideoWriter(draft, contract.rate_hz)) as video:
        for data_set in settings.sets:
            alone = msgspec.structs.replace(settings, sets=(data_set,))
            for episode in islice(read_demonstrations(alone, contract), episodes):
                say(f"episode {episode.name}: {len(episode.state)} steps")
                for (_, grasp, _, release, _), (item, destination) in episode.labels.transfers:
                    names = f": {item} to {destination or 'the table'}" if item else ""
                    say(f"  grasp at step {grasp}, release at {release}{names}")
                for frame in _overlay(episode, sum(settings.move_window) // 2):
                    video.write(frame)


def write_samples(path: Path, config: Config, contract: Contract, count: int) -> None:
    """Random samples with corrupted commands, which are as varied as an Agent's."""
    rng = np.random.default_rng(config.train.seed)
    samples = open_data(config.data, contract).train.draw(rng, count)
    samples = corrupt(samples if contract.takes_hints else samples.without_points(), config.corruption, rng)
    commands = np.array([msgspec.json.encode(command).decode() for command in samples.commands()])
    arrays = dict(zip(contract.cameras, samples.views, strict=True))
    described = np.array(msgspec.json.encode(contract.embodiment).decode())
    arrays |= {"state": samples.state.astype(np.float32), "command": commands, "embodiment": described}
    with atomic(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def _overlay(episode: Demonstration, lead: int) -> Iterator[Array]:
    # A frame stays up until the next, so that an episode with sparse views plays at its true speed.
    ticks = np.round(np.append(episode.steps, episode.steps[-1] + 1) / episode.stride).astype(int)
    for step, shown in zip(episode.steps, np.diff(ticks), strict=True):
        command = command_from(episode.labels.subtasks[step], episode.points(step, lead).tolist())
        caption = f"{episode.name[-30:]}  step {step}"
        yield from [draw_views(episode.read(step), command, caption)] * shown
