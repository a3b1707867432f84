"""The one way into every format of data set."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol, cast

from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam_train.data.episode import Episode
from twoam_train.data.settings import DataSet, LeRobotSet, LiberoMemSet, RecordingSet
from twoam_train.data.skips import Skips

# By name, so that a run imports only the libraries that its own formats need.
_MODULES = {LiberoMemSet: "libero_mem", LeRobotSet: "lerobot", RecordingSet: "recordings"}


class Reader(Protocol):
    def describe(self, path: Path, settings: Any) -> Embodiment:
        """The cameras and parts that the set holds, and the rate of its robot if that is known."""
        ...

    def read_episodes(self, path: Path, settings: Any, policy: Embodiment, skips: Skips) -> Iterator[Episode]: ...


def describe(data_set: DataSet) -> Embodiment:
    return _reader(data_set).describe(Path(data_set.path).expanduser(), data_set)


def read_episodes(data_set: DataSet, policy: Embodiment) -> Iterator[Episode]:
    path, skips = Path(data_set.path).expanduser(), Skips(data_set.skip)
    if not path.exists():
        raise InputError(f"the data set {path} does not exist. Set its path: --set data.sets.0.path=FOLDER")
    yield from _reader(data_set).read_episodes(path, data_set, policy, skips)
    skips.check(str(path))


def _reader(data_set: DataSet) -> Reader:
    return cast(Reader, importlib.import_module(f"twoam_train.data.{_MODULES[type(data_set)]}"))
