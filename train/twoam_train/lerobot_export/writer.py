"""LeRobot v3's files, written without LeRobot. Each episode has a table and videos of its own."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from twoam.embodiment import Embodiment, Gripper, Joints, Numbers, Parts
from twoam.messages import Array
from twoam.video import VideoWriter
from twoam_model.lerobot import embodiment_record
from twoam_model.lerobot.statistics import ACTION, STATE
from twoam_train.data.settings import CAMERA_PREFIX
from twoam_train.statistics import least_scales

EMBODIMENT_FILE = "meta/twoam.json"
_FILES_A_CHUNK = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_DATA_PATH, _VIDEO_PATH = f"data/{_FILE}.parquet", f"videos/{{video_key}}/{_FILE}.mp4"
_X264 = {"g": "2", "bf": "0", "crf": "18"}
"""Training reads single frames at random, so every other one is a key frame."""
_INDICES = ("frame_index", "episode_index", "index", "task_index")
_POSE_NAMES = ("x", "y", "z", "r11", "r12", "r13", "r21", "r22", "r23")
_SAMPLED_PIXELS_A_SIDE = 4
# LeRobot finds a task by its row, and takes the sentence from the index of the table as pandas reads it.
_TASKS_AS_INDEX = {
    "index_columns": ["task"],
    "column_indexes": [],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype, "metadata": None}
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}


class SetWriter:
    def __init__(self, root: Path, embodiment: Embodiment, sizes: Sequence[tuple[int, int]]) -> None:
        """The parts are those of `codec.continuous`, and the rate is whole. `sizes` are heights and widths."""
        self._root, self._embodiment, self._fps = root, embodiment, round(embodiment.rate_hz)
        self._sizes = {CAMERA_PREFIX + camera: size for camera, size in zip(embodiment.cameras, sizes, strict=True)}
        self._parts = {STATE: embodiment.state, ACTION: embodiment.action}
        self._rows: dict[str, list[Array]] = {key: [] for key in (*self._parts, *self._sizes)}
        self._entries, self._tasks, self._frames = list[dict[str, Any]](), dict[str, int](), 0

    def add_episode(self, state: Array, actions: Array, tasks: Sequence[str], views: Iterable[Sequence[Array]]) -> None:
        number, first, length = len(self._entries), self._frames, len(tasks)
        place = dict(zip(("chunk_index", "file_index"), divmod(number, _FILES_A_CHUNK), strict=True))
        self._write_videos(place, views)
        frames, task_numbers = np.arange(length), [self._tasks.setdefault(task, len(self._tasks)) for task in tasks]
        columns: dict[str, Any] = {"timestamp": (frames / self._fps).astype(np.float32)}
        columns |= zip(_INDICES, (frames, np.full(length, number), first + frames, task_numbers), strict=True)
        for key, rows in ((STATE, state.astype(np.float32)), (ACTION, actions.astype(np.float32))):
            columns[key] = pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])
            self._rows[key].append(rows)
        pq.write_table(pa.table(columns), self._file(_DATA_PATH.format(**place)))

        self._frames += length
        entry = {"episode_index": number, "tasks": list(dict.fromkeys(tasks)), "length": length}
        entry |= {"dataset_from_index": first, "dataset_to_index": self._frames}
        clip = place | {"from_timestamp": 0.0, "to_timestamp": length / self._fps}
        tables: dict[str, Mapping[str, float]] = {"data": place, "meta/episodes": dict.fromkeys(place, 0)}
        tables |= {f"videos/{key}": clip for key in self._sizes}
        self._entries.append(entry | {f"{name}/{key}": row[key] for name, row in tables.items() for key in row})

    def finish(self) -> None:
        entries = f"meta/episodes/{_FILE}.parquet".format(chunk_index=0, file_index=0)
        pq.write_table(pa.Table.from_pylist(self._entries), self._file(entries))
        tasks = {"task_index": list(self._tasks.values()), "task": list(self._tasks)}
        pq.write_table(
            pa.table(tasks, metadata={"pandas": json.dumps(_TASKS_AS_INDEX)}), self._file("meta/tasks.parquet")
        )
        documents = {
            "meta/info.json": self._info(),
            "meta/stats.json": self._stats(),
            EMBODIMENT_FILE: self._embodiment,
        }
        for name, content in documents.items():
            self._file(name).write_bytes(msgspec.json.format(msgspec.json.encode(content)))

    def _write_videos(self, place: dict[str, int], frames: Iterable[Sequence[Array]]) -> None:
        pixels: dict[str, list[Array]] = {key: [] for key in self._sizes}
        with ExitStack() as stack:
            paths = (self._root / _VIDEO_PATH.format(video_key=key, **place) for key in self._sizes)
            videos = [stack.enter_context(closing(VideoWriter(path, self._fps, _X264))) for path in paths]
            for views in frames:
                for video, sampled, view in zip(videos, pixels.values(), views, strict=True):
                    video.write(view)
                    down, across = (side // _SAMPLED_PIXELS_A_SIDE for side in view.shape[:2])
                    sampled.append(view[down // 2 :: down, across // 2 :: across].copy().reshape(-1, 3, 1, 1))
        for key, sampled in pixels.items():
            self._rows[key].append(np.concatenate(sampled))

    def _info(self) -> dict[str, Any]:
        features: dict[str, Any] = {}
        for key, parts in self._parts.items():
            features[key] = {"dtype": "float32", "shape": [len(names := _names(parts))], "names": names}
        for key, (height, width) in self._sizes.items():
            video = {"height": height, "width": width, "channels": 3, "fps": self._fps, "codec": "h264"}
            video |= {"pix_fmt": "yuv420p", "is_depth_map": False}
            features[key] = {"dtype": "video", "shape": [height, width, 3], "names": ["height", "width", "channels"]}
            features[key]["info"] = {f"video.{name}": value for name, value in video.items()} | {"has_audio": False}
        for key in ("timestamp", *_INDICES):
            features[key] = {"dtype": "int64" if key in _INDICES else "float32", "shape": [1], "names": None}
        return {
            "codebase_version": "v3.0",
            "robot_type": None,
            "fps": self._fps,
            "total_episodes": len(self._entries),
            "total_frames": self._frames,
            "total_tasks": len(self._tasks),
            "chunks_size": _FILES_A_CHUNK,
            "splits": {"train": f"0:{len(self._entries)}"},
            "data_path": _DATA_PATH,
            "video_path": _VIDEO_PATH,
            "features": features,
        }

    def _stats(self) -> dict[str, Any]:
        rows = {key: np.concatenate(pieces) for key, pieces in self._rows.items()}
        stats = {key: _statistics(rows[key], least_scales(parts)) for key, parts in self._parts.items()}
        stats |= {key: _statistics(rows[key] / 255) for key in self._sizes}
        return stats | {embodiment_record.KEY: embodiment_record.as_statistics(self._embodiment)}

    def _file(self, name: str) -> Path:
        (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
        return path


def _statistics(rows: Array, least_scale: Array | float = 0.0) -> dict[str, Any]:
    """LeRobot divides by a spread however small, so a number that seldom changes would reach 1e8 when it does."""
    rows = rows.astype(np.float64)
    found = {"mean": rows.mean(axis=0), "std": np.maximum(rows.std(axis=0), least_scale), "q50": np.median(rows, 0)}
    for low_name, high_name, tail in (("min", "max", 0), ("q01", "q99", 0.01), ("q10", "q90", 0.1)):
        low, high = np.quantile(rows, [tail, 1 - tail], axis=0)
        margin = np.maximum(least_scale - (high - low) / 2, 0)
        # Off centre by half of one of π0.5's 256 bins, or rounding would decide which of two a constant falls in.
        found |= {low_name: low - margin * (1 + 1 / 256), high_name: high + margin * (1 - 1 / 256)}
    return {name: values.tolist() for name, values in found.items()} | {"count": [len(rows)]}


def _names(parts: Parts) -> list[str]:
    """With relative actions, LeRobot leaves those numbers absolute whose names have `gripper` in them."""
    names: list[str] = []
    for part in parts:
        own: Sequence[str] = ["gripper"] if isinstance(part, Gripper) else _POSE_NAMES
        if isinstance(part, Joints | Numbers):
            noun = "joint" if isinstance(part, Joints) else part.name or "number"
            own = [f"{noun}_{number + 1}" for number in range(part.count)]
        names += [f"{part.arm}.{name}" if part.arm else name for name in own]
    return names
