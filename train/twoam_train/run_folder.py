"""A run's output folder. `run.json` is written last at each save, so a kill at any moment leaves one whole save."""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
import torch

from twoam.config import Settings
from twoam.errors import InputError, TwoamError
from twoam.files import atomic
from twoam_model.weights import read_file
from twoam_train.config import Config, upgraded
from twoam_train.parallel import Processes
from twoam_train.statistics import Statistics

VERSION = 2
MAY_CHANGE = (
    *(f"train.{key}" for key in ("steps", "compile", "recompute", "workers", "log_every")),
    *(f"train.{key}" for key in ("save_every", "keep", "save_dtype")),
    "eyes.*",
    "lerobot.*",
    # How many of the starter's demonstrations to record. A run trains on whatever their folder holds.
    "data.options.episodes",
    "data.options.whole_tasks",
    # The remedies that errors name, which a stopped run must be able to take.
    "data.sets.*.skip",
    "data.sets.*.starts_closed",
    "model.prompt.buckets",
)
_FRESH = "To train on from its weights, set model.start to its model.pt and choose another --out"


class Progress(Settings, frozen=True):
    version: int
    step: int
    processes: int
    config: Config
    statistics: Statistics
    words: tuple[str, ...] = ()
    """Those that the run added to the starter's vocabulary. Version 1 added none."""


