"""Most of these use the torch engine, which goes through the same stages and gate and needs no slow tracing."""

import dataclasses
import json

import pytest
import torch
from msgspec.structs import replace

from twoam import TwoamError
from twoam.bundle import Bundle
from twoam.spec import Stats
from twoam_export import export as exporting
from twoam_export.export import ParityError, export
from twoam_export.target import Target, candidates
from twoam_model.families.qwen_flow.stages import LanguageStage
from twoam_model.sources import open_checkpoint
from twoam_runtime.engines import gpu

FP32, BF16 = (Target("torch", "cpu", precision) for precision in ("fp32", "bf16"))


@pytest.fixture
def checkpoint():
    random = open_checkpoint("random:tiny")
    spec = replace(random.spec, contract=replace(random.spec.contract, weights="trained"))
    return dataclasses.replace(random, spec=spec)


@pytest.mark.parametrize("target", [FP32, BF16])
def test_a_graph_without_deepstack_fails_at_its_stage(checkpoint, tmp_path, monkeypatch, target):
    whole = LanguageStage.compute
    monkeypatch.setattr(
        LanguageStage, "compute", lambda self, x: whole(self, x | {"deepstack_0": 0 * x["deepstack_0"]})
    )
    with pytest.raises(ParityError, match="hidden_2 relative error"):
        export(checkpoint, tmp_path / "model.twoam", [target], count=1)
    assert not list(tmp_path.iterdir())


def test_graphs_that_ignore_a_moved_point_fail(checkpoint, tmp_path, monkeypatch):
    real = exporting.parity.run_graphs

    def deaf(program, cases, open_graph):
        first, _, *rest = real(program, cases, open_graph)
        return [first, first, *rest]

    monkeypatch.setattr(exporting.parity, "run_graphs", deaf)
    checkpoint.weights["expert.decoder.down.weight"].mul_(300)  # So that these random weights are steered at all.
    with pytest.raises(ParityError, match=r"steering 100\.00%"):
        export(checkpoint, tmp_path / "model.twoam", [FP32], count=1)


def test_auto_takes_the_first_precision_that_passes_in_millimetres(checkpoint, tmp_path, capsys):
    assert export(checkpoint, tmp_path / "near", [BF16, FP32], count=1)[0] == BF16
    far_reaching = replace(checkpoint.spec, action_stats=Stats((0.0,) * 7, (20.0,) * 3 + (0.02,) * 4))
    target, report = export(dataclasses.replace(checkpoint, spec=far_reaching), tmp_path / "far", [BF16, FP32], count=1)
    assert (target, Bundle.open(tmp_path / "far").manifest.precision) == (FP32, "fp32")
    assert "position error in mm" in capsys.readouterr().err
    assert report.position_mm < 0.1


def test_activations_beyond_fp16s_range_pass_in_bf16(checkpoint, tmp_path):
    checkpoint.weights["vision.blocks.0.mlp.down.bias"][3] = 2e5
    _, report = export(checkpoint, tmp_path / "model.twoam", [BF16], count=1)
    assert max(report.stages.values()) < 0.03


def test_an_overflow_fails_whatever_the_weights(tmp_path):
    checkpoint = open_checkpoint("random:tiny")
    checkpoint.weights["language.layers.1.down.weight"].fill_(torch.finfo(torch.float32).max)
    with pytest.raises(ParityError, match="is inf"):
        export(checkpoint, tmp_path / "model.twoam", [BF16], count=1)


@pytest.mark.parametrize(
    ("engine", "sm", "parameters", "expected"),
    [
        ("auto", None, 4e9, "onnxruntime cpu int8 fp32"),
        ("auto", None, 1e6, "onnxruntime cpu fp32"),
        ("tensorrt", None, 4e9, "tensorrt cuda bf16 fp32"),
        ("auto", 75, 4e9, "tensorrt cuda fp32"),
        ("auto", 87, 4e9, "tensorrt cuda int8 bf16 fp32"),
        ("auto", 90, 4e9, "tensorrt cuda fp8 bf16 fp32"),
        ("auto", 110, 4e9, "tensorrt cuda nvfp4 fp8 bf16 fp32"),
        ("torch", 90, 4e9, "torch cuda bf16 fp32"),
    ],
)
def test_auto_tries_what_the_target_has_fastest_first(monkeypatch, engine, sm, parameters, expected):
    monkeypatch.setattr(gpu, "find_gpu", lambda: None)
    targets = candidates(engine, "auto", "auto", sm, parameters)
    assert " ".join([targets[0].engine, targets[0].device, *(target.precision for target in targets)]) == expected


def test_a_precision_that_the_target_lacks_lists_those_it_has(monkeypatch):
    monkeypatch.setattr(gpu, "find_gpu", lambda: None)
    with pytest.raises(TwoamError, match=r"SM 87\) has no fp8. Choose from int8, bf16"):
        candidates("tensorrt", "auto", "fp8", 87, 4e9)


def test_a_quantised_model_that_misses_the_gate_is_tried_again_with_its_worst_layers_spared(exported):
    """The starter is one: all 16 of its matrices in int8 put the hand 7 mm off."""
    bundle = exported("--ckpt", "starter", "--precision", "int8", "--engine", "onnxruntime", "--device", "cpu")
    report = json.loads((bundle / "parity.json").read_text())
    assert len(report["kept_wide"]) == 4 and not report["failures"]
