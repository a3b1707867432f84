"""A benchmark's figures with their conditions, as JSON and as a table, and whether the chunk rate holds."""

import platform
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
from rich.console import Console
from rich.table import Table

from twoam.bundle import Bundle
from twoam.messages import Array
from twoam.spec import Contract
from twoam_bench.latency import COMPILED, INSIDE, NEW_COMMAND, STAGES, STOCK, WHOLE, Measurements
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.doctor.machine import Machine
from twoam_runtime.engines.gpu import find_gpu
from twoam_runtime.run.config import Config

MAX_LATENESS_MS = 2.0
_PERCENTILES = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
_PACKAGES = re.compile(r"twoam|torch|transformers|onnxruntime(-gpu)?|tensorrt([-_]rtx)?|pyzmq|numpy")
_WIRES = {"twoam": "wire alone: twoam", "openpi": "wire alone: openpi"}
_LATENESS = "tick lateness"


class Report(msgspec.Struct, kw_only=True):
    version: int = 1
    conditions: dict[str, Any]
    latency_ms: dict[str, dict[str, float]]
    """For each row: how many calls, p50, p95, p99 and max."""
    speed_ups: dict[str, float]
    """Ratios of medians."""
    resident_gb: dict[str, float]
    start_s: float
    reuse_difference: float
    budget_ms: float
    starved_ticks: int | None
    holds: bool
    verdict: str


def make_report(
    bundle: Bundle, frame_size: tuple[int, int], found: Measurements, wire_us: Mapping[str, Array], loop: Metrics | None
) -> Report:
    order = [*STAGES, INSIDE, WHOLE, NEW_COMMAND, STOCK, COMPILED]
    rows = {name: _spread(found.ms[name]) for name in order if name in found.ms}
    rows |= {_WIRES[name]: _spread(times / 1e3) for name, times in wire_us.items()}
    if loop is not None:
        lateness = loop.ms[_LATENESS]
        rows[_LATENESS] = {"calls": len(lateness)} | {name: lateness.percentile(p) for name, p in _PERCENTILES.items()}
    ratios = {
        "twoam over stock transformers": (STOCK, WHOLE),
        "twoam over stock with torch.compile": (COMPILED, WHOLE),
        "a new command over a whole chunk": (WHOLE, NEW_COMMAND),
        "twoam's wire over openpi's": (_WIRES["openpi"], _WIRES["twoam"]),
    }
    contract = bundle.manifest.spec.contract
    holds, verdict = judge(contract, rows[WHOLE]["p99"], loop)
    return Report(
        conditions=_conditions(bundle, frame_size, found.engine),
        latency_ms=rows,
        speed_ups={
            name: rows[slow]["p50"] / rows[fast]["p50"] for name, (slow, fast) in ratios.items() if slow in rows
        },
        resident_gb=found.resident_gb,
        start_s=found.start_s,
        reuse_difference=found.reuse_difference,
        budget_ms=budget_ms(contract),
        starved_ticks=None if loop is None else loop.starved,
        holds=holds,
        verdict=verdict,
    )


def budget_ms(contract: Contract) -> float:
    """Half a chunk: one chunk must cover its own inference, whose actions are past on arrival, and the next one's."""
    return 1e3 * contract.horizon / contract.rate_hz / 2


def judge(contract: Contract, p99_ms: float, loop: Metrics | None) -> tuple[bool, str]:
    budget = budget_ms(contract)
    faults = [f"a chunk takes {p99_ms:.1f} ms at p99, and half a chunk is {budget:.0f} ms"] if p99_ms > budget else []
    if loop is not None and loop.starved:
        faults.append(f"{loop.starved} of {loop.ticks} ticks had no action")
    if loop is not None and (late := loop.ms[_LATENESS].percentile(99)) > MAX_LATENESS_MS:
        faults.append(f"ticks are {late:g} ms late at p99, and the limit is {MAX_LATENESS_MS:g} ms")
    if faults:
        return False, f"{contract.rate_hz:g} Hz does not hold: {'; '.join(faults)}."
    return True, f"{contract.rate_hz:g} Hz holds: a chunk takes {p99_ms:.1f} ms at p99, of {budget:.0f} ms allowed."


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    for name, value in report.conditions.items():
        text = ", ".join(f"{key} {item}" for key, item in value.items()) if isinstance(value, dict) else value
        console.print(f"{name.replace('_', ' ')}: {text}")
    table = Table("ms", box=None, pad_edge=False)
    for column in ("calls", *_PERCENTILES):
        table.add_column(column, justify="right")
    for name, row in report.latency_ms.items():
        figures = (f"{row[column]:.{3 if row['p50'] < 10 else 1}f}" for column in _PERCENTILES)
        table.add_row(f"  {name}" if name in STAGES else name, f"{row['calls']:.0f}", *figures)
    console.print("", table, "", sep="\n")
    for name, ratio in report.speed_ups.items():
        console.print(f"{name}: {ratio:.2f}×")
    console.print(f"resident memory: {', '.join(f'{name} {gb:.2f} GB' for name, gb in report.resident_gb.items())}")
    console.print(f"start to the first chunk: {report.start_s:.1f} s")
    console.print(f"actions on views already seen differ from a whole chunk's by {report.reuse_difference:.2g}")
    console.print(report.verdict, style="green" if report.holds else "red")


def _spread(ms: Sequence[float] | Array) -> dict[str, float]:
    return {"calls": len(ms)} | {name: float(np.percentile(ms, percent)) for name, percent in _PERCENTILES.items()}


def _conditions(bundle: Bundle, frame_size: tuple[int, int], engine: str) -> dict[str, Any]:
    manifest, gpu = bundle.manifest, find_gpu()
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.*)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return {
        "hardware": {
            "CPU": f"{named[1] if named else platform.machine()} × {psutil.cpu_count()}",
            "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
            "GPU": gpu.name if gpu else "none",
        },
        "power_mode": Machine(Config()).power_mode().text,
        "load_average": round(psutil.getloadavg()[0], 1),
        "versions": {"Python": platform.python_version()}
        | dict(sorted((found.name, found.version) for found in distributions() if _PACKAGES.fullmatch(found.name))),
        "engine": engine,
        "precision": manifest.precision,
        "model": {
            "parameters": manifest.parameters,
            "weights": manifest.spec.contract.weights,
            "bundle": bundle.hash[:12],
        },
        "shapes": {
            "frames": f"{frame_size[1]}×{frame_size[0]}",
            "views": "{1}×{0}".format(*manifest.spec.contract.image_size),
            "prompt tokens": "/".join(map(str, manifest.program.lengths)),
            "actions": manifest.spec.contract.horizon,
            "flow steps": manifest.program.buffers["velocities"].shape[0],
        },
    }
