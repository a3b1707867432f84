"""Where a bundle is written: a new folder or an earlier bundle, also behind a link or as a mount point."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import psutil

from twoam import bundle
from twoam.errors import InputError
from twoam.files import atomic

_DRAFT = ".twoam-draft."
_FILE_SYSTEMS_OWN = "lost+found"


def check_destination(out: Path) -> None:
    """An export replaces `out`, which must therefore hold nothing but an earlier bundle and its engines."""
    if not out.exists():
        return
    try:
        ours = {bundle.MANIFEST, bundle.ENGINES, *msgspec.json.decode((out / bundle.MANIFEST).read_bytes())["seal"]}
    except (OSError, msgspec.DecodeError, KeyError, TypeError):
        ours = set()
    found = [out] if out.is_file() else [path for path in _contents(out) if not path.name.startswith(_DRAFT)]
    if foreign := [path for path in found if not {path.name, f"files.{path.name}"} & ours]:
        raise InputError(f"{foreign[0]} is no part of a bundle, and exporting would replace it. Choose another --out")


@contextmanager
def replacing(out: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files become the bundle `out` if the block succeeds."""
    out = out.resolve()  # A link stays, and what it points to is replaced.
    with _inside(out) if _is_mount_point(out) else atomic(out) as draft:
        draft.mkdir()
        yield draft


def _is_mount_point(path: Path) -> bool:
    """`os.path.ismount` alone misses a folder that is bound from the same file system."""
    return os.path.ismount(path) or str(path) in {mount.mountpoint for mount in psutil.disk_partitions(all=True)}


@contextmanager
def _inside(out: Path) -> Iterator[Path]:
    """A mount point cannot be renamed, so its files are. Until the manifest follows, their hashes refuse any load."""
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=out) as scratch:
        whole = Path(scratch, "bundle")
        with atomic(whole) as draft:
            yield draft
        names = sorted((path.name for path in whole.iterdir()), key=lambda name: name == bundle.MANIFEST)
        for stale in (path for path in _contents(out) if path.name not in names and path != Path(scratch)):
            shutil.move(stale, scratch)
        for name in names:
            (whole / name).replace(out / name)


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != _FILE_SYSTEMS_OWN]
