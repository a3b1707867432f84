"""Whether NVIDIA's driver can run the installed CUDA libraries. It reads their metadata, and imports none of them."""

import re
from importlib.metadata import Distribution, distributions

from twoam.errors import TwoamError
from twoam_runtime.engines.gpu import tensorrt_name

LEAST_DRIVER = {12: 525, 13: 580}
"""By CUDA's major version. A driver runs every minor version of its own major one, and all older ones."""


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver knows, as nvidia-smi shows it. None without cuda-bindings or a driver."""
    try:
        from cuda.bindings import driver

        _, version = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError):
        return None
    return (version // 1000, version % 1000 // 10) if version else None


def check_driver(engine: str) -> None:
    """Raise if the driver is too old for `engine`. The libraries themselves fail without saying so."""
    if (offered := driver_cuda()) is None:
        return
    newer = {name: major for name, major in _libraries(engine).items() if major > offered[0]}
    if not newer:
        return
    needed = max(newer.values())
    remedy = f"Update the driver to {LEAST_DRIVER[needed]} or later" if needed in LEAST_DRIVER else "Update the driver"
    if offered[0] == 12:
        remedy += ', or make a new environment with ".[gpu-cu12]" in place of ".[gpu]"'
    raise TwoamError(
        f"the NVIDIA driver runs CUDA {offered[0]}.{offered[1]}, and CUDA {needed} is needed by "
        f"{' and '.join(sorted(newer))}. {remedy}"
    )


def _libraries(engine: str) -> dict[str, int]:
    """The installed packages that `engine` uses, with the major version of CUDA that each is built for."""
    used = {
        "tensorrt": rf"cuda_bindings|{tensorrt_name()}_cu\d+_libs",
        "onnxruntime": "cuda_bindings|onnxruntime_gpu",
        "torch": "torch",
    }[engine]
    packages: dict[str, Distribution] = {}
    for package in distributions():
        if re.fullmatch(used, name := str(package.name).lower().replace("-", "_")):
            packages.setdefault(name, package)  # The first on the path hides the others.
    majors = {name: _cuda_major(name, package) for name, package in packages.items()}
    return {f"{name} {packages[name].version}": major for name, major in majors.items() if major}


def _cuda_major(name: str, package: Distribution) -> int | None:
    if name == "cuda_bindings":
        return int(package.version.partition(".")[0])
    # As in tensorrt_cu13_libs, torch 2.11.0+cu126, or a requirement of nvidia-cudnn-cu12.
    found = re.search(r"[-_+]cu(\d\d)", " ".join([name, package.version, *(package.requires or ())]))
    return int(found[1]) if found else None
