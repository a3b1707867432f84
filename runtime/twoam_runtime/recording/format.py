"""What a recording holds.

`STEP_TOPIC` has every input and output of the control step, exactly, and each camera's exact topic the upright pixels
of each request. The other topics repeat some of that in Foxglove's schemas, for viewers. A step's images come just
before it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from twoam.calibration import Calibration
from twoam.config import Settings
from twoam.messages import Array, Message
from twoam.trials import Driver
from twoam_runtime.cameras.optics import Optics
from twoam_runtime.control import Rules, State
from twoam_runtime.control.signals import Record
from twoam_runtime.recording import version_1

VERSION = 2
METADATA_NAME = "twoam"
STEP_TOPIC = "/step"
EXACT_PREFIX = "/policy/"
_OWN_TOPICS = ("step", "hints", "pose", "target", "chunk", "log")
_DTYPES = {name: np.dtype(name) for name in ("|u1", "<f4", "<f8", "<i4", "<i8")}


class Header(Settings, frozen=True, kw_only=True):
    rules: Rules
    started_ns: int
    """Since the Unix epoch."""
    robot: str = ""
    simulated: bool = False
    """Version 1 does not say."""
    instruction: str = ""
    """The task that the run was started with. Each trial has its own."""
    agent: str = ""
    policy: str = ""
    bundle_hash: str = ""
    shadow: bool = False
    """The targets were computed, and never sent."""
    config: dict[str, Any] = msgspec.field(default_factory=dict)
    optics: Optics | None = None
    calibration: Calibration | None = None
    """Both are the agent view's, and hold no name, path or serial number."""


class Step(Message, frozen=True):
    record: Record
    lost: int = 0
    """How many steps before this one were dropped, because the disk was too slow."""
    state: State | None = None
    """The control step's memory, kept after lost steps so that a replay can pick up again."""


class Place(NamedTuple):
    topic: str
    chunk_offset: int
    position: int


@dataclass(frozen=True)
class Entry:
    step: Step
    views: tuple[Array, ...] | None = None
    """In the contract's order. On a step that asks the policy they are exact, and on others have been through JPEG."""
    views_at: tuple[Place, ...] | None = None
    """Where a reader found the views, for `read_views`. It is set even when they were not decoded."""

    @property
    def record(self) -> Record:
        return self.step.record

    @property
    def driver(self) -> Driver | None:
        """Who moved the arm on this tick, if anyone did."""
        return self.record.outputs.driver

    @property
    def trial(self) -> int | None:
        """The number of the trial that this tick is part of. None between trials."""
        trial = self.record.outputs.trial
        return trial.number if trial is not None and trial.running else None


def view_topic(camera: str) -> str:
    return f"/camera/{camera}" if camera in _OWN_TOPICS else f"/{camera}"


def exact_topic(camera: str) -> str:
    return EXACT_PREFIX + camera


def encode_step(step: Step) -> bytes:
    return msgspec.msgpack.encode(step, enc_hook=_encode_array)


def decode_step(data: bytes, version: int = VERSION, instruction: str = "") -> Step:
    """`instruction` is the header's, which is the only one that version 1 has."""
    if version == 1:
        data = msgspec.msgpack.encode(version_1.step(msgspec.msgpack.decode(data), instruction))
    return msgspec.msgpack.decode(data, type=Step, dec_hook=_decode_array)


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    array = value if value.dtype.str in _DTYPES else value.astype(float)
    return array.dtype.str, array.shape, array.tobytes()


def _decode_array(_: type, value: Any) -> Array:
    dtype, shape, data = value
    return np.frombuffer(data, _DTYPES[dtype]).reshape(shape)
