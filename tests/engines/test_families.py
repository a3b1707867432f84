"""The prefix models on every engine and route. `tests/model` holds their arithmetic to the references."""

import numpy as np
import pytest
import torch

from support import vla
from twoam.bundle import Bundle
from twoam_export.cli import main
from twoam_model import stages
from twoam_model.sources import open_checkpoint
from twoam_runtime import Policy

SHORT, LONG = "lift", "pick up the bowl and put it on the plate and then pick up the bottle and put it in the basket"
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", params=["smolvla", pytest.param("pi05", marks=SLOW), pytest.param("pi0", marks=SLOW)])
def policy_and_bundle(request, tmp_path_factory):
    """Its language model is cut into two graphs, as a full-size one is."""
    folder = tmp_path_factory.mktemp(request.param)
    saved = vla.lerobot(folder / "policy", request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "MAX_PART_PARAMETERS", 1)
        assert (
            main([*saved.options, "--engine=onnxruntime", "--device=cpu", "--samples=1", f"--out={folder / 'b'}"]) == 0
        )
    return saved, folder / "b"


def check_routes(saved, policy):
    def check(seed, task):
        chunk = policy.predict(seen := saved.observation(seed), task)
        np.testing.assert_allclose(chunk.actions, saved.actions(seen, task, chunk.noise), atol=3e-5, rtol=0)
        return chunk.stage_ms

    whole, revised = check(0, LONG), check(0, SHORT)
    policy.see(saved.observation(1))
    early, other = check(1, LONG), check(2, SHORT)
    return whole, revised, early, other


def test_a_new_command_on_the_same_views_reuses_the_vision_graph(policy_and_bundle):
    saved, bundle = policy_and_bundle
    with Policy.load(bundle, threads=1) as policy:
        assert [ms["vision"] > 0 for ms in check_routes(saved, policy)] == [True, False, False, True]


def test_tensorrt_keeps_the_views_on_the_gpu(policy_and_bundle, monkeypatch):
    from support import fake_gpu

    saved, bundle = policy_and_bundle
    driver = fake_gpu.install(monkeypatch)
    with Policy.load(bundle, engine="tensorrt") as policy:
        check_routes(saved, policy)
    assert not driver.live


@SLOW
@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8", "nvfp4"])
@pytest.mark.parametrize("name", ["pi05", "pi0", "smolvla"])
def test_tensorrt_builds_every_graph(exported, name, precision):
    pytest.importorskip("tensorrt_rtx")
    bundle = exported("--ckpt", f"random:tiny-{name}", "--gpu", "rtx50", "--precision", precision, "--samples", 1)
    assert len(list(bundle.glob("engines/*/*.engine"))) == len(Bundle.open(bundle).manifest.program.graphs)


@pytest.mark.parametrize("name", ["pi05", pytest.param("pi0", marks=SLOW), pytest.param("smolvla", marks=SLOW)])
def test_int8_stays_near_pytorch_where_smoothing_is_needed(tmp_path, name):
    """A few channels of every norm are large, so a smoothing that was folded wrongly would show."""
    from twoam_export.export import export
    from twoam_export.target import Target

    checkpoint = open_checkpoint(f"random:tiny-{name}")
    for key, weight in checkpoint.weights.items():
        if key.endswith("modulation.bias"):
            weight.view(-1, 3, checkpoint.config.expert.width)[:, :, :3] += torch.tensor([[8.0], [4.0], [1.0]])
        elif key.endswith("mlp_norm.weight"):
            weight[:3] *= 8
    _, report = export(checkpoint, tmp_path / "b", [Target("onnxruntime", "cpu", "int8")], count=1)
    assert 1e-4 < report.stages["velocity_0"] < 0.04 and max(report.stages.values()) < 0.04


@SLOW
@pytest.mark.parametrize("name", ["pi05", "pi0", "smolvla"])
def test_every_block_compiles_whole_for_every_pass(name):
    """As the torch engine has them compiled on a GPU. Only the tracing is the same here."""
    checkpoint = open_checkpoint(f"random:tiny-{name}")
    model, graphs = checkpoint.model().requires_grad_(False), []
    program, modules = checkpoint.family.cut(model, checkpoint.spec, "float32")
    buffers = {name: torch.from_numpy(array) for name, array in program.allocate().items()}
    torch._dynamo.reset()
    for block in checkpoint.family.blocks(model):
        block.compile(fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=8 * len(program.passes())):
        for work in program.passes():
            for stage in (stage for stage in modules if work.runs(stage.graph)):
                stage(*work.windows(stage.graph.inputs, buffers).values())
    assert len(graphs) >= 2 * len(program.lengths)
