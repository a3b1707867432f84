"""GPU buffers, one stream and CUDA graphs, through the driver API, so that no CUDA runtime or torch is needed."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from cuda.bindings import driver

from twoam.errors import TwoamError
from twoam.graphs import HOST_OUTPUT, Program, numpy_dtype
from twoam.messages import Array
from twoam_runtime.engines.memory import MARKS, Step, between_marks, row_bytes, stage_times

ALIGNMENT = 256
"""TensorRT requires it of every tensor's address."""


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    """Call the driver, and raise if it fails."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # cuda-bindings 13 asks for functions that came with CUDA 12.8's driver.
        raise TwoamError(f'{error}. Update the NVIDIA driver, or run: pip install "cuda-bindings==12.*"') from None
    if status != driver.CUresult.CUDA_SUCCESS:
        raise TwoamError(f"CUDA failed in {function.__name__}: {status.name}")
    return results[0] if results else None


class CudaMemory:
    """All buffers in one device block. Its start mirrors a pinned host block, so a pass takes one copy each way."""

    def __init__(self, program: Program) -> None:
        shared = [*program.host_inputs, HOST_OUTPUT]
        order = list(dict.fromkeys([*shared, *program.buffers]))
        sizes = {name: program.buffers[name].shape[0] * row_bytes(program.buffers[name]) for name in order}
        *starts, total = itertools.accumulate((-(-size // ALIGNMENT) * ALIGNMENT for size in sizes.values()), initial=0)
        offsets = dict(zip(order, starts, strict=True))
        self._input_bytes, self._output_bytes = offsets[HOST_OUTPUT], sizes[HOST_OUTPUT]

        self._resources = ExitStack()
        call(driver.cuInit, 0)
        device = call(driver.cuDeviceGet, 0)
        # The primary context is the one that TensorRT and ONNX Runtime use too.
        self._context = call(driver.cuDevicePrimaryCtxRetain, device)
        self._resources.callback(driver.cuDevicePrimaryCtxRelease, device)
        call(driver.cuCtxSetCurrent, self._context)
        self._stream = self._own(
            driver.cuStreamDestroy, driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        )
        self.stream = int(self._stream)
        self._events = [self._own(driver.cuEventDestroy, driver.cuEventCreate, 0) for _ in range(MARKS)]
        self._device = self.allocate(total)
        call(driver.cuMemsetD8Async, self._device, 0, total, self._stream)  # DeepStack's command rows stay zero.
        self.addresses: Mapping[str, int] = {name: self._device + offset for name, offset in offsets.items()}

        host_bytes = self._input_bytes + self._output_bytes
        self._pinned = int(self._own(driver.cuMemFreeHost, driver.cuMemHostAlloc, host_bytes, 0))
        block = np.ctypeslib.as_array((ctypes.c_uint8 * host_bytes).from_address(self._pinned))
        block[:] = 0
        self.host: dict[str, Array] = {}
        for name in shared:
            buffer = program.buffers[name]
            self.host[name] = np.ndarray(buffer.shape, numpy_dtype(buffer.dtype), block, offsets[name])

    def allocate(self, size: int) -> int:
        """Device memory that lasts until `close`."""
        return int(self._own(driver.cuMemFree, driver.cuMemAlloc, max(size, ALIGNMENT)))

    def run(self, steps: Sequence[Step]) -> dict[str, float]:
        call(driver.cuCtxSetCurrent, self._context)  # It is set per thread, and any thread may call.
        self._enqueue(steps, driver.CUevent_record_flags.CU_EVENT_RECORD_DEFAULT)
        return self._wait()

    def capture(self, steps: Sequence[Step]) -> Callable[[], dict[str, float]]:
        """`run(steps)`, copies included, as one CUDA graph."""
        self.run(steps)  # A context settles its shapes and allocations in its first run, which cannot be captured.
        call(driver.cuStreamBeginCapture, self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            # Only an external event is really recorded when the graph is replayed.
            self._enqueue(steps, driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)
        finally:
            graph = self._own(driver.cuGraphDestroy, driver.cuStreamEndCapture, self._stream)
        executable = self._own(driver.cuGraphExecDestroy, driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphUpload, executable, self._stream)

        def replay() -> dict[str, float]:
            call(driver.cuCtxSetCurrent, self._context)
            call(driver.cuGraphLaunch, executable, self._stream)
            return self._wait()

        return replay

    def close(self) -> None:
        self.host.clear()  # The arrays point into memory that is about to go.
        self._resources.close()

    def _enqueue(self, steps: Sequence[Step], event_flags: Any) -> None:
        # A pass that resumes after the views overwrites their pixels and embeddings, and reads neither.
        call(driver.cuMemcpyHtoDAsync, self._device, self._pinned, self._input_bytes, self._stream)
        between_marks(steps, lambda n: call(driver.cuEventRecordWithFlags, self._events[n], self._stream, event_flags))
        start = self._input_bytes
        call(driver.cuMemcpyDtoHAsync, self._pinned + start, self._device + start, self._output_bytes, self._stream)

    def _wait(self) -> dict[str, float]:
        call(driver.cuStreamSynchronize, self._stream)
        return stage_times(self._events, functools.partial(call, driver.cuEventElapsedTime))

    def _own(self, release: Callable[[Any], Any], create: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
        resource = call(create, *arguments)
        self._resources.callback(release, resource)
        return resource
