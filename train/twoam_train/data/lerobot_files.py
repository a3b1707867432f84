"""A LeRobot folder's files: v2 has one for each episode, and v3 joins episodes and records where each starts."""

import contextlib
import functools
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from twoam.config import convert, suggest
from twoam.errors import InputError
from twoam.messages import Array
from twoam_train.data.video import VideoFrames

VERSIONS = ("v2.0", "v2.1", "v3.0")
Entry = dict[str, Any]
"""What the metadata says of one episode."""

_SLICED = re.compile(r"(?P<name>.+?)\[\s*(?P<start>-?\d+)?\s*(?P<colon>:)?\s*(?P<end>-?\d+)?\s*\]")


class _Feature(msgspec.Struct):
    dtype: str
    shape: list[int] = []
    names: Any = None


class _Info(msgspec.Struct):
    codebase_version: str
    fps: Annotated[float, msgspec.Meta(gt=0)]
    total_episodes: int
    chunks_size: Annotated[int, msgspec.Meta(ge=1)]
    features: dict[str, _Feature]
    data_path: str
    video_path: str | None = None


class _Modality(msgspec.Struct):
    start: int
    end: int
    original_key: str | None = None


class _Modalities(msgspec.Struct):
    state: dict[str, _Modality] = {}
    action: dict[str, _Modality] = {}


class _Task(msgspec.Struct):
    task_index: int
    task: str | None


class Column(NamedTuple):
    name: str
    span: slice = slice(None)


class Frames(NamedTuple):
    """One episode's rows of a data file."""

    table: pa.Table
    path: Path
    first_row: int

    def numbers(self, columns: Sequence[Column]) -> Array:
        cells = (np.array(self.table[name].to_pylist(), dtype=np.float64) for name, _ in columns)
        return np.hstack([rows.reshape(len(rows), -1)[:, span] for rows, (_, span) in zip(cells, columns, strict=True)])


@dataclass(frozen=True)
class _StoredImages:
    """A camera whose images are a column of the parquet file."""

    path: Path
    column: str
    first_row: int

    def __call__(self, step: int) -> Array:
        row, group = self.first_row + step, 0
        with pq.ParquetFile(self.path) as file:
            while row >= (rows := file.metadata.row_group(group).num_rows):
                row, group = row - rows, group + 1
            cell = file.read_row_group(group, [self.column], use_threads=False).column(0)[row].as_py()
        if not (cell and cell["bytes"]):
            raise InputError(f"the camera `{self.column}` has no image at step {step}")
        return np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("RGB"))


