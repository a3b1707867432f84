"""ONNX Runtime's C API, from the library in its wheel. Its Python API takes operators only from a file on disk."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import onnxruntime

_VERSION = 23
_INDEX = {
    "CreateStatus": 0,
    "GetErrorMessage": 2,
    "CreateEnv": 3,
    "CreateSession": 7,
    "Run": 9,
    "CreateSessionOptions": 10,
    "SetIntraOpNumThreads": 24,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "CreateTensorWithDataAsOrtValue": 49,
    "GetTensorMutableData": 51,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetTensorTypeAndShape": 65,
    "CreateCpuMemoryInfo": 69,
    "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91,
    "ReleaseStatus": 93,
    "ReleaseMemoryInfo": 94,
    "ReleaseSession": 95,
    "ReleaseValue": 96,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "ReleaseSessionOptions": 100,
    "AddSessionConfigEntry": 130,
    "KernelContext_ParallelFor": 274,
    "GetTensorSizeInBytes": 318,
}
"""Each function's place in `OrtApi` (onnxruntime_c_api.h). Releases only ever append to that struct."""
_Table = ctypes.POINTER(ctypes.c_void_p)


@functools.cache
def _table() -> Any:
    path = Path(onnxruntime.__file__).parent / "capi" / f"libonnxruntime.so.{onnxruntime.__version__}"
    library = ctypes.CDLL(str(path))
    library.OrtGetApiBase.restype = _Table
    get_api = ctypes.CFUNCTYPE(_Table, ctypes.c_uint32)(library.OrtGetApiBase()[0])
    return get_api(_VERSION)


def address(name: str) -> int:
    return _table()[_INDEX[name]]


def unchecked(name: str, *arguments: Any) -> Any:
    """Call a function that returns no status. Every argument is a pointer or an integer."""
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(arguments))(address(name))(*arguments)


def call(name: str, *arguments: Any) -> None:
    if status := unchecked(name, *arguments):
        message = ctypes.string_at(unchecked("GetErrorMessage", status)).decode(errors="replace")
        unchecked("ReleaseStatus", status)
        raise RuntimeError(message)


def create(name: str, *arguments: Any) -> ctypes.c_void_p:
    """Call a function whose last argument receives what it makes."""
    made = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(made))
    return made