class RunFolder:
    """It keeps other runs out from before anything is read until it is closed."""

    def __init__(self, path: Path, config: Config, processes: Processes) -> None:
        self.model_file, self.logs, self._progress_file = path / "model.pt", path / "logs", path / "run.json"
        self._path, self._processes, self._config = path, processes, config
        path.mkdir(parents=True, exist_ok=True)
        self._lock = (path / f".lock-{processes.rank}").open("w")
        try:
            self._claim()
            self.saved = self._read_progress()
            """Where the run stood, or None for a new one."""
        except BaseException:
            self.close()
            raise
        self.saved_step = self.saved.step if self.saved else 0

    def close(self) -> None:
        self._lock.close()

    def make_room(self, save_bytes: int, model_bytes: int) -> None:
        """Clear what an interrupted save left, and refuse a disk that has no room for the rest of the run."""
        self._remove_other_states()
        if self._processes.rank == 0:
            for draft in (*self._path.glob(".model.pt.*"), *self._path.glob("*/.step-*")):
                shutil.rmtree(draft)
        self._processes.wait_for_everyone()
        settings, kept = self._config.train, self._earlier_files()
        between = (settings.steps - 1) // settings.save_every - self.saved_step // settings.save_every
        unkept = self.saved_step > 0 and self._earlier_file() not in kept
        copies = max(0, min(between + unkept, settings.keep - len(kept)))
        # A save is written beside the last one, which a new run has yet to make.
        needed_bytes = save_bytes * (2 if between and not self.saved_step else 1) + copies * model_bytes
        if (free_bytes := shutil.disk_usage(self._path).free) < needed_bytes:
            raise TwoamError(
                f"the disk of {self._path} has {free_bytes / 1e6:,.1f} MB free, and saving this run takes "
                f"{needed_bytes / 1e6:,.1f} MB. Free some space, {'lower train.keep, ' * bool(copies)}"
                "or choose an --out on another disk"
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch.save reports a failed write as the latter, with no errno.
            cause = error.strerror or error if isinstance(error, OSError) else "a file was cut short"
            free_mb = shutil.disk_usage(self._path).free / 1e6
            then = f"resumes after step {self.saved_step}" if self.saved_step else "starts again"
            raise TwoamError(
                f"cannot write to {self._path}: {cause}. Its disk or your quota is likely full ({free_mb:,.0f} MB "
                f"free). Make room, and the same command {then}"
            ) from error

    def load_state(self) -> dict[str, Any]:
        if not (file := self._state_file(self.saved_step)).is_file():
            raise InputError(f"{file} is missing, so the run cannot go on. {_FRESH}")
        return read_file(file)

    def save_state(self, step: int, state: dict[str, Any]) -> None:
        """Each process keeps its own shard, so that nothing is gathered."""
        with self.writing(), atomic(self._state_file(step)) as draft:
            torch.save(state, draft)

    def commit(self, step: int, statistics: Statistics, words: tuple[str, ...]) -> None:
        processes = self._processes
        processes.wait_for_everyone()
        if processes.rank == 0:
            progress = Progress(VERSION, step, processes.count, self._config, statistics, words)
            with self.writing(), atomic(self._progress_file) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(progress)))
        processes.wait_for_everyone()
        self.saved_step = step
        self._remove_other_states()

    def keep_model(self) -> None:
        """Copy the last save before training goes on. Doing so during the next would delay a stop."""
        if self._processes.rank or not self.saved_step or not self.model_file.exists():
            return
        file, keep = self._earlier_file(), self._config.train.keep
        for old in sorted({*self._earlier_files(), file}, reverse=True)[keep:]:
            old.unlink(missing_ok=True)
        if keep and not file.exists():  # If it does, a killed save may have left a later step in model.pt.
            with self.writing(), atomic(file) as draft:
                shutil.copyfile(self.model_file, draft)

    def _earlier_file(self) -> Path:
        return self._path / "earlier" / f"step-{self.saved_step:09d}.pt"

    def _earlier_files(self) -> list[Path]:
        """Only those that it named itself, so that a renamed one is the user's."""
        return list(self._path.glob(f"earlier/step-{'[0-9]' * 9}.pt"))

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another twoam-train is writing to {self._path}. Stop it, or choose another --out"
            raise InputError(message) from None

    def _remove_other_states(self) -> None:
        for file in self._path.glob(f"resume/step-*-process-{self._processes.rank}.pt"):
            if file != self._state_file(self.saved_step):
                file.unlink()

    def _state_file(self, step: int) -> Path:
        return self._path / "resume" / f"step-{step}-process-{self._processes.rank}.pt"

    def _read_progress(self) -> Progress | None:
        if not self._progress_file.exists():
            if self.model_file.exists():
                raise InputError(f"{self._path} holds a model but no run to resume. {_FRESH}")
            return None
        try:
            saved = msgspec.json.decode(self._progress_file.read_bytes(), type=Progress)
        except msgspec.MsgspecError as error:
            raise InputError(f"{self._progress_file} cannot be read: {error}. {_FRESH}") from None
        if saved.version not in (1, VERSION):
            raise InputError(f"{self._progress_file} has format version {saved.version}, not {VERSION}. Upgrade twoam")
        if saved.step == 0:
            return None
        saved = _from_version_1(saved, self._config) if saved.version == 1 else saved
        old, new = (msgspec.json.decode(msgspec.json.encode(config)) for config in (saved.config, self._config))
        changes = [
            f"{key} was {before}"
            for key, before in _differences(old, new)
            if not any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE)
        ]
        if saved.processes != self._processes.count:
            changes.append(f"it had {saved.processes} processes")
        if changes:
            raise InputError(f"{self._path} holds a run with other settings: {'; '.join(changes)}. {_FRESH}")
        return saved


def _from_version_1(saved: Progress, config: Config) -> Progress:
    """It wrote out an `instruction_probability` of 0.1 where its config, like `config`, gave none."""
    replace, old = msgspec.structs.replace, upgraded(saved.config)
    if (old.data.instruction_probability, config.data.instruction_probability) == (0.1, None):
        old = replace(old, data=replace(old.data, instruction_probability=None))
    return replace(saved, config=old)


def _differences(before: Any, after: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted key and the old value of each setting that has changed."""
    if key == "data.sets" and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _differences(pair[0], pair[1], f"{key}.{index}")
    elif isinstance(before, dict) and isinstance(after, dict):
        for name in sorted(before.keys() | after.keys()):
            yield from _differences(before.get(name), after.get(name), f"{key}.{name}".lstrip("."))
    elif before != after:
        yield key, before
