"""ONNX Runtime, with every tensor bound in advance: on all of the CPU's cores, or on CUDA with graph capture."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime as ort

from twoam.bundle import Bundle, graph_files
from twoam.errors import TwoamError
from twoam.graphs import Graph, Pass
from twoam_runtime.engines import vnni
from twoam_runtime.engines.gpu import require_gpu
from twoam_runtime.engines.memory import ONNX_TYPES, HostMemory, Memory, Step, Window, windows

CUDA = "CUDAExecutionProvider"
# Each graph has a pool of its own, and one that spun on after its turn would take cores from the next.
_SETTINGS = {"session.force_spinning_stop": "1"}

Bind = Callable[[Mapping[str, Window], Mapping[str, Window]], Callable[[], object]]
"""Takes a graph's input and output windows, and returns a function that runs it between them."""


def cpu_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def open_session(path: Path, threads: int | None = None, cuda: dict[str, str] | None = None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1 if cuda else threads or cpu_cores()
    for setting in _SETTINGS.items():
        options.add_session_config_entry(*setting)
    with _loading(path):
        providers = [(CUDA, cuda)] if cuda else ["CPUExecutionProvider"]
        session = ort.InferenceSession(path, options, providers, enable_fallback=False)
    if cuda and CUDA not in session.get_providers():
        raise TwoamError("ONNX Runtime could not start CUDA. Check that its CUDA and cuDNN libraries are installed")
    return session


class OrtEngine:
    resumes = True

    def __init__(self, bundle: Bundle, memory: Memory, place: str, load: Callable[[Path], Bind]) -> None:
        self.description = f"onnxruntime {ort.__version__} on {place}"
        self.host, self._memory, program = memory.host, memory, bundle.manifest.program
        binders = {graph: load(bundle.path(graph_files(graph)[0])) for graph in program.graphs}

        def step(graph: Graph, work: Pass) -> Step:
            sides = (windows(program, ports, work, memory.addresses) for ports in (graph.inputs, graph.outputs))
            return graph.stage, binders[graph](*sides)

        self._steps = {work: [step(g, work) for g in program.graphs if work.runs(g)] for work in program.passes()}

    def run(self, work: Pass) -> dict[str, float]:
        return self._memory.run(self._steps[work])

    def close(self) -> None:
        self._steps.clear()
        self._memory.close()


class OrtCpuEngine(OrtEngine):
    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        count = threads or cpu_cores()
        own_kernels = bundle.manifest.precision == "int8" and vnni.suits_this_cpu()

        def load(path: Path) -> Bind:
            if not own_kernels:
                return functools.partial(_bind, open_session(path, count), "cpu", None)
            from twoam_runtime.engines.vnni.session import NativeSession

            with _loading(path):
                return NativeSession(path, count, _SETTINGS).bind

        place = f"the CPU ({count} threads{', VNNI' * own_kernels})"
        super().__init__(bundle, HostMemory(bundle.manifest.program), place, load)


class OrtCudaEngine(OrtEngine):
    def __init__(self, bundle: Bundle) -> None:
        if CUDA not in ort.get_available_providers():
            raise TwoamError(
                f"{bundle.folder} was exported for a GPU, and this ONNX Runtime has no CUDA. Install the GPU build, "
                'which needs Python 3.11 (pip install ".[gpu]"), or export again with --engine tensorrt or --device cpu'
            )
        from twoam_runtime.engines.cuda import CudaMemory

        place = require_gpu("ONNX Runtime's CUDA provider").name
        ort.preload_dlls()  # The provider does not look for the CUDA libraries where pip puts them.
        memory, graph_ids = CudaMemory(bundle.manifest.program), itertools.count(1)
        cuda = {"enable_cuda_graph": "1", "user_compute_stream": str(memory.stream), "use_tf32": "0"}

        def load(path: Path) -> Bind:
            session = open_session(path, cuda=cuda)
            return lambda *sides: _bind(session, "cuda", _captured_as(next(graph_ids)), *sides)

        super().__init__(bundle, memory, place, load)
        # A captured graph belongs to the thread that captured it, and any other would capture it again.
        self._thread = ThreadPoolExecutor(1, "cuda")
        for work in self._steps:
            self.run(work)

    def run(self, work: Pass) -> dict[str, float]:
        return self._thread.submit(super().run, work).result()

    def close(self) -> None:
        self._thread.shutdown()
        super().close()


def _captured_as(graph_id: int) -> Any:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    # Besides sparing a wait, this keeps the pinned memory that a captured Concat reads from being handed out again.
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options


def _bind(
    session: Any, device: str, options: Any, inputs: Mapping[str, Window], outputs: Mapping[str, Window]
) -> Callable[[], object]:
    binding = session.io_binding()
    for bind, side in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, window in side.items():
            bind(name, device, 0, ONNX_TYPES[window.dtype], window.shape, window.address)
    return functools.partial(session.run_with_iobinding, binding, options)


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors share no base class.
        raise TwoamError(f"ONNX Runtime {ort.__version__} cannot load {path}: {error}") from None
