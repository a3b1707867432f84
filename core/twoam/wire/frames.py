"""Messages to bytes and back.

A message is one ZeroMQ frame, so that ZeroMQ's limit on a frame is a limit on a message: a header, the fields in
MessagePack, then the arrays' bytes. With the bulk kept apart, the part that needs parsing has a small limit of its own.
"""

import math
import struct
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from twoam.errors import InputError
from twoam.messages import Array
from twoam.wire.errors import VersionError

VERSION = 1
MAX_MESSAGE_BYTES = 32 << 20
MAX_FRAME_BYTES = MAX_MESSAGE_BYTES + 64  # CURVE adds 33 bytes.
MAX_FIELD_BYTES = 64 << 10
MAX_DIMENSIONS = 4

URGENT, FAILED = 1, 2

# Every version starts with these four bytes, so that any two can tell each other apart.
_MAGIC = b"2AM"
_PREFIX = _MAGIC + bytes([VERSION])
_HEADER = struct.Struct("<4sIIfI")  # Prefix, flags, request id, seconds left, length of the fields.
_PADDING = 256
"""Frames are a multiple of this long, so that like requests fit the same buffer."""
_DTYPES = tuple(map(np.dtype, ["u1", "<f4", "<f8", "<i4", "<i8"]))
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_SHAPES = {4 * rank: struct.Struct(f"<{rank}I") for rank in range(MAX_DIMENSIONS + 1)}


class Header(msgspec.Struct, frozen=True):
    flags: int
    request_id: int
    timeout_s: float
    """How long the sender will still wait. It is relative, because two hosts share no clock."""
    field_bytes: int


class Failure(msgspec.Struct, frozen=True):
    """The body of a reply that is flagged `FAILED`."""

    invalid: bool
    """The request was at fault, rather than the server."""
    text: str


def read_header(frame: memoryview) -> Header:
    if frame[:4] != _PREFIX:
        if len(frame) > 3 and frame[:3] == _MAGIC:
            raise VersionError(
                f"the peer speaks version {frame[3]} of twoam's wire, and this side speaks version {VERSION}. "
                "Install the same twoam on both"
            )
        raise InputError("this is not a twoam message. Check that both sides use the same --protocol")
    if len(frame) < _HEADER.size:
        raise InputError("the message is cut short")
    return Header(*_HEADER.unpack_from(frame)[1:])


def is_urgent(frame: memoryview) -> bool:
    return len(frame) >= _HEADER.size and frame[:4] == _PREFIX and bool(frame[4] & URGENT)


def set_timeout(frame: Any, timeout_s: float) -> None:
    struct.pack_into("<f", frame, 12, timeout_s)


class Writer:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._set_aside)

    def write(
        self, message: object, request_id: int, flags: int = 0, allocate: Callable[[int], Any] = bytearray
    ) -> Any:
        """A copy of `message`, in the buffer that `allocate(size)` gives. The caller may reuse its arrays at once."""
        try:
            fields = self._encoder.encode(message)
            offset = _HEADER.size + len(fields)
            size = offset + sum([array.nbytes for array in self._arrays])
            check_size(size, len(fields))
            frame = allocate(size + -size % _PADDING)
            memoryview(frame)[:offset] = _HEADER.pack(_PREFIX, flags, request_id, 0, len(fields)) + fields
            for array in self._arrays:
                np.ndarray(array.shape, array.dtype, frame, offset)[...] = array
                offset += array.nbytes
            return frame
        except UnicodeEncodeError as error:
            raise InputError(f"the message holds text that is not valid Unicode: {error}") from None
        finally:
            self._arrays.clear()

    def _set_aside(self, value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise InputError(f"a message cannot carry a {type(value).__name__}")
        if value.dtype not in _CODES or value.ndim > MAX_DIMENSIONS:
            raise InputError(f"a message cannot carry an array of {value.dtype} with shape {value.shape}")
        self._arrays.append(value)
        return msgspec.msgpack.Ext(_CODES[value.dtype], _SHAPES[4 * value.ndim].pack(*value.shape))


class Reader:
    """Reads messages of one type, or of a union of tagged ones. For one thread at a time."""

    def __init__(self, kind: Any) -> None:
        self._bulk = _NOTHING
        self._decoder = msgspec.msgpack.Decoder(kind, ext_hook=self._take_array)

    def read(self, frame: memoryview, header: Header) -> Any:
        """Images in the result are views of `frame`."""
        check_size(len(frame), header.field_bytes)
        end = _HEADER.size + header.field_bytes
        self._bulk = frame[end:]
        try:
            message = self._decoder.decode(frame[_HEADER.size : end])
            if len(self._bulk) >= _PADDING or end > len(frame):
                raise InputError("its length is not what its contents add up to")
            return message
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"invalid message: {str(error)[:500]}") from None
        finally:
            self._bulk = _NOTHING

    def _take_array(self, code: int, packed_shape: memoryview) -> Array:
        if not 0 <= code < len(_DTYPES) or len(packed_shape) not in _SHAPES:
            raise InputError("an array has an unknown type or too many dimensions")
        dtype, shape = _DTYPES[code], _SHAPES[len(packed_shape)].unpack(packed_shape)
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._bulk):
            raise InputError(f"an array of shape {shape} needs more bytes than were sent")
        array: Array = np.ndarray(shape, dtype, self._bulk)
        self._bulk = self._bulk[size:]
        return array if dtype.itemsize == 1 else array.copy()  # Wider numbers may be misaligned in the frame.


_NOTHING = memoryview(b"")


def check_size(message_bytes: int, field_bytes: int = 0) -> None:
    if message_bytes > MAX_MESSAGE_BYTES:
        raise InputError(
            f"the message has {message_bytes} bytes, and the limit is {MAX_MESSAGE_BYTES >> 20} MiB. Shrink the images"
        )
    if field_bytes > MAX_FIELD_BYTES:
        raise InputError(
            f"the message has {field_bytes} bytes besides its arrays, and the limit is {MAX_FIELD_BYTES >> 10} KiB"
        )
