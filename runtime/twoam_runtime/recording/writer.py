"""Entries to an MCAP file that can be read up to its last flush, however the process ends."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from mcap.data_stream import ReadDataStream, RecordBuilder
from mcap.records import ChunkIndex
from mcap.writer import Writer
from mcap_protobuf.schema import register_schema

from twoam.errors import TwoamError
from twoam_runtime.recording import foxglove
from twoam_runtime.recording.format import METADATA_NAME, STEP_TOPIC, VERSION, Entry, Header, encode_step
from twoam_runtime.recording.redaction import Redactor


class RecordingWriter:
    def __init__(self, path: Path, header: Header, min_free_bytes: float = 0) -> None:
        self._redact = Redactor(header)
        header = self._redact.header
        path.parent.mkdir(parents=True, exist_ok=True)
        self._folder, self._header, self._min_free_bytes = path.parent, header, min_free_bytes
        self._file = path.open("xb")  # Never over an earlier recording.
        self._index = _IndexOnDisk(path.parent)
        self._mcap = Writer(self._file)
        self._mcap._Writer__chunk_indices = self._index  # type: ignore[attr-defined]
        self._mcap.start()
        self._mcap.add_metadata(
            METADATA_NAME, {"version": str(VERSION), "header": msgspec.json.encode(header).decode()}
        )
        self._channels = {STEP_TOPIC: self._mcap.register_channel(STEP_TOPIC, "msgpack", 0)}
        self._translator = foxglove.Translator(header.rules)
        self._first_s: float | None = None
        self._has_new_mark = False
        self._mcap.flush()

    def write(self, entry: Entry) -> None:
        if (free := shutil.disk_usage(self._folder).free) < self._min_free_bytes:
            raise TwoamError(f"only {free / 1e9:.1f} GB are free in {self._folder}. Make room, or lower min_free_gb")
        entry = replace(entry, step=self._redact(entry.step))
        now_s = entry.record.inputs.now_s
        self._first_s = now_s if self._first_s is None else self._first_s
        time_ns = self._header.started_ns + round((now_s - self._first_s) * 1e9)
        for topic, message in self._translator.messages(entry, time_ns):
            self._mcap.add_message(self._channel(topic, message), time_ns, message.SerializeToString(), time_ns)
        self._mcap.add_message(self._channels[STEP_TOPIC], time_ns, encode_step(entry.step), time_ns)
        self._has_new_mark |= bool(entry.record.outputs.marked)

    def flush(self) -> None:
        self._mcap.flush()
        if self._has_new_mark:  # A trial is an operator's work, and should outlive a power cut too.
            os.fsync(self._file.fileno())
            self._has_new_mark = False

    def close(self) -> None:
        try:
            self._mcap.finish()
            self._file.flush()
            os.fsync(self._file.fileno())
        finally:
            with suppress(OSError):  # On a full disk these fail as the flush did.
                self._file.close()
            with suppress(OSError):
                self._index.close()

    def _channel(self, topic: str, message: Any) -> int:
        if topic not in self._channels:
            schema = register_schema(self._mcap, type(message))
            self._channels[topic] = self._mcap.register_channel(topic, "protobuf", schema)
        return self._channels[topic]


class _IndexOnDisk:
    """Stands in for the writer's list of chunks, which at ten flushes a second would grow by 30 MB an hour."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._count = 0

    def append(self, index: ChunkIndex) -> None:
        builder = RecordBuilder()
        index.write(builder)
        self._file.write(builder.end())
        self._count += 1

    def __iter__(self) -> Iterator[ChunkIndex]:
        self._file.seek(0)
        stream = ReadDataStream(self._file)
        for _ in range(self._count):
            stream.read(9)  # The record's opcode and length.
            yield ChunkIndex.read(stream)

    def close(self) -> None:
        self._file.close()
