"""Compiles a bundle's graphs to TensorRT engines, and finds them again.

Only calls that TensorRT 10.3, TensorRT 11 and TensorRT for RTX share are used. The graphs are strongly typed, so the
precision is theirs and no builder flag can change it.
"""

import functools
import hashlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from twoam.bundle import ENGINES, Bundle, graph_files
from twoam.cli import say
from twoam.errors import InputError, TwoamError
from twoam.files import atomic
from twoam.graphs import Graph, Pass, Program
from twoam_runtime.engines import gpu
from twoam_runtime.engines.driver import check_driver
from twoam_runtime.engines.memory import windows

BUILD_MEMORY_FACTOR = 3.5
"""Host memory that a build takes, for each byte of the graph's weights."""
_DIGEST_BYTES = hashlib.sha256().digest_size
_EXPORT_WIDER = "Export the bundle again with --engine tensorrt --precision bf16"


@functools.cache
def logger() -> Any:
    """TensorRT keeps the first logger that it is given, so it must outlive every builder and runtime."""
    trt = gpu.tensorrt()
    return trt.Logger(trt.Logger.WARNING)


def start(factory: Callable[[Any], Any]) -> Any:
    """TensorRT's `Builder` or `Runtime`."""
    try:
        return factory(logger())
    except TypeError:  # How its bindings report that it returned nothing.
        raise TwoamError(
            "TensorRT could not start CUDA. Its reasons are above. Check the driver and the free memory with nvidia-smi"
        ) from None


def profile_of(graph: Graph, work: Pass) -> int:
    """A graph with a past has a second optimisation profile, for a command on top of views that are done."""
    return int(work.start > 0 and any(port.rows == "past" for port in graph.inputs))


def build(bundle: Bundle, sm: int | None = None) -> list[Path]:
    """Build what is missing or damaged, for the GPU `sm` or else for this machine's. Returns every engine's path."""
    manifest, local = bundle.manifest, gpu.find_gpu()
    if manifest.engine == "torch" or (manifest.device == "cpu" and manifest.precision != "fp32"):
        raise InputError(
            f"{bundle.folder} was exported for {manifest.engine} in {manifest.precision}, which needs no build. "
            "For TensorRT, export it again with --engine tensorrt"
        )
    if local and sm in (None, local.sm):
        check_driver("tensorrt")
    trt = gpu.tensorrt()
    if not gpu.can_build(sm):
        raise TwoamError(f"TensorRT {trt.__version__} cannot build for that GPU here. Run twoam-build on the target")
    sm = sm or (local.sm if local else None)
    if sm is not None and sm < gpu.LEAST_SM[manifest.precision]:
        raise InputError(f"a GPU of SM {sm} has no {manifest.precision}. Export the bundle again with --gpu sm{sm}")
    place = _places(local)[0] if local and local.sm == sm else f"sm{sm}" if sm else "any"
    paths = {graph: _engine_path(bundle, graph, place) for graph in manifest.program.graphs}
    pending = [graph for graph, path in paths.items() if _read_engine(path) is None]
    _check_memory(bundle, pending)
    for number, graph in enumerate(pending, start=1):
        say(f"Building {graph.name} ({number} of {len(pending)}) with {trt.__name__} {trt.__version__} for GPU {place}")
        began = time.monotonic()
        _build_graph(bundle, graph, sm, paths[graph])
        say(f"  {paths[graph].stat().st_size / 1e6:.0f} MB in {time.monotonic() - began:.0f} s")
    say(f"{len(paths)} engines are ready in {next(iter(paths.values())).parent}")
    return list(paths.values())


def load_engine(bundle: Bundle, graph: Graph, local: gpu.Gpu, runtime: Any) -> Any:
    remedy = f"Run: twoam-build {bundle.folder}"
    path = next((path for place in _places(local) if (path := _engine_path(bundle, graph, place)).is_file()), None)
    if path is None:
        raise TwoamError(
            f"{graph.name} is not built for {local.name} and TensorRT {gpu.tensorrt().__version__}. {remedy}"
        )
    if (plan := _read_engine(path)) is None:
        raise TwoamError(f"{path} is truncated or damaged. {remedy}")
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        raise TwoamError(f"TensorRT refuses {path}: it is foreign, or GPU memory is short. Delete it. {remedy}")
    return engine


