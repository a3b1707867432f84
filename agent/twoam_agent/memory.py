"""All that the Agent knows about an episode, and the file that it survives a restart in."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from twoam.config import Settings
from twoam.errors import TwoamError
from twoam.files import atomic
from twoam.steering import AgentView, Correction
from twoam_agent import version_1
from twoam_agent.ledger import Ledger

VERSION = 2
MAX_ENTRIES = 32
MAX_KEYFRAMES = 4
KEPT_EPISODES = 100
SHOWN_ENTRIES = 3


class Entry(Settings, frozen=True, omit_defaults=True):
    """A command that was issued or an outcome that was seen."""

    text: str
    keyframe: bytes | None = None
    """A JPEG."""


class Memory(Settings, frozen=True, kw_only=True):
    version: int = VERSION
    episode: str
    instruction: str
    opening: bytes | None = None
    """The first frame, kept for good: words such as `the left bowl` refer to it."""
    ledger: Ledger | None = None
    """None for a VLM that sends commands and no plan."""
    log: tuple[Entry, ...] = ()
    subtask: str | None = None
    gripping: bool = False
    releases: int = 0
    """With no ledger, this is the count that outlasts the log."""
    done: bool = False
    correction: Correction | None = None
    """The last that was taken."""

    def corrected(self, view: AgentView) -> "Memory":
        if self.ledger is None or view.correction is None or view.correction == self.correction:
            return self
        ledger = self.ledger.corrected(view.correction.done, self.ledger.hand.after(view.state, view.frame))
        memory = replace(self, ledger=ledger, done=ledger.finished, correction=view.correction)
        return memory.noting(f"The operator corrected the repetitions complete to {ledger.repetitions}.")

    def noting(self, text: str, keyframe: bytes | None = None) -> "Memory":
        memory = replace(self, log=(*self.log, Entry(text, keyframe)))
        while len(memory.log) > MAX_ENTRIES or sum(entry.keyframe is not None for entry in memory.log) > MAX_KEYFRAMES:
            memory = memory.halved()
        return memory

    def halved(self) -> "Memory":
        """Forget the older half of the log at once. A sliding window would miss the prefix cache on every round."""
        return replace(self, log=self.log[(len(self.log) + 1) // 2 :])

    def lines(self) -> tuple[str, ...]:
        if self.ledger is not None:
            return self.ledger.lines()
        return (f"No plan; {self.releases} released", *(entry.text for entry in self.log[-SHOWN_ENTRIES:]))


class _Versioned(msgspec.Struct):
    version: int


def _upgraded(text: str) -> Memory:
    version, fields = msgspec.json.decode(text, type=_Versioned).version, msgspec.json.decode(text, type=dict[str, Any])
    if version not in (1, VERSION):
        raise ValueError(f"it has version {version}, and this twoam reads up to version {VERSION}")
    fields = version_1.memory(fields) if version == 1 else fields
    return msgspec.convert(fields | {"version": VERSION}, Memory)


class Store:
    """One file for each episode, so that several Agents can share a folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.expanduser()
        self._folder.mkdir(parents=True, exist_ok=True)

    def path(self, episode: str) -> Path:
        return self._folder / f"memory-{hashlib.sha256(episode.encode()).hexdigest()[:16]}.json"

    def load(self, episode: str) -> Memory | None:
        path = self.path(episode)
        try:
            return _upgraded(path.read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError) as error:
            # Starting from nothing would repeat work that the arm has already done.
            raise TwoamError(f"{path} cannot be resumed: {error}. Reset, to start a new episode") from None

    def save(self, memory: Memory) -> None:
        path = self.path(memory.episode)
        try:
            if not path.exists():
                episodes = sorted(self._folder.glob(f"memory-{'[0-9a-f]' * 16}.json"), key=lambda p: -p.stat().st_mtime)
                for old in episodes[KEPT_EPISODES - 1 :]:
                    old.unlink(missing_ok=True)
            with atomic(path) as draft:
                draft.write_bytes(msgspec.json.encode(memory))
        except OSError as error:
            raise TwoamError(f"cannot write {path}: {error.strerror}. Free some space, or change --memory") from None
