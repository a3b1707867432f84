"""LeRobot data sets as episodes. A few are looked at first, to judge the declaration and how the gripper is driven."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from twoam.cli import say
from twoam.config import suggest
from twoam.embodiment import Embodiment, Gripper, vectors
from twoam.errors import InputError
from twoam.libero import LIBERO
from twoam.messages import STANDARD_VIEWS, Array
from twoam_train.data import gripper, plausibility
from twoam_train.data.declaration import Declaration, declared
from twoam_train.data.episode import Episode, blame, check_rows, choose_cameras
from twoam_train.data.lerobot_files import Column, Entry, Folder, Frames
from twoam_train.data.plausibility import Contradiction
from twoam_train.data.settings import CAMERA_PREFIX, TASK_INDEX, LeRobotSet
from twoam_train.data.skips import Skips

SURVEYED_EPISODES = 24
SUCCESS = "is_episode_successful"
"""DROID publishes its failures too, and marks them in this column."""


class _Motion(NamedTuple):
    state: Array
    goals: Array


@dataclass(frozen=True)
class _Views:
    cameras: list[Callable[[int], Array]]
    mirrored: bool

    def __call__(self, step: int) -> list[Array]:
        return [camera(step)[:, :: -1 if self.mirrored else 1] for camera in self.cameras]


def describe(_root: Path, settings: LeRobotSet) -> Embodiment:
    return declared(settings)


def read_episodes(root: Path, settings: LeRobotSet, policy: Embodiment, skips: Skips) -> Iterator[Episode]:
    data_set = _DataSet(root, settings, policy)
    named = {f"{data_set.folder.name}/{entry['episode_index']}": entry for entry in data_set.folder.entries()}
    entries = {name: entry for name, entry in named.items() if not skips.episode(name)}
    skips.check(str(root))
    try:
        widths = data_set.survey(entries)
    except Contradiction as error:
        raise InputError(f"the data set {root} is not what its [[data.sets]] says: {error}") from None
    if widths:
        say(f"{root}: the gripper's action is a width, so each grasp is trained as a command to close")
    failures = 0
    for name, entry in entries.items():
        with blame(name):
            episode = data_set.episode(name, entry, widths)
        if episode:
            yield episode
        failures += episode is None
    if failures:
        say(f"{root}: leaving out {failures} episodes that `{SUCCESS}` marks as failures")


class _DataSet:
    def __init__(self, root: Path, settings: LeRobotSet, policy: Embodiment) -> None:
        self.folder = folder = Folder(root)
        self._root, self._settings, self._declaration = root, settings, Declaration(settings)
        places = choose_cameras(self._declaration.embodiment, policy, str(root))
        self._cameras = [self._camera_column(place) for place in places]
        self._state, self._action = (
            [folder.column(key, text) for text in _listed(getattr(settings, key))] for key in ("state", "action")
        )
        if settings.task != TASK_INDEX and settings.task not in folder.features:
            raise InputError(f"{root} has no column `{settings.task}`. {suggest(settings.task, [*folder.features])}")
        self._columns = ["timestamp", settings.task, SUCCESS, *(name for name, _ in self._state + self._action)]
        self._tasks = folder.tasks()
        # LIBERO's conversions keep every step, and many say 10 fps.
        self._rate_hz = LIBERO.rate_hz if self._declaration.is_libero else folder.fps

    def survey(self, entries: dict[str, Entry]) -> list[Gripper]:
        """Refuse a declaration that most episodes contradict. Returns the grippers whose action is a width."""
        settings, declaration = self._settings, self._declaration
        plausibility.check_names(_title(settings.state), self.folder.names(self._state), declaration.state)
        motions, contradictions = list[_Motion](), list[str]()
        for name in list(entries)[:: max(1, len(entries) // SURVEYED_EPISODES)]:
            try:
                motions.append(self._motion(self.folder.frames(entries[name], self._columns)))
            except Contradiction as error:
                contradictions.append(f"in episodes such as {name}, {error}")
            except (InputError, OSError, ValueError, KeyError):
                continue  # A damaged episode says nothing of the declaration, and is reported in its turn.
        if len(contradictions) > len(motions):
            raise Contradiction(contradictions[0])

        widths = []
        for stored in declaration.state:
            if (
                isinstance(stored, Gripper)
                and stored.mode == "absolute"
                and (part := stored.standard) in declaration.body.target
            ):
                traces = [self._trace(motion, part) for motion in motions]
                plausibility.check_gripper(traces, stored, settings.starts_closed)
                if gripper.is_width(traces) if settings.gripper_is_width is None else settings.gripper_is_width:
                    widths.append(part)
        return widths

    def episode(self, name: str, entry: Entry, widths: Sequence[Gripper]) -> Episode | None:
        """None for one that is marked as a failure."""
        frames, body = self.folder.frames(entry, self._columns), self._declaration.body
        if SUCCESS in frames.table.column_names and not frames.numbers([Column(SUCCESS)]).any():
            return None
        state, goals = self._motion(frames)
        for part, span in vectors.spans(body.target):
            if part in widths:
                goals[:, span.start] = gripper.as_commands(goals[:, span.start])
        cameras = [self.folder.camera(key, entry, frames) for key in self._cameras]
        views = _Views(cameras, self._declaration.embodiment.mirrored)
        told = self._instruction(entry, frames)
        return Episode(name, self._rate_hz, told, state, goals, views, camera=self._settings.camera, body=body)

    def _motion(self, frames: Frames) -> _Motion:
        declaration, fps, steps = self._declaration, self.folder.fps, len(frames.table)
        times = frames.numbers([Column("timestamp")])[:, 0]
        if (off := ~(np.abs(times - np.arange(steps) / fps) < 0.5 / fps)).any():
            step = off.argmax()
            raise Contradiction(f"its rate is not {fps:g} Hz, as info.json says: step {step} is at {times[step]:.3f} s")
        stored, actions = frames.numbers(self._state), declaration.action_numbers(frames.numbers(self._action))
        for key, rows, parts in (("state", stored, declaration.state), ("action", actions, declaration.action)):
            title = _title(getattr(self._settings, key))
            plausibility.check_stored(title, check_rows(title, rows, *rows.shape), parts)
        state = declaration.states(stored)
        goals = declaration.goals(actions, state, 1 / self._rate_hz)
        plausibility.check_motion(state, goals, declaration.body)
        plausibility.check_velocities(actions, declaration.action, state, declaration.body)
        return _Motion(state, goals)

    def _trace(self, motion: _Motion, part: Gripper) -> gripper.Trace:
        body = self._declaration.body
        poses = body.pose(motion.state, body.state, part.arm)
        measured = vectors.convert(motion.state, body.state, (part,))
        commanded = vectors.convert(motion.goals, body.target, (part,))
        return gripper.Trace(measured[:, 0], commanded[:, 0], None if poses is None else poses[:, 2])

    def _instruction(self, entry: Entry, frames: Frames) -> str | list[str]:
        """Each frame's own, as LeRobot trains on. The episode's list of tasks may be absent, stale or in any order."""
        column = self._settings.task
        if column in frames.table.column_names and (self._tasks or column != TASK_INDEX or not entry.get("tasks")):
            cells = frames.table[column].to_pylist()
        else:
            cells = (entry.get("tasks") or [""])[:1]
        sentences = [self._sentence(cell[0] if isinstance(cell, list) else cell) for cell in cells]
        return sentences if len(set(sentences)) > 1 else sentences[0]

    def _sentence(self, task: str | int | None) -> str:
        if task is None or isinstance(task, str):
            return (task or "").strip()
        if task not in self._tasks:
            raise InputError(f"its task is number {task}, and meta/tasks has no sentence for that")
        return self._tasks[task].strip()

    def _camera_column(self, place: int) -> str:
        settings, found = self._settings, self._declaration.embodiment
        camera = found.cameras[place]
        key = STANDARD_VIEWS[place] if place < len(STANDARD_VIEWS) and not settings.cameras else "cameras"
        if settings.cameras:
            columns = [settings.cameras[camera]]
        elif key != "cameras" and getattr(settings, key) != CAMERA_PREFIX + key:
            columns = [getattr(settings, key)]
        else:
            names = (camera, *(alias for alias, meant in found.aliases.items() if meant == camera))
            columns = [prefix + name for prefix in (CAMERA_PREFIX, "") for name in names]
        if (column := next((name for name in columns if name in self.folder.cameras), None)) is None:
            raise InputError(
                f"{self._root} has no camera `{columns[0]}`. Set `{key}` in its [[data.sets]]"
                f"{', or list all as `cameras`' * (key != 'cameras')}. {suggest('', self.folder.cameras)}"
            )
        return column


def _listed(columns: str | Sequence[str]) -> Sequence[str]:
    return [columns] if isinstance(columns, str) else columns


def _title(columns: str | Sequence[str]) -> str:
    return " + ".join(_listed(columns))
