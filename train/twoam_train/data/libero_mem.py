"""LIBERO-Mem's HDF5 files: the full ones with images, and the raw ones with simulator states alone."""

import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import msgspec
import numpy as np

from twoam.cli import say
from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam.libero import LIBERO, state_from_libero
from twoam.messages import Array
from twoam_sim.frames import AGENT_CAMERA
from twoam_sim.tasks import Task, find_task
from twoam_train.data.episode import Episode, Stage, Views, blame, check_rows, choose_cameras
from twoam_train.data.libero import CENTER, LIBERO_ACTION_DIM, libero_goals
from twoam_train.data.settings import LiberoMemSet
from twoam_train.data.skips import Skips

CAMERAS = ("obs/agentview_rgb", "obs/eye_in_hand_rgb")
ROBOT = "robot"
NO_SUBGOAL = ("0", 0)

Sighting: TypeAlias = tuple[int, tuple[float, float, float, float], str | int]
"""An object's mask id, its box, and the last subgoal in which it took part."""


class _Annotations(msgspec.Struct):
    exo_boxes: list[dict[str, Sighting]]


@dataclass(frozen=True)
class _StoredViews:
    path: Path
    demo: str

    def __call__(self, step: int) -> tuple[Array, Array]:
        with h5py.File(self.path, "r", locking=False) as file:
            agent_view, wrist_view = (file[f"data/{self.demo}/{camera}"][step] for camera in CAMERAS)
        return agent_view, wrist_view


@dataclass(frozen=True)
class _ChosenViews:
    views: Views
    cameras: list[int]

    def __call__(self, step: int) -> list[Array]:
        both = self.views(step)
        return [both[camera] for camera in self.cameras]


def describe(path: Path, _settings: LiberoMemSet) -> Embodiment:
    return Embodiment(simulator_only=True, stock_look=any(map(_has_images, _files(path))))


def _files(path: Path) -> list[Path]:
    return sorted(f for f in path.iterdir() if f.suffix.lower() in (".hdf5", ".h5")) if path.is_dir() else [path]


def _has_images(path: Path) -> bool:
    """twoam draws the others' views itself. Damage is left for the reader to name, or for `skip` to leave out."""
    with suppress(OSError, KeyError, StopIteration), h5py.File(path, "r", locking=False) as file:
        return CAMERAS[0] in next(iter(file["data"].values()))
    return False


def read_episodes(path: Path, settings: LiberoMemSet, policy: Embodiment, skips: Skips) -> Iterator[Episode]:
    cameras = choose_cameras(describe(path, settings), policy, str(path))
    metainfo = _read_metainfo(path if path.is_dir() else path.parent, settings.metainfo)
    for file in _files(path):
        if skips.file(file.stem):
            continue
        if not (numbered := re.match(r"KITCHEN_SCENE1_(\d+)_", file.name, re.IGNORECASE)):
            raise InputError(f"{file} is not named as LIBERO-Mem's files are (KITCHEN_SCENE1_<task>_…), so has no task")
        for episode in _read_file(file, find_task(int(numbered[1])), metainfo, settings, skips):
            yield replace(episode, views=_ChosenViews(episode.views, cameras))


def annotations(frames: Sequence[Mapping[str, Sighting]]) -> tuple[dict[str, Array], list[Stage]]:
    """Each object's boxes, and the stages, from the official `exo_boxes`.

    A subgoal's text is a template that says `basket 1` whichever basket was used, so no object's name is read from it.
    The object that carries the subgoal is the one that was moved.
    """
    boxes: dict[str, Array] = {}
    stages, reached = [], set[str | int](NO_SUBGOAL)
    for step, frame in enumerate(frames):
        for name, (_, box, subgoal) in frame.items():
            if name != ROBOT:
                if name not in boxes:
                    boxes[name] = np.full((len(frames), 4), np.nan)
                boxes[name][step] = box
            if subgoal not in reached:
                reached.add(subgoal)
                touched = [other for other, seen in frame.items() if seen[2] == subgoal and other != ROBOT]
                spot = CENTER if str(subgoal).endswith(CENTER) else None
                stages.append(Stage(step, touched[0] if len(touched) == 1 else None, spot))
    return boxes, stages


def _read_file(
    path: Path, task: Task, metainfo: Mapping[str, Any], settings: LiberoMemSet, skips: Skips
) -> Iterator[Episode]:
    with blame(f"{path.stem}/*"):
        file = h5py.File(path, "r", locking=False)
        demos = sorted(file["data"], key=lambda demo: (len(demo), demo))
    annotated = next((demos for key, demos in metainfo.items() if path.stem.removesuffix("_demo").endswith(key)), None)
    with file:
        for demo in demos:
            if skips.episode(name := f"{path.stem}/{demo}"):
                continue
            with blame(name):
                group = file["data"][demo]
                actions = group["actions"][()]
                check_rows("actions", actions, len(actions), LIBERO_ACTION_DIM)
                if "obs" not in group:
                    from twoam_train.data.libero_states import rebuild  # Only these files need MuJoCo.

                    episode = rebuild(name, task, group["states"][()], actions, settings.render_size)
                else:
                    if annotated is None and demo == demos[0]:
                        say(f"warning: no metainfo.json has boxes for {path.name}. Its labels come from the gripper")
                    episode = _full(name, task, group, actions, _StoredViews(path, demo), annotated)
            if episode:
                yield episode


def _full(
    name: str, task: Task, group: h5py.Group, actions: Array, views: _StoredViews, annotated: Mapping[str, Any] | None
) -> Episode:
    steps = len(actions)
    for camera in CAMERAS:
        if camera not in group:
            raise InputError(f"the camera `{camera}` is missing")
        if len(group[camera]) != steps:
            raise InputError(f"the camera `{camera}` is truncated: it has {len(group[camera])} of {steps} frames")
    robot = check_rows("robot_states", group["robot_states"][()], steps, 9)
    state = state_from_libero(robot[:, 2:5], robot[:, 5:], robot[:, :2])
    frames = []
    if annotated is not None:
        if views.demo not in annotated:
            raise InputError("metainfo.json has no boxes for it")
        frames = msgspec.json.decode(annotated[views.demo], type=_Annotations).exo_boxes
        if len(frames) != steps:
            raise InputError(f"metainfo.json has boxes for {len(frames)} frames, and the episode has {steps}")
    boxes, stages = annotations(frames)
    goals = libero_goals(state, actions[:, :6], actions[:, 6] > 0)
    return Episode(name, LIBERO.rate_hz, task.instruction, state, goals, views, None, AGENT_CAMERA, boxes, stages)


def _read_metainfo(folder: Path, named: str | None) -> dict[str, dict[str, msgspec.Raw]]:
    """The file is 700 MB, so it is mapped, and each demonstration's part is parsed when its turn comes."""
    tasks: dict[str, dict[str, msgspec.Raw]] = {}
    for path in [Path(named).expanduser()] if named else sorted(folder.glob("*metainfo.json")):
        with path.open("rb") as file:
            try:
                text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                found = msgspec.json.decode(text, type=dict[str, dict[str, msgspec.Raw]])
            except (ValueError, msgspec.DecodeError) as error:
                raise InputError(f"{path} is truncated, or is not LIBERO-Mem's metainfo: {error}") from None
        for task, demos in found.items():
            tasks.setdefault(task, {}).update(demos)
    return tasks
