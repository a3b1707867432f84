"""Every engine against the PyTorch model, on each route: a whole pass, a revised command, and views seen early."""

import copy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import torch

from twoam import Command, Observation, TwoamError, bundle, pose
from twoam.codec import Codec
from twoam.images import encode_view
from twoam_model.families.qwen_flow.model import Inputs
from twoam_model.families.qwen_flow.stages import cut
from twoam_model.sources import open_checkpoint
from twoam_runtime import Policy
from twoam_runtime.engines import gpu, vnni

SHORT = Command("lift")
LONG = Command("pick up the bowl and put it on the plate", grasp=(412, 655), place=(100, 900), move=(500, 500))
STATE = np.array([0.4, 0.1, 0.2, 1, 0, 0, 0, 0], np.float32)
TINY = ("--ckpt", "random:tiny", "--samples", 1)


def observation(seed):
    return Observation(*np.random.default_rng(seed).integers(0, 256, (2, 48, 80, 3), dtype=np.uint8), STATE)


def pytorch_actions(seen, command, noise):
    checkpoint = open_checkpoint("random:tiny")
    codec, ids = Codec(checkpoint.spec), checkpoint.prompt.encode(command)
    pixels = np.stack([encode_view(view, checkpoint.spec) for view in (seen.agent_view, seen.wrist_view)])
    state = torch.tensor(codec.encode_state(seen.state))[None]
    inputs = Inputs(torch.tensor(pixels)[None], torch.tensor([ids]), torch.tensor([len(ids)]), state)
    normalised = checkpoint.model().requires_grad_(False).predict(inputs, torch.tensor(noise)[None])
    return codec.decode_actions(normalised[0].numpy(), seen.state)


def relabelled_for_cuda(folder, scratch):
    folder = shutil.copytree(folder, scratch / "copy")
    bundle.write_manifest(folder, msgspec.structs.replace(bundle.Bundle.open(folder).manifest, device="cuda"))
    return folder


def check_routes(policy, tolerance_m):
    def check(seen, command):
        chunk = policy.predict(seen, command)
        assert chunk.actions.dtype == np.float32 and chunk.actions.shape == (16, 8)
        expected = pytorch_actions(seen, command, chunk.noise)
        np.testing.assert_allclose(chunk.actions[:, :3], expected[:, :3], atol=tolerance_m, rtol=0)

    for seed, (first, second) in enumerate([(SHORT, LONG), (LONG, SHORT)]):
        check(observation(seed), first)
        check(observation(seed), second)
        policy.see(observation(seed + 10))
        check(observation(seed + 10), first)
        policy.see(observation(seed + 20))
        check(observation(seed + 30), second)


@pytest.fixture(scope="module")
def policy(tiny_bundle):
    with Policy.load(tiny_bundle, threads=1) as loaded:
        yield loaded


def test_onnxruntime_on_the_cpu(policy):
    check_routes(policy, 1e-6)


def test_int8_on_the_cpu_and_seeing_early_changes_nothing(exported):
    with Policy.load(exported(*TINY, "--engine", "onnxruntime", "--device", "cpu", "--precision", "int8")) as policy:
        check_routes(policy, 2e-4)
        whole = policy.predict(observation(1), LONG)
        policy.see(observation(2))
        policy.see(observation(1))
        early = policy.predict(observation(1), LONG, whole.noise)
        assert early.stage_ms["vision"] == 0 < whole.stage_ms["vision"]
        np.testing.assert_allclose(early.actions, whole.actions, atol=1e-6, rtol=0)


def test_int8_gives_the_same_actions_on_a_cpu_without_vnni(exported, monkeypatch):
    folder = exported(*TINY, "--engine", "onnxruntime", "--device", "cpu", "--precision", "int8")
    with Policy.load(folder) as policy:
        assert ("VNNI" in policy.description) == vnni.suits_this_cpu()
        here = policy.predict(observation(1), LONG)
    monkeypatch.setattr(vnni, "suits_this_cpu", lambda: False)
    with Policy.load(folder) as policy:
        assert "VNNI" not in policy.description
        np.testing.assert_allclose(policy.predict(observation(1), LONG, here.noise).actions, here.actions, atol=1e-6)


