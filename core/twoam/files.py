"""Writes that either finish or leave nothing behind."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic(target: Path, replace_folder: bool = True) -> Iterator[Path]:
    """Yield a scratch path to fill with a file or a folder, which replaces `target` if the block succeeds.

    Without `replace_folder`, a folder that has files in it by then stays, and that is an `OSError`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        for path in draft.rglob("*") if draft.is_dir() else [draft]:
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        if replace_folder and draft.is_dir() and target.is_dir():
            target.rename(draft.with_name(f"{draft.name}.old"))  # A rename cannot replace a folder with files in it.
        draft.replace(target)
