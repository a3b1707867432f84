"""twoam-run's own recordings. The actions are the targets that reached the arm, and a policy's labels its commands."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from twoam.cli import say
from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam.messages import Array, Command
from twoam.trials import Driver
from twoam_runtime.recording import Entry, Recording, read_views
from twoam_train.data.episode import Episode, blame, choose_cameras, next_poses
from twoam_train.data.settings import RecordingSet
from twoam_train.data.skips import Skips
from twoam_train.data.trials import Account, is_taken, whole_outcomes

MISTAKE_S = 2.0
"""What a policy does for this long before the operator takes over is what needed correcting."""
_STILL = 0.005
"""In metres, radians or parts of a quaternion."""


class _Tick(NamedTuple):
    state: Array
    target: Array
    command: Command | None
    views_at: Any


@dataclass
class _Stretch:
    """One driver's unbroken run of ticks, and how it ended."""

    driver: Driver
    start: int
    end: int
    fault: str | None = None
    corrected: bool = False


@dataclass
class _Motion:
    """The ticks of an episode's trial on which someone moved the arm."""

    trial: int | None = None
    ticks: list[_Tick] = field(default_factory=list)
    stretches: list[_Stretch] = field(default_factory=list)


@dataclass(frozen=True)
class _RecordedViews:
    path: Path
    places: dict[int, Any]

    def __call__(self, step: int) -> tuple[Array, ...]:
        return read_views(self.path, self.places[step])


def describe(path: Path, settings: RecordingSet) -> Embodiment:
    """The cameras, the robot and the rate of the first recording. What only a simulator taught is only for one."""
    headers = []
    for file in _files(path, Skips(settings.skip)):
        with blame(f"{file.stem}/*"):
            headers.append(Recording(file).header)
        if not headers[-1].simulated:
            break
    if not headers:
        return Embodiment()
    policy, body = headers[0].rules.contract.embodiment, headers[0].rules.body
    simulator_only = policy.simulator_only or headers[-1].simulated
    return replace(policy, state=body.state, action=body.target, simulator_only=simulator_only)


def read_episodes(path: Path, settings: RecordingSet, policy: Embodiment, skips: Skips) -> Iterator[Episode]:
    account = Account()
    for file in _files(path, skips):
        yield from _read_file(file, settings, policy, skips, account)
    account.report(str(path))


def _files(path: Path, skips: Skips) -> list[Path]:
    files = [path] if path.is_file() else sorted(file for file in path.rglob("*") if file.suffix.lower() == ".mcap")
    return [file for file in files if not skips.file(file.stem)]


def _read_file(
    path: Path, settings: RecordingSet, policy: Embodiment, skips: Skips, account: Account
) -> Iterator[Episode]:
    with blame(f"{path.stem}/*"):
        recording = Recording(path)
        if (header := recording.header).shadow:
            raise InputError("it is a shadow run, whose targets never moved the arm")
        # From a reader of its own, so that `recording.cut` stays false until the last episode.
        trials = {trial.number: trial for trial in Recording(path).trials()}
    cameras = choose_cameras(header.rules.contract, policy, str(path))
    calibration = settings.camera or header.calibration
    outcomes, rate_hz = whole_outcomes(list(trials.values()), settings.outcomes), header.rules.contract.rate_hz
    for number, (_, entries) in enumerate(groupby(_entries(recording), lambda entry: entry.record.outputs.episode), 1):
        if skips.episode(name := f"{path.stem}/{number}"):
            continue
        motion = _motion(entries, cameras)
        if motion.trial is None:
            continue
        trial = trials[motion.trial]
        if recording.cut and trial.outcome == "unmarked" and trial.outcome in outcomes:
            with blame(name):
                cause = "the run was killed, or the copy is incomplete"
                raise InputError(f"{path} is truncated in it: {cause}. {recording.remedy}")
        taken = list[Driver]()
        episode = partial(Episode, name, rate_hz, trial.instruction, camera=calibration, body=header.rules.body)
        for stretch in motion.stretches:
            if is_taken(stretch.driver, trial.outcome, outcomes):
                with blame(name):
                    found = _imitable(path, episode, motion.ticks, _trimmed(name, stretch, motion.ticks, rate_hz))
                if found is not None:
                    taken.append(stretch.driver)
                    yield found
        account.add(name, trial.outcome, trial.outcome in outcomes, taken)


def _entries(recording: Recording) -> Iterator[Entry]:
    with blame(f"{recording.path.stem}/*"):
        yield from recording.entries("none")


def _motion(entries: Iterable[Entry], cameras: Sequence[int]) -> _Motion:
    """Waits for the Agent, the policy or the operator are cut out, so that the model does not learn them."""
    motion, stretch = _Motion(), None
    seen_tick, views_at = None, None
    for entry in entries:
        outputs = entry.record.outputs
        if stretch is not None:
            if outputs.mode == "fault":
                stretch.fault = outputs.reason
            if outputs.mode in ("fault", "held") or entry.step.lost or entry.driver not in (None, stretch.driver):
                stretch = None
        if entry.views_at:  # In lockstep they come while the world is paused, before their tick is played.
            seen_tick, views_at = outputs.tick, tuple(entry.views_at[camera] for camera in cameras)
        if entry.trial is None:
            continue
        motion.trial = entry.trial
        if entry.driver is not None and outputs.target is not None:
            if stretch is None:
                if entry.driver == "correction" and motion.stretches and motion.stretches[-1].driver == "policy":
                    motion.stretches[-1].corrected = True
                motion.stretches.append(stretch := _Stretch(entry.driver, len(motion.ticks), len(motion.ticks)))
            views = views_at if seen_tick == outputs.tick else None
            motion.ticks.append(_Tick(entry.record.inputs.state, outputs.target, outputs.command, views))
            stretch.end += 1
    return motion


def _trimmed(name: str, stretch: _Stretch, ticks: Sequence[_Tick], rate_hz: float) -> _Stretch:
    """Without what went wrong, and without the time that it takes to walk over to a guided arm."""
    start, end = stretch.start, stretch.end
    if stretch.fault is not None:
        say(f"warning: leaving out {end - start} steps of episode {name}, which end in a fault: {stretch.fault}")
        end = start
    elif stretch.corrected:
        end = max(start, end - round(MISTAKE_S * rate_hz))
    elif stretch.driver == "guiding":
        moved = (step for step in range(start, end) if np.abs(ticks[step].target - ticks[start].target).max() > _STILL)
        start = next(moved, end) - 1
    return _Stretch(stretch.driver, start, end)


def _imitable(path: Path, episode: Callable[..., Episode], ticks: Sequence[_Tick], stretch: _Stretch) -> Episode | None:
    """None if there is too little of `stretch`. `episode` takes the fields from `state` on."""
    own = ticks[stretch.start : stretch.end]
    places = {step: tick.views_at for step, tick in enumerate(own) if tick.views_at}
    if len(own) < 2 or not places:
        return None

    def of(ticks: Sequence[_Tick], places: dict[int, Any]) -> Episode:
        state, targets = np.array([tick.state for tick in ticks]), np.array([tick.target for tick in ticks])
        return episode(state, targets, _RecordedViews(path, places), np.array(list(places)))

    found = of(own, places)
    if stretch.driver == "policy":
        return dataclasses.replace(found, commands=[tick.command for tick in own])
    # Nothing is sent to a guided arm, so where it went next stands in for its goal.
    goals = next_poses(found.state, found.goals, found.body) if stretch.driver == "guiding" else found.goals
    return dataclasses.replace(found, goals=goals, part_of=(of(ticks, {}), stretch.start))
