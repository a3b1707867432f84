"""A data set's `skip` list. An entry that matches nothing is a mistake, which would leave a failure in the data."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from twoam.errors import InputError


class Skips:
    def __init__(self, patterns: Sequence[str] = ()) -> None:
        self._patterns, self._used, self._names = patterns, set[str](), list[str]()

    def episode(self, name: str) -> bool:
        self._names.append(name)
        matches = {pattern for pattern in self._patterns if name == pattern or fnmatchcase(name, pattern)}
        self._used |= matches
        return bool(matches)

    def file(self, stem: str) -> bool:
        """Whether every episode of a file is skipped, so that it need not even open."""
        starred = (pattern for pattern in self._patterns if pattern.endswith("*"))
        if matches := {pattern for pattern in starred if pattern == f"{stem}/*" or fnmatchcase(f"{stem}/", pattern)}:
            self._used |= matches | {pattern for pattern in self._patterns if pattern.startswith(f"{stem}/")}
        return bool(matches)

    def check(self, data_set: str) -> None:
        """Call it once every episode has been offered."""
        for pattern in self._patterns:
            if pattern not in self._used:
                nearest = difflib.get_close_matches(pattern, self._names, n=1, cutoff=0)
                like = f" Their names are like `{nearest[0]}`." if nearest else ""
                raise InputError(f"skip: `{pattern}` matches no episode of {data_set}.{like} Correct it or remove it")
