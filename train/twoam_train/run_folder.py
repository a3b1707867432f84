"""A run's output folder. `run.json` is written last at each save, so a kill at any moment leaves one whole save."""

import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from twoam.config import Settings
from twoam.errors import InputError
from twoam.files import atomic
from twoam_model.weights import read_file
from twoam_train.config import Config, upgraded
from twoam_train.parallel import Processes
from twoam_train.statistics import Statistics

VERSION = 1
MAY_CHANGE = {
    f"train.{key}" for key in ("steps", "compile", "recompute", "workers", "log_every", "save_every", "save_dtype")
}


class Progress(Settings, frozen=True):
    version: int
    step: int
    processes: int
    config: Config
    statistics: Statistics


class RunFolder:
    def __init__(self, path: Path, config: Config, processes: Processes) -> None:
        self.model_file, self.logs, self._progress_file = path / "model.pt", path / "logs", path / "run.json"
        self._path, self._processes = path, processes
        self._config = config
        self.saved = self._read_progress()
        """Where the run stands, or None for a new one."""

    def claim(self) -> Any:
        """An open file that keeps other runs out of the folder until it is closed."""
        self._path.mkdir(parents=True, exist_ok=True)
        lock = (self._path / f".lock-{self._processes.rank}").open("w")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise InputError(
                f"another twoam-train is writing to {self._path}. Stop it, or choose another --out"
            ) from None
        return lock

    def load_state(self, step: int) -> dict[str, Any]:
        return read_file(self._state_file(step))

    def save_state(self, step: int, state: dict[str, Any]) -> None:
        """Each process keeps its own shard, so that nothing is gathered."""
        with atomic(self._state_file(step)) as draft:
            torch.save(state, draft)

    def commit(self, step: int, statistics: Statistics) -> None:
        processes = self._processes
        processes.wait_for_everyone()
        if processes.rank == 0:
            progress = Progress(VERSION, step, processes.count, self._config, statistics)
            with atomic(self._progress_file) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(progress)))
        processes.wait_for_everyone()
        for file in self._path.glob(f"resume/step-*-process-{processes.rank}.pt"):
            if file != self._state_file(step):
                file.unlink()

    def _state_file(self, step: int) -> Path:
        return self._path / "resume" / f"step-{step}-process-{self._processes.rank}.pt"

    def _read_progress(self) -> Progress | None:
        fresh = "To train on from its weights, set model.start to its model.pt and choose another --out"
        if not self._progress_file.exists():
            if self.model_file.exists():
                raise InputError(f"{self._path} holds a model but no run to resume. {fresh}")
            return None
        try:
            saved = msgspec.json.decode(self._progress_file.read_bytes(), type=Progress)
        except msgspec.MsgspecError as error:
            raise InputError(f"{self._progress_file} cannot be read: {error}. {fresh}") from None
        if saved.version != VERSION:
            raise InputError(f"{self._progress_file} has format version {saved.version}, not {VERSION}. Upgrade twoam")
        if saved.step == 0:
            return None
        old, new = (
            msgspec.json.decode(msgspec.json.encode(config)) for config in (upgraded(saved.config), self._config)
        )
        changes = [change for key, change in _differences(old, new) if key not in MAY_CHANGE]
        if saved.processes != self._processes.count:
            changes.append(f"it had {saved.processes} processes")
        if changes:
            raise InputError(f"{self._path} holds a run with other settings: {'; '.join(changes)}. {fresh}")
        return saved


def _differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after, f"{prefix}{key}.")
        elif before != after:
            yield prefix + key, f"{prefix}{key} was {before}"
