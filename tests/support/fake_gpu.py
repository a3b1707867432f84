"""CUDA, TensorRT and ONNX Runtime's CUDA provider, played on the CPU, holding twoam to their documented rules.

"Device" memory starts as garbage, work waits on its stream until a synchronise, and a capture records without running.
It checks twoam's side of the calls, and nothing of a real GPU.
"""

import ctypes
import threading
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import onnxruntime
from cuda.bindings import driver as real

from twoam.bundle import graph_files
from twoam.graphs import numpy_dtype
from twoam_export.emulate import emulator
from twoam_runtime.engines import cuda, gpu, trt_build
from twoam_runtime.engines.ort import open_session

OK = real.CUresult.CUDA_SUCCESS


class Driver:
    def __init__(self):
        self.live, self.queue, self.captured, self.launches, self.copies = {}, [], None, 0, 0

    def __getattr__(self, name):
        actual = getattr(real, name)  # A call that the real driver lacks fails here too.
        if not name.startswith("cu"):
            return actual

        def call(*arguments):
            if name.endswith(("Destroy", "Free", "FreeHost")):
                del self.live[arguments[0]]
            elif name in ("cuStreamCreate", "cuEventCreate"):
                return OK, self._keep(object())
            return OK, vars(Driver).get(f"_{name}", lambda *_: 0)(self, *arguments)

        return call

    def enqueue(self, work):
        (self.queue if self.captured is None else self.captured).append(work)

    def inside_an_allocation(self, address, size):
        blocks = [(start, len(block)) for start, block in self.live.items() if isinstance(block, np.ndarray)]
        return any(start <= address and address + size <= start + length for start, length in blocks)

    def _keep(self, thing, handle=None):
        self.live[handle or id(thing)] = thing
        return handle or id(thing)

    def _cuMemAlloc(self, size, *_):
        assert self.captured is None
        raw = np.full(size + 256, 0xFF, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:size]
        return self._keep(block, block.ctypes.data)

    _cuMemHostAlloc = _cuMemAlloc

    def _cuMemsetD8Async(self, address, value, size, _):
        self.enqueue(lambda: ctypes.memset(address, value, size))

    def _cuMemcpyHtoDAsync(self, to, source, size, _):
        assert self.inside_an_allocation(to, size) and self.inside_an_allocation(source, size)

        def copy():
            self.copies += 1
            ctypes.memmove(to, source, size)

        self.enqueue(copy)

    _cuMemcpyDtoHAsync = _cuMemcpyHtoDAsync

    def _cuEventRecordWithFlags(self, _event, _stream, flags):
        assert (flags == real.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL) == (self.captured is not None)

    def _cuStreamSynchronize(self, _):
        assert self.captured is None
        while self.queue:
            self.queue.pop(0)()

    def _cuStreamBeginCapture(self, *_):
        self.captured = []

    def _cuStreamEndCapture(self, _):
        graph, self.captured = self.captured, None
        return self._keep(graph)

    def _cuGraphInstantiate(self, graph, _):
        return self._keep(list(self.live[graph]))

    def _cuGraphLaunch(self, executable, _):
        self.launches += 1
        self.queue += self.live[executable]


class Context:
    def __init__(self, driver, program, graph, run):
        self.driver, self.program, self.graph, self.run = driver, program, graph, run
        self.shapes, self.addresses, self.warm, self.scratch = {}, {}, False, None

    def set_optimization_profile_async(self, index, _):
        self.profile = (trt_build._profiles(self.program, self.graph) or [{}])[index]
        return True

    def set_device_memory(self, address, size):
        self.scratch = self.driver.inside_an_allocation(address, size)

    def set_input_shape(self, name, shape):
        least, _, most = self.profile.get(name, [shape] * 3)
        self.shapes[name] = shape
        return least <= shape <= most

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 256 == 0 and not self.warm and len(set(self.addresses.values())) == len(self.addresses)

    def execute_async_v3(self, _):
        assert self.scratch and (self.warm or self.driver.captured is None)
        self.warm = True
        self.driver.enqueue(self._execute)
        return True

    def _execute(self):
        outputs = self.run({port.name: self._view(port, self.shapes[port.name]).copy() for port in self.graph.inputs})
        for port, output in zip(self.graph.outputs, outputs, strict=True):
            self._view(port, output.shape)[:] = output

    def _view(self, port, shape):
        dtype, address = numpy_dtype(self.program.buffers[port.buffer].dtype), self.addresses[port.name]
        size = int(np.prod(shape)) * dtype.itemsize
        assert self.driver.inside_an_allocation(address, size)
        return np.ndarray(shape, dtype, (ctypes.c_uint8 * size).from_address(address))


def install_onnxruntime(monkeypatch, driver):
    """ONNX Runtime's CPU provider as its CUDA one. Returns the threads and input shapes that each graph ran on."""
    real_session, captured = onnxruntime.InferenceSession, defaultdict(set)

    class Binding:
        def __init__(self, binding):
            self.real, self.shapes = binding, []

        def bind_input(self, name, device, *window):
            assert device == "cuda" and driver.inside_an_allocation(window[-1], 1)
            self.shapes.append(window[-2])
            self.real.bind_input(name, "cpu", *window)

        def bind_output(self, name, device, *window):
            assert device == "cuda" and driver.inside_an_allocation(window[-1], 1)
            self.real.bind_output(name, "cpu", *window)

    def session(path, options, providers, **_):
        ((provider, settings),), real = providers, real_session(path, options)
        assert int(settings["user_compute_stream"]) in driver.live

        def run(binding, options):
            graph = path, options.get_run_config_entry("gpu_graph_id")
            captured[graph].add((threading.get_ident(), *binding.shapes))
            driver.enqueue(lambda: real.run_with_iobinding(binding.real))

        return SimpleNamespace(
            get_providers=lambda: [provider], io_binding=lambda: Binding(real.io_binding()), run_with_iobinding=run
        )

    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    return captured


def install(monkeypatch):
    driver = Driver()

    def load_engine(bundle, graph, *_):
        path = bundle.path(graph_files(graph)[0])
        session = open_session(path, threads=1) if bundle.manifest.device == "cpu" else None
        run = (lambda inputs: session.run(None, inputs)) if session else emulator(path)
        context = lambda _: Context(driver, bundle.manifest.program, graph, run)  # noqa: E731
        return SimpleNamespace(device_memory_size_v2=1000, create_execution_context=context)

    tensorrt = SimpleNamespace(__name__="tensorrt", __version__="10.3.0", Runtime=lambda _: None)
    tensorrt.ExecutionContextAllocationStrategy = SimpleNamespace(USER_MANAGED=2)
    monkeypatch.setattr(cuda, "driver", driver)
    monkeypatch.setattr(gpu, "find_gpu", lambda: gpu.Gpu("Orin", 87))
    monkeypatch.setattr(gpu, "tensorrt", lambda: tensorrt)
    monkeypatch.setattr(trt_build, "logger", lambda: None)
    monkeypatch.setattr(trt_build, "load_engine", load_engine)
    return driver