class Folder:
    def __init__(self, root: Path) -> None:
        self._root, self.name = root, root.resolve().name
        if not (file := root / "meta" / "info.json").is_file():
            raise InputError(f"{root} has no meta/info.json, so it is not the top folder of a LeRobot data set")
        self._info = info = convert(_json(_text(file), str(file)), _Info, str(file))
        if info.codebase_version not in VERSIONS:
            raise InputError(f"{root} is LeRobot {info.codebase_version}, and twoam reads {', '.join(VERSIONS)}")
        self.fps, self.features = info.fps, info.features.keys()
        self.cameras = [name for name, kind in info.features.items() if kind.dtype in ("video", "image")]
        self._table = functools.lru_cache(maxsize=1)(_read_table)  # In v3, neighbours share a file.

    def entries(self) -> list[Entry]:
        meta, entries = self._root / "meta", list[Entry]()
        if self._info.codebase_version.startswith("v2"):
            for line in _lines(file := meta / "episodes.jsonl"):
                entries.append(_json(line, f"episode {self.name}/{len(entries)}: its line in {file}"))
        else:
            for file in sorted(meta.glob("episodes/*/*.parquet")):
                try:
                    wanted = [name for name in pq.read_schema(file).names if not name.startswith("stats/")]
                    entries += pq.read_table(file, columns=wanted).to_pylist()
                except pa.ArrowException:
                    raise InputError(f"episode {self.name}/{len(entries)}: {file} is truncated or damaged") from None
        if len(entries) < self._info.total_episodes:
            raise InputError(
                f"episode {self.name}/{len(entries)}: the list of episodes in {meta} is truncated "
                f"before it, as info.json counts {self._info.total_episodes}. Copy the data set again"
            )
        return entries

    def tasks(self) -> dict[int, str]:
        """The sentence for each `task_index`."""
        rows, file = list[Any](), self._root / "meta" / "tasks.parquet"
        if file.is_file():
            # The sentences are a pandas index, which only some versions give a name.
            rows = [{"task": row.get("__index_level_0__")} | row for row in _read_table(file).to_pylist()]
        elif (file := file.with_suffix(".jsonl")).is_file():
            rows = [_json(line, str(file)) for line in _lines(file)]
        tasks = convert(rows, list[_Task], str(file))
        return {task.task_index: task.task for task in tasks if task.task is not None}

    def column(self, key: str, text: str) -> Column:
        """`text` is a column or a name in GR00T's modality.json, or a slice of a column such as `action[0:6]`."""
        numeric = [name for name, kind in self._info.features.items() if kind.dtype not in ("video", "image", "string")]
        choices = self._modalities() | {name: Column(name) for name in numeric}
        if text in choices:
            return choices[text]
        if (sliced := _SLICED.fullmatch(text)) and sliced["name"] in numeric:
            start, end = (None if digits is None else int(digits) for digits in sliced.group("start", "end"))
            return Column(sliced["name"], slice(start, end if sliced["colon"] or start is None else start + 1 or None))
        raise InputError(
            f"{self._root} has no column `{text}`. Set `{key}` in its [[data.sets]]. {suggest('', [*choices])}"
        )

    def names(self, columns: Sequence[Column]) -> list[str]:
        """What info.json calls each number, or nothing unless it names them all."""
        found: list[str] = []
        for name, span in columns:
            feature = self._info.features.get(name, _Feature(""))
            names = next(iter(feature.names.values()), None) if isinstance(feature.names, dict) else feature.names
            if not isinstance(names, list) or [len(names)] != feature.shape:
                return []
            found += map(str, names[span])
        return found

    def frames(self, entry: Entry, columns: Sequence[str]) -> Frames:
        """Those of `columns` that the file has."""
        index, listed = entry["episode_index"], self._path(self._info.data_path, entry, "data")
        wanted = tuple(dict.fromkeys(["episode_index", *columns]))

        def read(path: Path) -> Frames:
            table = self._table(path, wanted)
            rows = np.flatnonzero(table["episode_index"].to_numpy() == index)
            if len(rows) != entry["length"] or not len(rows):
                raise OSError(f"{path} has {len(rows)} of its {entry['length']} frames")
            return Frames(table.take(rows), path, int(rows[0]))

        try:
            return read(listed)
        except OSError:
            # LeRobot reads every data file as one table, so it never noticed converters that left stale file numbers.
            if self._homes.get(index, listed) == listed:
                raise
            return read(self._homes[index])

    def camera(self, key: str, entry: Entry, frames: Frames) -> Callable[[int], Array]:
        if self._info.features[key].dtype == "image":
            return _StoredImages(frames.path, key, frames.first_row)
        path = self._path(self._info.video_path or "", entry, f"videos/{key}", video_key=key)
        if not path.is_file():
            raise InputError(f"the camera `{key}` is missing: there is no {path}")
        return VideoFrames(path, entry.get(f"videos/{key}/from_timestamp", 0.0), self.fps)

    @functools.cached_property
    def _homes(self) -> dict[int, Path]:
        """The data file that really holds each episode."""
        homes: dict[int, Path] = {}
        for path in sorted(self._root.glob("data/*/*.parquet")):
            with contextlib.suppress(OSError):  # A damaged file is reported with the episodes that are listed in it.
                indices = _read_table(path, ("episode_index",))["episode_index"]
                homes |= dict.fromkeys(indices.unique().to_pylist(), path)
        return homes

    def _modalities(self) -> dict[str, Column]:
        if not (file := self._root / "meta" / "modality.json").is_file():
            return {}
        found = convert(_json(_text(file), str(file)), _Modalities, str(file))
        return {
            f"{kind}.{name}": Column(part.original_key or column, slice(part.start, part.end))
            for kind, column, parts in (("state", "observation.state", found.state), ("action", "action", found.action))
            for name, part in parts.items()
        }

    def _path(self, template: str, entry: Entry, table: str, **fields: str) -> Path:
        index = entry["episode_index"]
        places = {part: entry.get(f"{table}/{part}", 0) for part in ("chunk_index", "file_index")}
        if None in places.values():
            raise InputError(f"the list of episodes names no file for its {table}")
        path = Path(
            template.format(episode_index=index, episode_chunk=index // self._info.chunks_size, **places, **fields)
        )
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"info.json points outside the data set, to {path}")
        return self._root / path


def _read_table(path: Path, columns: tuple[str, ...] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns and [name for name in columns if name in file.schema_arrow.names])
    except pa.ArrowInvalid:
        raise OSError(f"{path} is not a whole parquet file") from None


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def _lines(path: Path) -> list[str]:
    return list(filter(str.strip, _text(path).split("\n")))


def _json(text: str, source: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise InputError(f"{source} is truncated or damaged: {error}") from None
