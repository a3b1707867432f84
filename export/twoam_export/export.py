"""A checkpoint to a bundle: write the graphs, hold them against PyTorch, and keep the result only if it passes."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from twoam import bundle
from twoam.bundle import LARGE_MODEL_PARAMETERS, Golden, Manifest, graph_files
from twoam.cli import progress, say
from twoam.errors import InputError, TwoamError
from twoam.graphs import Buffer, Graph, Program
from twoam.messages import Array
from twoam_export import calibrate, lower, parity, samples, trace
from twoam_export.destination import check_destination, replacing
from twoam_export.formats import FORMATS
from twoam_export.reference import Case, prepare, run_reference
from twoam_export.target import Target
from twoam_model.checkpoint import Checkpoint
from twoam_model.layers import weights_as
from twoam_model.stages import TORCH_DTYPES, StageModule, to_array, to_tensor
from twoam_runtime.policy.feed import Feeder

_GOLDEN_MARGIN = 3
"""Another device rounds differently, so it may be this many times as far from PyTorch as the gate's run was."""
_GOLDEN_FLOOR = {"float32": 2e-3, "bfloat16": 0.05}


class ParityError(TwoamError):
    """The graphs do not compute what the PyTorch model does."""


def export(
    checkpoint: Checkpoint, out: Path, targets: Sequence[Target], data: Path | None = None, count: int | None = None
) -> tuple[Target, parity.Report]:
    """Write the first of `targets` that passes the gate to `out`.

    `count` samples calibrate and as many others gate. They come from `data`, and are synthetic without it.
    """
    check_destination(out)
    exporter = _Exporter(checkpoint, data, count)
    attempts = [(target, share) for target in targets for share in _spared_shares(target)]
    for target, spared_share in attempts:
        spared = f", but for the {spared_share:.0%} of its layers that suffer most" if spared_share else ""
        say(f"Exporting for {target}{spared}")
        try:
            with replacing(out) as draft:
                return target, exporter.write(draft, target, spared_share)
        except ParityError as error:
            if (target, spared_share) == attempts[-1]:
                raise
            say(str(error))
    raise InputError("there is no target to export for")


def _spared_shares(target: Target) -> tuple[float, ...]:
    """A quantised model that misses the gate gets one more try, with its worst layers in higher precision."""
    return (0.0, 0.25) if target.precision in FORMATS else (0.0,)


