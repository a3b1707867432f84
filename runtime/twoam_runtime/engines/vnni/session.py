"""An ONNX Runtime session on the CPU that has twoam's operators."""

import ctypes
import functools
import math
import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from twoam.graphs import numpy_dtype
from twoam_runtime.engines.memory import ONNX_TYPES, Window
from twoam_runtime.engines.vnni import capi, operators

_LOG_ERRORS = 3


@functools.cache
def _environment() -> Any:
    return capi.create("CreateEnv", _LOG_ERRORS, b"twoam")


class NativeSession:
    def __init__(self, path: Path, threads: int, settings: Mapping[str, str]) -> None:
        self._resources = ExitStack()
        # At exit another thread may still be inside a run.
        weakref.finalize(self, self._resources.close).atexit = False
        environment, options = _environment(), self._own("ReleaseSessionOptions", "CreateSessionOptions")
        capi.call("SetIntraOpNumThreads", options, threads)
        capi.call("AddCustomOpDomain", options, operators.domain()[0])
        for key, value in settings.items():
            capi.call("AddSessionConfigEntry", options, key.encode(), value.encode())
        self._session = self._own("ReleaseSession", "CreateSession", environment, os.fsencode(path), options)
        self._place = self._own("ReleaseMemoryInfo", "CreateCpuMemoryInfo", 0, 0)

    def bind(self, inputs: Mapping[str, Window], outputs: Mapping[str, Window]) -> Callable[[], None]:
        """A function that runs the graph between these windows."""
        (input_names, sources), (output_names, results) = self._tensors(inputs), self._tensors(outputs)
        arguments = (None, input_names, sources, len(inputs), output_names, len(outputs), results)
        return lambda: capi.call("Run", self._session, *arguments)

    def _tensors(self, windows: Mapping[str, Window]) -> tuple[Any, Any]:
        tensors = []
        for address, shape, dtype in windows.values():
            size, dimensions = math.prod(shape) * numpy_dtype(dtype).itemsize, (ctypes.c_int64 * len(shape))(*shape)
            arguments = (self._place, address, size, dimensions, len(shape), ONNX_TYPES[dtype])
            tensors.append(self._own("ReleaseValue", "CreateTensorWithDataAsOrtValue", *arguments))
        names = (ctypes.c_char_p * len(windows))(*(name.encode() for name in windows))
        return names, (ctypes.c_void_p * len(tensors))(*tensors)

    def _own(self, release: str, create: str, *arguments: Any) -> Any:
        made = capi.create(create, *arguments)
        self._resources.callback(capi.unchecked, release, made)
        return made
