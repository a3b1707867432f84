"""Which engine, device and precision a bundle is for."""

from dataclasses import dataclass
from importlib.util import find_spec

from twoam.bundle import Device, EngineName, Precision
from twoam.errors import InputError
from twoam.graphs import DType
from twoam_runtime.engines import gpu

SMALL_MODEL_PARAMETERS = 30_000_000
"""Below this a chunk's time goes into starting operations, so quantising costs accuracy and gains next to nothing."""

_SUPPORTED: dict[tuple[EngineName, Device], tuple[Precision, ...]] = {
    ("tensorrt", "cuda"): ("nvfp4", "fp8", "int8", "bf16", "fp32", "int4"),
    ("onnxruntime", "cuda"): ("bf16", "fp32"),
    ("onnxruntime", "cpu"): ("int8", "fp32"),
    ("torch", "cuda"): ("bf16", "fp32"),
    ("torch", "cpu"): ("bf16", "fp32"),
}
"""Fastest first. Weight-only int4 saves memory and no time, so `auto` never reaches it."""


@dataclass(frozen=True)
class Target:
    engine: EngineName
    device: Device
    precision: Precision

    @property
    def dtype(self) -> DType:
        """Of activations. ONNX Runtime's CPU has no bf16 product."""
        wide = self.precision == "fp32" or (self.engine, self.device) == ("onnxruntime", "cpu")
        return "float32" if wide else "bfloat16"

    @property
    def cpu_only(self) -> bool:
        """Whether the graphs use ONNX Runtime's own kernels. In fp32 they do not, so TensorRT can build them too."""
        return self.device == "cpu" and self.precision != "fp32"

    def __str__(self) -> str:
        return f"{self.engine} on {'a GPU' if self.device == 'cuda' else 'the CPU'} in {self.precision}"


def candidates(engine: str, device: str, precision: str, sm: int | None, parameters: int) -> list[Target]:
    """What to try, fastest first. `sm` is the target GPU's compute capability, if it is not this machine's."""
    local = gpu.find_gpu()
    sm = sm or (local.sm if local else None)
    name, place = _engine_and_device(engine, device, sm is not None, remote=sm != (local.sm if local else None))
    if (name, place) not in _SUPPORTED:
        raise InputError(f"{name} does not run on the CPU. Use --engine onnxruntime or torch")
    supported = [p for p in _SUPPORTED[name, place] if place == "cpu" or sm is None or sm >= gpu.LEAST_SM[p]]
    if precision != "auto":
        if precision not in supported:
            where = f"{name} on {place}" + (f" (SM {sm})" if sm and place == "cuda" else "")
            raise InputError(f"{where} has no {precision}. Choose from {', '.join(supported)}, or another --engine")
        return [Target(name, place, choice) for choice in supported if choice == precision]
    if parameters < SMALL_MODEL_PARAMETERS:
        supported = ["fp32"] if place == "cpu" else [p for p in supported if p in ("bf16", "fp32")]
    elif place == "cuda" and sm is None:
        supported = ["bf16", "fp32"]  # All GPUs since Ampere run it, whichever this one turns out to be.
    skipped = {"int4", "int8"} if "fp8" in supported else {"int4"}  # Where there is FP8, int8 is no faster.
    return [Target(name, place, choice) for choice in supported if choice not in skipped]


def _engine_and_device(engine: str, device: str, has_gpu: bool, remote: bool) -> tuple[EngineName, Device]:
    on_gpu = device == "cuda" or (device == "auto" and (has_gpu or engine == "tensorrt"))
    if engine == "tensorrt" or (engine == "auto" and on_gpu and (remote or not has_gpu or gpu.has_tensorrt())):
        return "tensorrt", "cuda" if on_gpu else "cpu"
    if engine == "torch" or (engine == "auto" and on_gpu and _torch_has_cuda() and not _onnxruntime_has_cuda()):
        return "torch", "cuda" if on_gpu and (device == "cuda" or remote or _torch_has_cuda()) else "cpu"
    return "onnxruntime", "cuda" if on_gpu and (device == "cuda" or remote or _onnxruntime_has_cuda()) else "cpu"


def _torch_has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def _onnxruntime_has_cuda() -> bool:
    if find_spec("onnxruntime") is None:
        return False
    import onnxruntime

    return "CUDAExecutionProvider" in onnxruntime.get_available_providers()
