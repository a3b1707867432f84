"""Engines map a bundle's weights instead of copying them, so a file that is rewritten would change their actions."""

import os
from contextlib import ExitStack

from twoam.bundle import Bundle, stream_hash
from twoam.errors import TwoamError


class FileWatch:
    """Holds the files open, so a bundle that is renamed, deleted or exported again stays as it was."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        with ExitStack() as opening:
            self._files = {name: opening.enter_context(bundle.path(name).open("rb")) for name in bundle.manifest.files}
            self._seen = {name: os.fstat(file.fileno()) for name, file in self._files.items()}
            self.close = opening.pop_all().close

    def check(self) -> None:
        """Raise if any file has been written to since this was made. A write stamps a file before it changes it."""
        for name, file in self._files.items():
            now, then = os.fstat(file.fileno()), self._seen[name]
            if now.st_ctime_ns == then.st_ctime_ns and now.st_mtime_ns == then.st_mtime_ns:
                continue
            written = (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)
            # A new mode or link changes only ctime. So does a copy that restores mtime, which only the hash can show.
            if written or (now.st_nlink and stream_hash(file) != self._bundle.manifest.files[name]):
                raise TwoamError(
                    f"{self._bundle.folder / name} was rewritten while in use. Load the bundle again. To replace one "
                    "that is in use, export over it or rename another into its place"
                )
            self._seen[name] = now