def _places(local: gpu.Gpu) -> list[str]:
    """What an engine that runs on `local` may have been built for. Only TensorRT for RTX's are portable."""
    if hasattr(gpu.tensorrt(), "ComputeCapability"):
        return [f"sm{local.sm}", "any"]
    return [re.sub(r"\W+", "-", f"{local.name} sm{local.sm}".lower())]


def _engine_path(bundle: Bundle, graph: Graph, place: str) -> Path:
    trt = gpu.tensorrt()
    hashes = "".join(bundle.manifest.files.get(name, "") for name in graph_files(graph))
    key = hashlib.sha256(f"{hashes}{bundle.manifest.program.lengths}".encode()).hexdigest()[:16]
    return bundle.folder / ENGINES / f"{trt.__name__}-{trt.__version__}-{place}" / f"{graph.name}-{key}.engine"


def _read_engine(path: Path) -> memoryview | None:
    """The plan, if the file is whole. TensorRT does not check, and a plan is code. The file ends in its SHA-256."""
    if not path.is_file():
        return None
    content = memoryview(path.read_bytes())
    plan, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    return plan if hashlib.sha256(plan).digest() == digest else None


def _check_memory(bundle: Bundle, graphs: list[Graph]) -> None:
    for graph in graphs:
        size = sum(bundle.path(name).stat().st_size for name in graph_files(graph) if name in bundle.manifest.files)
        if (needed := BUILD_MEMORY_FACTOR * size) > (free := psutil.virtual_memory().available):
            raise TwoamError(
                f"building {graph.name} takes about {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB are free. "
                "Close other programs, or export at a narrower precision"
            )


def _build_graph(bundle: Bundle, graph: Graph, sm: int | None, path: Path) -> None:
    trt = gpu.tensorrt()
    builder = start(trt.Builder)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    if not parser.parse_from_file(str(bundle.path(graph_files(graph)[0]))):
        reasons = "; ".join(
            parser.get_error(index).desc().partition("\n")[0] for index in range(min(3, parser.num_errors))
        )
        raise TwoamError(f"TensorRT {trt.__version__} cannot read {graph.name}: {reasons}. {_EXPORT_WIDER}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32.
    for ranges in _profiles(bundle.manifest.program, graph):
        profile = builder.create_optimization_profile()
        for name, shapes in ranges.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    if hasattr(trt, "ComputeCapability"):
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # Otherwise it may allocate inside a capture.
        least = gpu.LEAST_SM[bundle.manifest.precision]
        known = {int(name[2:]): value for name, value in trt.ComputeCapability.__members__.items() if name[:2] == "SM"}
        wanted = (
            [known.get(sm, trt.ComputeCapability.CURRENT)] if sm else [known[n] for n in known if n >= max(80, least)]
        )
        config.num_compute_capabilities = len(wanted)
        for index, capability in enumerate(wanted):
            config.set_compute_capability(capability, index)
    if (plan := builder.build_serialized_network(network, config)) is None:
        remedy = "" if bundle.manifest.precision in ("bf16", "fp32") else f". {_EXPORT_WIDER}"
        raise TwoamError(f"TensorRT {trt.__version__} could not build {graph.name}. Its reasons are above{remedy}")
    with atomic(path) as draft, draft.open("wb") as file:
        file.write(plan)
        file.write(hashlib.sha256(plan).digest())


def _profiles(program: Program, graph: Graph) -> list[dict[str, tuple[tuple[int, ...], ...]]]:
    """For each profile, the least, the usual and the greatest shape of every input with a varying number of rows."""
    varying = [port.name for port in graph.inputs if port.rows != "all"]
    usual = program.lengths[len(program.lengths) // 2]
    groups: dict[int, list[Pass]] = {}
    for work in sorted(program.passes(), key=lambda work: work.stop):
        if varying and work.runs(graph):
            groups.setdefault(profile_of(graph, work), []).append(work)
    nowhere = dict.fromkeys(program.buffers, 0)
    profiles = []
    for _, passes in sorted(groups.items()):
        extremes = passes[0], passes[0]._replace(stop=usual), passes[-1]
        corners = [windows(program, graph.inputs, work, nowhere) for work in extremes]
        profiles.append({name: tuple(corner[name].shape for corner in corners) for name in varying})
    return profiles
