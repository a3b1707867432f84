"""MessagePack and arrays as peers write them, read within the wire's limits.

Arrays stay packed until an adapter asks for one by key, so what else a client sends is never decoded.
"""

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
from PIL import Image

from twoam.errors import InputError
from twoam.messages import MAX_IMAGE_SIDE, Array
from twoam.wire.frames import MAX_FIELD_BYTES, MAX_MESSAGE_BYTES

MAX_ITEMS = 1024
"""In one list or map."""
MAX_VALUES = 16384
MAX_DEPTH = 16
MAX_DIMENSIONS = 5

Packer = Callable[[Array], dict[Any, Any]]

_NUMBERS = re.compile(r"[<>|=]?[biuf][1248]")  # Never objects, which are pickled.


def unpack(data: bytes | memoryview | str) -> dict[Any, Any]:
    """One message, which must be a map."""
    values = 0
    depths: dict[int, tuple[int, object]] = {}  # It holds each container too, so that no id is used twice.

    def count(container: Any) -> Any:
        nonlocal values
        items = container.values() if isinstance(container, dict) else container
        depth = 1 + max((depths[id(item)][0] for item in items if id(item) in depths), default=0)
        depths[id(container)] = depth, container
        values += len(container)
        if values > MAX_VALUES or depth > MAX_DEPTH:
            raise ValueError(f"the limits are {MAX_VALUES} values and {MAX_DEPTH} levels of nesting")
        return container

    if isinstance(data, str):
        raise InputError("expected a binary MessagePack message, not text")
    try:
        limits = {"max_array_len": MAX_ITEMS, "max_map_len": MAX_ITEMS, "max_str_len": MAX_FIELD_BYTES}
        message = msgpack.unpackb(data, object_hook=count, list_hook=count, **limits)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise InputError(f"invalid MessagePack: {str(error) or type(error).__name__}") from None
    if not isinstance(message, dict):
        raise InputError(f"expected a MessagePack map, not {type(message).__name__}. Check --protocol")
    return message


def pack(message: object, pack_array: Packer | None = None) -> bytes:
    return msgpack.packb(message, default=pack_array)


def field(table: object, key: str) -> Any:
    if not isinstance(table, dict):
        raise InputError(f"expected a map that holds `{key}`, not {type(table).__name__}")
    if key not in table:
        raise InputError(f"`{key}` is missing. The keys that came are: {', '.join(map(str, table))[:300] or 'none'}")
    return table[key]


def array(table: object, key: str) -> Array:
    """`table[key]`, which is nested lists of numbers, or an array in any of the peers' forms."""
    value = field(table, key)
    try:
        is_array = isinstance(value, dict) and b"__npgeneric__" not in value
        result = _unpack_array(value) if is_array else _from_lists(value)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:300]
        raise InputError(f"`{key}` is not an array of numbers: {reason}") from None
    return result


def optional_array(table: dict[Any, Any], key: str) -> Array | None:
    return None if table.get(key) is None else array(table, key)


def openpi_array(values: Array) -> dict[bytes, Any]:
    return {key.encode(): value for key, value in vla_eval_array(values).items()}


def vla_eval_array(values: Array) -> dict[str, Any]:
    return {"__ndarray__": True, "data": values.tobytes(), "dtype": values.dtype.str, "shape": values.shape}


def msgpack_numpy_array(values: Array) -> dict[bytes, Any]:
    return {b"nd": True, b"type": values.dtype.str, b"kind": b"", b"shape": values.shape, b"data": values.tobytes()}


def npy_array(values: Array) -> dict[str, Any]:
    file = io.BytesIO()
    np.save(file, values, allow_pickle=False)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def _from_lists(value: object) -> Array:
    if isinstance(value, list):
        return np.array([_from_lists(item) for item in value])
    if isinstance(value, dict):  # A numpy scalar, as in `[pose[0], pose[1]]`.
        value = value[b"data"] if b"__npgeneric__" in value else _from_bytes(value[b"data"], value[b"type"], []).item()
    if not isinstance(value, int | float):
        raise ValueError(f"it holds {type(value).__name__}")
    return np.array(float(value))


def _unpack_array(packed: dict[Any, Any]) -> Array:
    parts = {key.decode("latin-1") if isinstance(key, bytes) else key: value for key, value in packed.items()}
    if "as_npy" in parts:
        return _from_npy(parts["as_npy"])
    if parts.get("format", "raw") != "raw":
        return _from_image(parts["data"])
    if parts.get("kind"):
        raise ValueError("object and structured arrays are refused")
    return _from_bytes(parts["data"], parts["type" if "nd" in parts else "dtype"], parts["shape"])


def _from_bytes(data: bytes | memoryview, dtype: object, shape: Any, order: Any = "C") -> Array:
    if not isinstance(dtype, str) or not _NUMBERS.fullmatch(dtype):
        raise ValueError(f"its type is {dtype}")
    if len(shape) > MAX_DIMENSIONS or not all(isinstance(side, int) and side >= 0 for side in shape):
        raise ValueError(f"its shape must be at most {MAX_DIMENSIONS} whole numbers")
    if math.prod(shape) * np.dtype(dtype).itemsize != len(data):
        raise ValueError(f"{len(data)} bytes do not make shape {tuple(shape)} of {dtype}")
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _from_npy(data: bytes) -> Array:
    """`np.load` would allocate whatever shape the header claims."""
    file = io.BytesIO(data)
    try:
        np.lib.format.read_magic(file)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file, max_header_size=256)
    except Exception as error:  # The header is Python source, and its parser raises many kinds.
        raise ValueError(f"its .npy header is invalid: {error}") from None
    return _from_bytes(memoryview(data)[file.tell() :], dtype.str, shape, "F" if fortran_order else "C")


def _from_image(data: bytes) -> Array:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # The limit below is far lower.
            image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG"])
        if image.mode != "RGB" or max(image.size) > MAX_IMAGE_SIDE or 3 * math.prod(image.size) > MAX_MESSAGE_BYTES:
            raise ValueError(f"it is {image.mode} at {image.size}, and must be RGB within the limits on size")
        return np.asarray(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"it is no PNG or JPEG: {error}") from None
