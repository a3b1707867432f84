"""What this machine has of NVIDIA's hardware and software. Importing it loads none of them."""

import importlib
from importlib.util import find_spec
from typing import Any, NamedTuple

from twoam.bundle import Precision
from twoam.errors import TwoamError

SM_OF = {"orin": 87, "thor": 110, "a100": 80, "h100": 90, "rtx30": 86, "rtx40": 89, "rtx50": 120}
LEAST_SM: dict[Precision, int] = {"fp32": 0, "bf16": 80, "int8": 80, "int4": 80, "fp8": 89, "nvfp4": 100}
"""The compute capability that each precision needs. Quantised graphs keep their activations in bf16."""
_TENSORRTS = ("tensorrt", "tensorrt_rtx")


class Gpu(NamedTuple):
    name: str
    sm: int


def find_gpu() -> Gpu | None:
    """The first visible GPU, which is the one that engines use. None without cuda-bindings, a driver or a device."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError):
        return None
    if status != driver.CUresult.CUDA_SUCCESS:
        return None
    _, device = driver.cuDeviceGet(0)
    kinds = driver.CUdevice_attribute
    _, major = driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    _, minor = driver.cuDeviceGetAttribute(kinds.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return Gpu(driver.cuDeviceGetName(128, device)[1].partition(b"\0")[0].decode(), 10 * major + minor)


def require_gpu(user: str) -> Gpu:
    if (gpu := find_gpu()) is None:
        raise TwoamError(
            f"{user} needs an NVIDIA GPU, and none was found. Check nvidia-smi and that cuda-bindings is installed "
            '(pip install ".[gpu]"), or export for the CPU with --engine onnxruntime --device cpu'
        )
    return gpu


def has_tensorrt() -> bool:
    return any(find_spec(name) for name in _TENSORRTS)


def tensorrt_name() -> str:
    """TensorRT itself where it is installed, and otherwise TensorRT for RTX, whose API is the same."""
    return next((name for name in _TENSORRTS if find_spec(name)), _TENSORRTS[0])


def tensorrt() -> Any:
    return importlib.import_module(tensorrt_name())


def can_build(sm: int | None) -> bool:
    """Whether engines for the GPU `sm` (None: this machine's) can be built here. Only TensorRT for RTX needs none."""
    if not has_tensorrt():
        return False
    if hasattr(trt := tensorrt(), "ComputeCapability"):
        return sm is None or hasattr(trt.ComputeCapability, f"SM{sm}")
    return (gpu := find_gpu()) is not None and sm in (None, gpu.sm)