def test_onnxruntime_keeps_no_record_of_the_machine(tiny_bundle, tmp_path):
    """Left alone, it stores an identifier there, and the events that it is about to send."""
    program = f"from twoam_runtime import Policy; Policy.load({str(tiny_bundle)!r}).close()"
    subprocess.run([sys.executable, "-c", program], env={"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("precision", "tolerance_m"), [("fp32", 1e-6), ("bf16", 2e-4)])
def test_torch_on_the_cpu(exported, precision, tolerance_m):
    with Policy.load(exported(*TINY, "--engine", "torch", "--device", "cpu", "--precision", precision)) as policy:
        check_routes(policy, tolerance_m)


def test_tensorrt_takes_one_launch_and_one_copy_each_way(tiny_bundle, monkeypatch):
    from support import fake_gpu

    driver = fake_gpu.install(monkeypatch)
    with Policy.load(tiny_bundle, engine="tensorrt") as policy:
        assert policy.description == "tensorrt 10.3.0 on Orin, fp32"
        check_routes(policy, 1e-6)
        driver.launches = driver.copies = 0
        policy.see(observation(7))
        policy.predict(observation(7), SHORT)
        assert (driver.launches, driver.copies) == (2, 4)
    assert not driver.live


def test_onnxruntime_on_cuda_captures_each_graph_once_whichever_thread_asks(tiny_bundle, tmp_path, monkeypatch):
    from support import fake_gpu

    driver = fake_gpu.install(monkeypatch)
    captured = fake_gpu.install_onnxruntime(monkeypatch, driver)
    with Policy.load(relabelled_for_cuda(tiny_bundle, tmp_path)) as policy, ThreadPoolExecutor() as another_thread:
        at_start = copy.deepcopy(captured)
        another_thread.submit(check_routes, policy, 1e-6).result()
    assert captured == at_start and {len(uses) for uses in captured.values()} == {1} and not driver.live
    policy.close()


def test_every_block_compiles_whole_for_every_pass():
    """As the torch engine has them compiled on a GPU. Only the tracing is the same here."""
    checkpoint = open_checkpoint("random:tiny")
    model, graphs = checkpoint.model().requires_grad_(False), []
    program, stages = cut(model, checkpoint.spec, "float32")
    buffers = {name: torch.from_numpy(array) for name, array in program.allocate().items()}
    for block in (*model.vision.blocks, *model.language.layers, *model.expert.blocks):
        block.compile(fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=8 * len(program.passes())):
        for work in program.passes():
            for stage in (stage for stage in stages if work.runs(stage.graph)):
                stage(*work.windows(stage.graph.inputs, buffers).values())
    assert len(graphs) >= len(program.passes())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "precision"),
    [("torch", "bf16"), ("onnxruntime", "bf16"), *(("tensorrt", name) for name in gpu.LEAST_SM)],
)
def test_on_a_gpu(exported, engine, precision):
    local = gpu.require_gpu("pytest -m gpu")
    if engine == "tensorrt" and not (gpu.has_tensorrt() and local.sm >= gpu.LEAST_SM[precision]):
        pytest.skip(f"TensorRT is not installed, or {local.name} has no {precision}")
    if engine == "onnxruntime" and "CUDAExecutionProvider" not in pytest.importorskip(engine).get_available_providers():
        pytest.skip("onnxruntime-gpu is not installed")
    with Policy.load(exported(*TINY, "--engine", engine, "--device", "cuda", "--precision", precision)) as policy:
        check_routes(policy, {"fp32": 1e-6, "bf16": 2e-4, "int8": 3e-4, "fp8": 1e-3}.get(precision, 3e-3))


def test_camera_sized_frames_keep_their_order(policy):
    seen = Observation(*np.repeat(np.uint8([40, 200]), 480 * 640 * 3).reshape(2, 480, 640, 3), STATE)
    chunk = policy.predict(seen, SHORT)
    np.testing.assert_allclose(chunk.actions, pytorch_actions(seen, SHORT, chunk.noise), atol=1e-5)


def test_the_cache_follows_content_and_not_identity(policy):
    seen = observation(3)
    before = policy.predict(seen, SHORT)
    seen.wrist_view[:24] = 0  # A camera that reuses its buffer.
    after = policy.predict(seen, SHORT, before.noise)
    assert not np.array_equal(after.actions, before.actions)
    np.testing.assert_allclose(after.actions, pytorch_actions(seen, SHORT, before.noise), atol=1e-5)


def test_pinned_actions_come_back_and_shape_the_rest(policy):
    free = policy.predict(observation(4), SHORT)
    pinned = np.tile(STATE + np.float32([0.02, 0, 0, 0, 0, 0, 0, 1]), (3, 1))
    joined = policy.predict(observation(4), SHORT, free.noise, pinned).actions
    np.testing.assert_allclose(joined[:3, [0, 1, 2, 7]], pinned[:, [0, 1, 2, 7]], atol=1e-6)
    assert pose.angle(joined[:3, 3:7], pinned[:, 3:7]).max() < 1e-5
    assert not np.array_equal(joined[3:], free.actions[3:])
    np.testing.assert_array_equal(policy.predict(observation(4), SHORT, free.noise).actions, free.actions)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"command": Command("lift the bowl " * 30)}, "too long"),
        ({"noise": np.zeros((16, 8))}, r"noise must have shape \(16, 7\)"),
        ({"noise": np.full((16, 7), 3e38)}, "NaN or infinity"),
        ({"pinned": np.tile(STATE, (9, 1))}, "9 actions are pinned, and this policy takes 8"),
    ],
)
def test_a_bad_request_is_named_and_the_next_is_served(policy, arguments, message):
    good = policy.predict(observation(5), SHORT)
    with pytest.raises(TwoamError, match=message):
        policy.predict(observation(6), **{"command": LONG, **arguments})
    np.testing.assert_array_equal(policy.predict(observation(5), SHORT, good.noise).actions, good.actions)


def test_a_gpu_never_silently_becomes_the_cpu(tiny_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "find_gpu", lambda: None)
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(TwoamError, match="needs an NVIDIA GPU"):
        Policy.load(tiny_bundle, engine="tensorrt")
    with pytest.raises(TwoamError, match="--engine torch"):
        Policy.load(tiny_bundle, engine="torch")
    with pytest.raises(TwoamError, match="has no CUDA"):
        Policy.load(relabelled_for_cuda(tiny_bundle, tmp_path))