class _Exporter:
    def __init__(self, checkpoint: Checkpoint, data: Path | None, count: int | None) -> None:
        self._checkpoint, self._spec, self._family = checkpoint, checkpoint.spec, checkpoint.family
        self._model = checkpoint.model().requires_grad_(False)
        for name, tensor in checkpoint.weights.items():
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):
                raise InputError(f"{name} holds NaN or infinity, so training diverged. Export an earlier checkpoint")
        count = count or (2 if checkpoint.parameters > LARGE_MODEL_PARAMETERS else 8)
        # The golden sample goes into the bundle, so it is never one of the user's own pictures.
        golden, *drawn = samples.synthetic(self._spec, 1 + (0 if data else 2 * count))
        drawn = samples.read(data, self._spec.contract, 2 * count) if data else drawn
        self._source = data.name if data else "synthetic"
        self._golden, self._calibration, self._gated = golden, drawn[:count], drawn[count:]
        self._seen: dict[str, calibrate.Activations] | None = None

    def write(self, folder: Path, target: Target, spared_share: float) -> parity.Report:
        program, stages = self._family.cut(self._model, self._spec, target.dtype)
        embeddings = self._write_embeddings(folder, target)
        feeder = Feeder(self._spec, self._checkpoint.prompt, embeddings, program)
        smoothing, kept_wide = self._calibrate(target, feeder, program, spared_share)
        if target.engine == "torch":
            weights = {name: tensor.to(TORCH_DTYPES[target.dtype]) for name, tensor in self._checkpoint.weights.items()}
            dataclasses.replace(self._checkpoint, weights=weights).save(folder / bundle.CHECKPOINT)
        else:
            say(f"Writing {len(stages)} graphs")
            for stage in progress(stages, "Graphs"):
                self._write_graph(folder, stage, program, target, smoothing)

        cases = []
        for seed, sample in enumerate(self._gated):
            cases += [prepare(each, seed, feeder, program) for each in (sample, samples.steered(sample)) if each]
        cases.append(prepare(self._golden, len(cases), feeder, program))
        say(f"Running {len(cases)} samples through PyTorch and through the graphs")
        expected = run_reference(self._family, self._model, cases, program)
        modules = {stage.graph: stage for stage in stages}
        actual = parity.run_graphs(program, cases, lambda graph: _runner(folder, graph, modules[graph], target))
        judged = slice(None if self._source == "synthetic" else -1)  # Real samples are not judged by a made-up one.
        report = parity.compare(
            self._spec, target.precision, cases[judged], expected[judged], actual[judged], self._source
        )
        report = msgspec.structs.replace(report, kept_wide=tuple(kept_wide))
        if report.failures:
            raise ParityError(
                f"{report.summary()}\nThe parity gate refuses {target}: {'; '.join(report.failures[:4])}. "
                "No bundle was written. Try a wider --precision, or --calibrate with real samples"
            )

        golden = _write_golden(folder, cases[-1], expected[-1]["actions"][0], actual[-1]["actions"][0], report, target)
        (folder / bundle.PARITY).write_bytes(msgspec.json.format(msgspec.json.encode(report)))
        (folder / bundle.TOKENIZER).write_text(self._checkpoint.tokenizer, encoding="utf-8")
        manifest = Manifest(
            engine=target.engine,
            device=target.device,
            precision=target.precision,
            parameters=self._checkpoint.parameters,
            family=self._family.name,
            model=msgspec.to_builtins(self._checkpoint.config),
            spec=self._spec,
            program=program,
            embeddings=Buffer(embeddings.shape, "float32" if embeddings.dtype == np.float32 else "bfloat16"),
            golden=golden,
            files=bundle.hash_files(sorted(folder.iterdir())),
        )
        bundle.write_manifest(folder, manifest)
        return report

    def _write_embeddings(self, folder: Path, target: Target) -> Array:
        table = self._family.token_table(self._model)
        rows = to_array(table if table.dtype == torch.bfloat16 else table.to(TORCH_DTYPES[target.dtype]))
        (folder / bundle.EMBEDDINGS).write_bytes(np.ascontiguousarray(rows).view(np.uint8).data)
        return rows

    def _calibrate(
        self, target: Target, feeder: Feeder, program: Program, spared_share: float
    ) -> tuple[calibrate.Smoothing, list[str]]:
        if target.precision not in FORMATS:
            return {}, []
        if self._seen is None:
            say(f"Calibrating on {len(self._calibration)} samples ({self._source})")
            cases = [prepare(sample, seed, feeder, program) for seed, sample in enumerate(self._calibration, 1000)]
            with calibrate.observe(self._model) as self._seen:
                run_reference(self._family, self._model, cases, program)
        return calibrate.choose_smoothing(self._model, self._seen, FORMATS[target.precision], spared_share)

    def _write_graph(
        self, folder: Path, stage: StageModule[Any], program: Program, target: Target, smoothing: calibrate.Smoothing
    ) -> None:
        graph = stage.graph
        example = program.prompt_pass(program.lengths[0], views_done=True).windows(graph.inputs, program.allocate())
        traced = trace.trace(
            stage,
            self._model,
            {name: to_tensor(array.copy()) for name, array in example.items()},
            [port.name for port in graph.outputs],
            dynamic=[port.name for port in graph.inputs if port.rows != "all"],
            dtype=TORCH_DTYPES[target.dtype],
            opset=trace.CPU_OPSET if target.cpu_only else trace.PORTABLE_OPSET,
            step=stage.step(),
        )
        lower.lower(traced, self._model, target.device, FORMATS.get(target.precision), smoothing)
        graph_file, weights_file = graph_files(graph)
        lower.save(traced, folder / graph_file, weights_file)


def _runner(folder: Path, graph: Graph, module: StageModule[Any], target: Target) -> parity.Runner:
    """The graph as written, in the real engine where this machine can run it."""
    path = folder / graph_files(graph)[0]
    if target.engine == "torch":

        @torch.no_grad()
        def run_module(inputs: dict[str, Array]) -> list[Array]:
            with weights_as(TORCH_DTYPES[target.dtype], module):
                return [to_array(tensor) for tensor in module(*map(to_tensor, inputs.values()))]

        return run_module
    if target.device == "cuda":
        from twoam_export.emulate import emulator

        return emulator(path)
    from twoam_runtime.engines.ort import open_session

    session = open_session(path)
    return lambda inputs: session.run(None, inputs)


def _write_golden(
    folder: Path, case: Case, expected: Array, actual: Array, report: parity.Report, target: Target
) -> Golden:
    seen = case.sample.observation
    np.savez(
        folder / bundle.GOLDEN,
        allow_pickle=False,
        noise=case.noise,
        normalised_actions=expected,
        state=seen.state,
        **seen.images,
    )
    error = max(report.normalised, float(np.abs(actual - expected).max()))
    return Golden(case.sample.command, max(_GOLDEN_MARGIN * error, _GOLDEN_FLOOR[target.dtype]))
