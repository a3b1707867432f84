"""TensorRT: every pass is one CUDA graph on one stream, between buffers that never move."""

from typing import Any

from twoam.bundle import Bundle
from twoam.errors import TwoamError
from twoam.graphs import Graph, Pass
from twoam_runtime.engines import gpu, trt_build
from twoam_runtime.engines.cuda import ALIGNMENT, CudaMemory
from twoam_runtime.engines.memory import Step, row_bytes, windows


class TensorRtEngine:
    def __init__(self, bundle: Bundle) -> None:
        self._trt, local = gpu.tensorrt(), gpu.require_gpu("TensorRT")
        self.description = f"{self._trt.__name__} {self._trt.__version__} on {local.name}"
        self._program = program = bundle.manifest.program
        # In a toy model the command's rows may start off TensorRT's alignment. It then takes whole passes only.
        later = {port.buffer for graph in program.graphs for port in graph.inputs + graph.outputs if port.rows == "new"}
        self.resumes = all(program.view_tokens * row_bytes(program.buffers[name]) % ALIGNMENT == 0 for name in later)
        self._memory = CudaMemory(program)
        self.host = self._memory.host
        self._engines: dict[Graph, Any] = {}
        self._configs: list[Any] = []
        self._steps: dict[Pass, list[Step]] = {}
        try:
            self._runtime = trt_build.start(self._trt.Runtime)
            for graph in program.graphs:
                self._engines[graph] = trt_build.load_engine(bundle, graph, local, self._runtime)
            # The graphs run one after another, so they share their scratch memory.
            self._scratch_bytes = max(engine.device_memory_size_v2 for engine in self._engines.values())
            self._scratch = self._memory.allocate(self._scratch_bytes)
            for work in program.passes() if self.resumes else map(program.prompt_pass, program.lengths):
                self._steps[work] = [self._bind(graph, work) for graph in program.graphs if work.runs(graph)]
            self._replays = {work: self._memory.capture(steps) for work, steps in self._steps.items()}
        except BaseException:
            self.close()
            raise

    def run(self, work: Pass) -> dict[str, float]:
        return self._replays[work]()

    def close(self) -> None:
        self._replays = {}
        self._steps.clear()  # Contexts go before their configs and engines, and all before the memory that they use.
        self._configs.clear()
        self._engines.clear()
        self._memory.close()

    def _bind(self, graph: Graph, work: Pass) -> Step:
        """A captured graph keeps its context's shapes and addresses, so each pass has contexts of its own."""
        context, stream = self._context(self._engines[graph]), self._memory.stream

        def require(done: object, what: str) -> None:
            if not done:
                raise TwoamError(f"TensorRT could not {what} for {graph.name}. Its reasons are above")

        require(context, "create a context")
        require(context.set_optimization_profile_async(trt_build.profile_of(graph, work), stream), "set the profile")
        context.set_device_memory(self._scratch, self._scratch_bytes)
        inputs = {port.name for port in graph.inputs}
        for name, window in windows(self._program, graph.inputs + graph.outputs, work, self._memory.addresses).items():
            require(name not in inputs or context.set_input_shape(name, window.shape), f"shape {name}")
            # An empty past starts where the new rows do, and TensorRT wants each tensor at an address of its own.
            address = window.address if window.shape[0] else self._memory.allocate(0)
            require(context.set_tensor_address(name, address), f"bind {name}")
        return graph.stage, lambda: require(context.execute_async_v3(stream), "start a run")

    def _context(self, engine: Any) -> Any:
        trt = self._trt
        if not hasattr(trt, "DynamicShapesKernelSpecializationStrategy"):
            return engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # TensorRT for RTX would start on slow fallback kernels, and the capture would keep those for good.
        config = engine.create_runtime_config()
        self._configs.append(config)  # The bindings do not keep it alive for its context.
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        return engine.create_execution_context(config)
