"""twoam-run's own recordings. The actions are the targets that reached the arm, and the labels the commands given."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from twoam.cli import say
from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam.messages import Array, Command
from twoam_runtime.recording import Entry, Recording, read_views
from twoam_train.data.episode import Episode, blame, choose_cameras
from twoam_train.data.settings import RecordingSet
from twoam_train.data.skips import Skips


class _Tick(NamedTuple):
    state: Array
    target: Array
    command: Command | None
    views_at: Any


@dataclass(frozen=True)
class _RecordedViews:
    path: Path
    places: dict[int, Any]

    def __call__(self, step: int) -> tuple[Array, ...]:
        return read_views(self.path, self.places[step])


def describe(path: Path, settings: RecordingSet) -> Embodiment:
    """The cameras, the robot and the rate of the first recording."""
    for file in _files(path, Skips(settings.skip)):
        with blame(f"{file.stem}/*"):
            rules = Recording(file).header.rules
        return replace(rules.contract.embodiment, state=rules.body.state, action=rules.body.target)
    return Embodiment()


def read_episodes(path: Path, settings: RecordingSet, policy: Embodiment, skips: Skips) -> Iterator[Episode]:
    for file in _files(path, skips):
        yield from _read_file(file, settings, policy, skips)


def _files(path: Path, skips: Skips) -> list[Path]:
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.suffix.lower() == ".mcap")
    return [file for file in files if not skips.file(file.stem)]


def _read_file(path: Path, settings: RecordingSet, policy: Embodiment, skips: Skips) -> Iterator[Episode]:
    with blame(f"{path.stem}/*"):
        recording = Recording(path)
        if (header := recording.header).shadow:
            raise InputError("it is a shadow run, whose targets never moved the arm")
    cameras = choose_cameras(header.rules.contract, policy, str(path))
    for number, (_, entries) in enumerate(groupby(_entries(recording), lambda entry: entry.record.outputs.episode), 1):
        if skips.episode(name := f"{path.stem}/{number}"):
            continue
        stretches = list(_stretches(name, entries))
        with blame(name):
            if recording.cut:
                cause = "the run was killed, or the copy is incomplete"
                raise InputError(f"{path} is truncated in it: {cause}. {recording.remedy}")
        for ticks in stretches:
            places = {
                step: tuple(tick.views_at[camera] for camera in cameras)
                for step, tick in enumerate(ticks)
                if tick.views_at
            }
            if len(ticks) > 1 and places:
                state, targets, commands, _ = zip(*ticks, strict=True)
                with blame(name):
                    episode = Episode(
                        name,
                        header.rules.contract.rate_hz,
                        header.instruction,
                        np.array(state),
                        np.array(targets),
                        _RecordedViews(path, places),
                        view_steps=np.array(list(places)),
                        camera=settings.camera or header.calibration,
                        commands=commands,
                        body=header.rules.body,
                    )
                yield episode


def _entries(recording: Recording) -> Iterator[Entry]:
    with blame(f"{recording.path.stem}/*"):
        yield from recording.entries("none")


def _stretches(name: str, entries: Iterable[Entry]) -> Iterator[list[_Tick]]:
    """Unbroken runs of motion. Waits for the Agent or the policy are cut out, so that the model does not learn them."""
    ticks: list[_Tick] = []
    seen_tick, views_at = None, None
    for entry in entries:
        outputs = entry.record.outputs
        if outputs.mode == "fault" and ticks:
            say(f"warning: leaving out {len(ticks)} steps of episode {name}, which end in a fault: {outputs.reason}")
            ticks = []
        if ticks and (outputs.mode == "held" or entry.step.lost):
            yield ticks
            ticks = []
        if entry.views_at:  # In lockstep they come while the world is paused, before their tick is played.
            seen_tick, views_at = outputs.tick, entry.views_at
        if outputs.mode == "moving" and not outputs.paused and outputs.target is not None:
            views = views_at if seen_tick == outputs.tick else None
            ticks.append(_Tick(entry.record.inputs.state, outputs.target, outputs.command, views))
    yield ticks
