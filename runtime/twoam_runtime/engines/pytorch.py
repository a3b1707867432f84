"""PyTorch. On a GPU each block is compiled and every pass is one CUDA graph. On the CPU it runs as written."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from twoam.bundle import CHECKPOINT, Bundle
from twoam.errors import TwoamError
from twoam.graphs import HOST_OUTPUT, Pass
from twoam.messages import Array
from twoam_model.checkpoint import Checkpoint
from twoam_model.stages import StageModule, to_array, to_tensor
from twoam_runtime.engines.memory import MARKS, HostMemory, Step, between_marks, stage_times

_RUNS_BEFORE_CAPTURE = 3


class TorchEngine:
    resumes = True

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        manifest = bundle.manifest
        if manifest.device == "cuda" and not torch.cuda.is_available():
            raise TwoamError(
                f"{bundle.folder} was exported for a GPU, and torch {torch.__version__} finds none. "
                "Install a CUDA build of torch, or export again with --device cpu"
            )
        if threads:
            torch.set_num_threads(threads)
        checkpoint, dtype = (
            Checkpoint.load(bundle.path(CHECKPOINT)),
            manifest.program.buffers[manifest.program.text].dtype,
        )
        model = checkpoint.model().requires_grad_(False).to(manifest.device)
        program, self._stages = checkpoint.family.cut(model, manifest.spec, dtype)
        memory = HostMemory(program)
        self._buffers = {name: to_tensor(array).to(manifest.device) for name, array in memory.host.items()}
        self.host: Mapping[str, Array] = memory.host
        self._runs: dict[Pass, Callable[[], dict[str, float]]]
        if manifest.device == "cpu":
            self.description = f"torch {torch.__version__} on the CPU ({torch.get_num_threads()} threads)"
            self._runs = {work: functools.partial(memory.run, self._steps(work)) for work in program.passes()}
            return
        self.description = f"torch {torch.__version__} on {torch.cuda.get_device_name()}"
        shared = [*program.host_inputs, HOST_OUTPUT]
        self._pinned = {name: to_tensor(memory.host[name]).pin_memory() for name in shared}
        self.host = {name: to_array(tensor) for name, tensor in self._pinned.items()}
        # Blocks of one kind share their compiled code, so this takes seconds where the whole model takes minutes.
        for block in checkpoint.family.blocks(model):
            block.compile(fullgraph=True, dynamic=False)
        pool = torch.cuda.graph_pool_handle()
        with torch._dynamo.config.patch(recompile_limit=8 * len(program.passes())):
            self._runs = {work: self._capture(self._steps(work), pool) for work in program.passes()}

    def run(self, work: Pass) -> dict[str, float]:
        return self._runs[work]()

    def close(self) -> None:
        self._runs.clear()
        self._stages = []

    def _steps(self, work: Pass) -> list[Step]:
        @torch.no_grad()
        def step(stage: StageModule[Any]) -> None:
            outputs = stage(*work.windows(stage.graph.inputs, self._buffers).values())
            torch._foreach_copy_(list(work.windows(stage.graph.outputs, self._buffers).values()), list(outputs))

        return [(stage.graph.stage, functools.partial(step, stage)) for stage in self._stages if work.runs(stage.graph)]

    def _capture(self, steps: list[Step], pool: "torch.cuda._POOL_HANDLE") -> Callable[[], dict[str, float]]:
        warm_up = torch.cuda.Stream()
        warm_up.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(warm_up):
            for _, step in steps * _RUNS_BEFORE_CAPTURE:
                step()
        torch.cuda.synchronize()

        # Only an external event is really recorded when the graph is replayed.
        events = [torch.cuda.Event(enable_timing=True, external=True) for _ in range(MARKS)]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            for name in self._pinned.keys() - {HOST_OUTPUT}:
                self._buffers[name].copy_(self._pinned[name], non_blocking=True)
            between_marks(steps, lambda number: events[number].record())
            actions: Tensor = self._pinned[HOST_OUTPUT]
            actions.copy_(self._buffers[HOST_OUTPUT], non_blocking=True)

        def replay() -> dict[str, float]:
            graph.replay()
            torch.cuda.current_stream().synchronize()
            return stage_times(events, torch.cuda.Event.elapsed_time)

        return replay
