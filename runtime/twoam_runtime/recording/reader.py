"""A recording as a stream, so that one of any length is read in the same memory."""

import io
import shlex
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import zstandard
from google.protobuf.message import DecodeError
from mcap import records
from mcap.exceptions import InvalidMagic, McapError
from mcap.stream_reader import StreamReader, breakup_chunk

from twoam.config import convert
from twoam.errors import InputError
from twoam.messages import Array, Chunk, Command, Observation
from twoam_runtime.control import Rules
from twoam_runtime.recording import foxglove, version_1
from twoam_runtime.recording.format import (
    METADATA_NAME,
    STEP_TOPIC,
    VERSION,
    Entry,
    Header,
    Place,
    decode_step,
    exact_topic,
    view_topic,
)
from twoam_runtime.recording.trials import RecordedTrial, TrialLog

MAX_RECORD_BYTES = 256 << 20
_UNREADABLE = (McapError, ValueError, KeyError, struct.error, zstandard.ZstdError, RuntimeError, OverflowError)


@dataclass(frozen=True)
class Prediction:
    """One call of the policy: `predict(observation, command, chunk.noise, pinned)` gave `chunk`."""

    observation: Observation
    command: Command
    pinned: Array | None
    chunk: Chunk


class Recording:
    def __init__(self, path: str | Path, salvage: bool = False) -> None:
        """With `salvage`, damage ends the recording as a cut does. A power cut leaves some at a file's end."""
        self.path, self._salvage = Path(path), salvage
        self.cut = False
        """The run was killed, or the file is incomplete. Known once the entries have been read."""
        metadata = next((r for *_, r in self._records() if not isinstance(r, records.Header)), None)
        if not isinstance(metadata, records.Metadata) or metadata.name != METADATA_NAME:
            raise InputError(f"{path} is not a recording made by twoam-run")
        if (version := metadata.metadata.get("version")) not in ("1", str(VERSION)):
            raise InputError(
                f"{path} has format version {version}, and this twoam reads up to {VERSION}. Upgrade twoam"
            )
        try:
            fields = msgspec.json.decode(metadata.metadata.get("header", ""))
            fields = version_1.header(fields) if version == "1" else fields
        except (msgspec.DecodeError, RecursionError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} has a damaged header: {error}") from None
        self.header, self._version = convert(fields, Header, str(path)), int(version)
        cameras = self.header.rules.contract.cameras
        self._exact_topics, self._view_topics = list(map(exact_topic, cameras)), list(map(view_topic, cameras))

    @property
    def remedy(self) -> str:
        """For a file that is cut or damaged."""
        command = f"twoam-replay {shlex.quote(str(self.path))} --repair FILE"
        return f"`{command}` copies all that is whole in it, to use in its place"

    def entries(self, views: Literal["all", "exact", "none"] = "all") -> Iterator[Entry]:
        """Every step in order. `exact` decodes only the views that the policy saw."""
        topics: dict[int, str] = {}
        messages: dict[str, tuple[Place, bytes]] = {}
        for offset, position, record in self._records():
            if isinstance(record, records.Channel):
                topics[record.id] = record.topic
            elif isinstance(record, records.Message):
                topic = topics.get(record.channel_id, "")
                messages[topic] = Place(topic, offset, position), record.data
                if topic == STEP_TOPIC:
                    yield self._entry(messages, views)
                    messages = {}

    def trials(self) -> list[RecordedTrial]:
        """In order, each with the operator's last word on it. Those of a run that was killed are here too."""
        log = TrialLog()
        for entry in self.entries("none"):
            log.add(entry.record)
        return log.trials

    def predictions(self) -> Iterator[Prediction]:
        pairs = with_predictions(self.entries("exact"), self.header.rules)
        return (prediction for _, prediction in pairs if prediction is not None)

    def _entry(self, messages: dict[str, tuple[Place, bytes]], views: str) -> Entry:
        topics = next((kind for kind in (self._exact_topics, self._view_topics) if messages.keys() >= set(kind)), None)
        try:
            step = decode_step(messages[STEP_TOPIC][1], self._version, self.header.instruction)
            if topics is None:
                return Entry(step)
            images = None
            if views == "all" or (views == "exact" and topics is self._exact_topics):
                images = tuple(foxglove.read_image(topic, messages[topic][1]) for topic in topics)
            return Entry(step, images, tuple(messages[topic][0] for topic in topics))
        except (*_UNREADABLE, TypeError, msgspec.DecodeError, DecodeError, OSError) as error:
            raise InputError(f"{self.path} holds a step that cannot be read: {error}") from None

    def _records(self) -> Iterator[tuple[int, int, records.McapRecord]]:
        with self.path.open("rb") as file:
            try:
                yield from _unpacked(file)
            except InvalidMagic:
                raise InputError(f"{self.path} is not an MCAP recording") from None
            except _UNREADABLE as error:
                offset = file.tell()
                if file.read(1) and not self._salvage:
                    problem = f"{self.path} is damaged before byte {offset}: {error}"
                    raise InputError(f"{problem}. {self.remedy}") from None
                self.cut = True


def with_predictions(entries: Iterator[Entry], rules: Rules) -> Iterator[tuple[Entry, Prediction | None]]:
    """Pair each entry that brings a chunk with the request that caused it, unless that was dropped."""
    asked: Entry | None = None
    contract = rules.contract
    for entry in entries:
        chunk, prediction = entry.record.inputs.chunk, None
        asked = None if entry.step.lost else asked
        if chunk is not None and asked is not None and asked.views and (request := asked.record.outputs.ask_policy):
            images = dict(zip(contract.cameras, asked.views, strict=True))
            observation = contract.observe(images, asked.record.inputs.state, rules.body.state)
            prediction = Prediction(observation, contract.orient(request.command), request.pinned, chunk)
        yield entry, prediction
        if entry.record.outputs.ask_policy is not None:
            asked = entry


def read_views(path: str | Path, views_at: tuple[Place, ...]) -> tuple[Array, ...]:
    """One entry's views, without reading the file up to them."""
    images = []
    with Path(path).open("rb") as file:
        for topic, offset, wanted in views_at:
            file.seek(offset)
            message = next(record for _, position, record in _unpacked(file) if position == wanted)
            if not isinstance(message, records.Message):
                raise InputError(f"{path} has changed since it was opened")
            images.append(foxglove.read_image(topic, message.data))
    return tuple(images)


def _unpacked(file: io.BufferedReader) -> Iterator[tuple[int, int, records.McapRecord]]:
    """Each record from here on, after the offset of its chunk and its position there."""
    offset = file.tell()
    stream = StreamReader(file, skip_magic=offset > 0, emit_chunks=True, record_size_limit=MAX_RECORD_BYTES)
    for record in stream.records:
        if not isinstance(record, records.Chunk):
            yield offset, 0, record
        elif record.compression == "lz4" or _unpacked_size(record) > MAX_RECORD_BYTES:
            raise ValueError(f"a chunk is not zstd, or unpacks to more than {MAX_RECORD_BYTES >> 20} MiB")
        else:
            yield from ((offset, *item) for item in enumerate(breakup_chunk(record, validate_crc=True)))
        offset = file.tell()


def _unpacked_size(chunk: records.Chunk) -> int:
    declared = zstandard.frame_content_size(chunk.data) if chunk.compression == "zstd" else 0
    return max(chunk.uncompressed_size, declared)
