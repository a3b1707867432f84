"""Engines run a bundle's graphs. The one that was asked for runs, or there is an error."""

from collections.abc import Mapping
from typing import Protocol, get_args

from twoam.bundle import Bundle, EngineName
from twoam.config import suggest
from twoam.errors import InputError
from twoam.graphs import Pass
from twoam.messages import Array
from twoam_runtime.engines.driver import check_driver


class Engine(Protocol):
    description: str
    resumes: bool
    """Whether it can run a pass that starts after the views."""

    @property
    def host(self) -> Mapping[str, Array]:
        """The buffers that the caller fills before `run` and reads after it. Their addresses never change."""

    def run(self, work: Pass) -> dict[str, float]:
        """Returns the milliseconds spent in each stage."""

    def close(self) -> None: ...


def open_engine(bundle: Bundle, name: str = "auto", threads: int | None = None) -> Engine:
    """`auto` is the engine that the bundle was exported and gated for."""
    exported = bundle.manifest.engine
    if name not in (choices := ["auto", *get_args(EngineName)]):
        raise InputError(f"no engine is called `{name}`. {suggest(name, choices)}")
    if name not in ("auto", exported) and "torch" in (name, exported):
        raise InputError(f"{bundle.folder} was exported for {exported}. Export it again with --engine {name}")
    engine = exported if name == "auto" else name
    if engine == "tensorrt" or bundle.manifest.device == "cuda":
        check_driver(engine)
    match engine:
        case "tensorrt":
            from twoam_runtime.engines.trt import TensorRtEngine

            return TensorRtEngine(bundle)
        case "torch":
            from twoam_runtime.engines.pytorch import TorchEngine

            return TorchEngine(bundle, threads)
        case _:
            from twoam_runtime.engines.ort import OrtCpuEngine, OrtCudaEngine

            return OrtCudaEngine(bundle) if bundle.manifest.device == "cuda" else OrtCpuEngine(bundle, threads)
