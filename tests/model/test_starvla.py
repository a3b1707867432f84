"""Checkpoints in StarVLA's layout, at sizes of our choosing, against its equations written out on its own tensors."""

import json
import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from tokenizers import Tokenizer

from support import qwen
from support.starvla import HIGH, LOW, STATE, VARIANTS, edit, starvla_actions, statistics, write_run
from twoam import Command, Observation, TwoamError
from twoam.codec import Codec
from twoam.embodiment import Embodiment, Gripper, Joints
from twoam.libero import BINARY_DELTAS, LIBERO
from twoam_export.cli import main as export
from twoam_model.families.qwen_flow import stages as qwen_stages
from twoam_model.families.qwen_flow.model import Inputs
from twoam_model.sources import open_checkpoint
from twoam_runtime import Policy

VIEWS = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), dtype=np.uint8)
LIBERO_STATE = np.array([-0.2, 0.1, 0.9, 3.1, 0.05, -0.3, 0.03, -0.03])
ARM = Embodiment(
    cameras=("top",), state=(Joints(count=7), Gripper()), action=(Joints(count=6), Gripper(open=1.0, closed=0.0))
)
SETTLED = {"transformers": 4, "attention": "interleaved"}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, qwen.publish(folder)


def check_against_starvla(checkpoint, backbone, name, weights, version=4, state=None, **more):
    sizes = VARIANTS[name]
    ids, noise = checkpoint.prompt.encode(Command("pick up the bowl")), torch.randn(1, sizes["horizon"], 7)
    hidden = qwen.hidden_states(backbone[1], VIEWS, [*checkpoint.prompt.view_ids, *ids], version)
    ours = None if state is None else torch.tensor(Codec(checkpoint.spec).encode_state(LIBERO_STATE))[None]
    inputs = Inputs(torch.tensor(VIEWS)[None], torch.tensor([ids + [7] * 4]), torch.tensor([len(ids)]), ours)
    expected = starvla_actions(name, weights, hidden, noise, **sizes, state=state, **more)
    torch.testing.assert_close(
        checkpoint.model().requires_grad_(False).predict(inputs, noise), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("name", VARIANTS)
def test_other_sizes_steps_and_heads_import(tmp_path, backbone, name, version):
    weights = write_run(tmp_path, backbone, name)
    checkpoint = open_checkpoint(str(tmp_path), "raw", starvla={"transformers": version})
    assert checkpoint.spec.contract.image_size == (64, 96)
    check_against_starvla(checkpoint, backbone, name, weights, version)
    # QwenPI's last block attends to itself, so nothing reads the last language layer.
    assert any(key.startswith("language.layers.3.") for key in checkpoint.weights) == (name != "QwenPI")


def test_libero_conventions_span_min_to_max_and_leave_the_gripper(tmp_path, backbone):
    write_run(tmp_path, backbone, "QwenGR00T")
    spec = open_checkpoint(str(tmp_path), "libero").spec
    decoded = Codec(spec).decode_actions(np.array([[-1.0] * 6 + [0.25], [1.7] * 6 + [1]]), np.zeros(8))
    np.testing.assert_allclose(decoded, [[*LOW[:6], 0.25], HIGH], atol=1e-6)
    assert spec.mirror_images and spec.contract.action == BINARY_DELTAS and not spec.contract.takes_hints


def test_what_cannot_be_known_is_asked_for(tmp_path, backbone):
    weights = write_run(tmp_path, backbone, "QwenPI")
    file = tmp_path / "checkpoints" / "steps_5_pytorch_model.pt"

    def refused(message, conventions="libero"):
        with pytest.raises(TwoamError, match=message):
            open_checkpoint(str(file), conventions)

    refused("--conventions libero .* or --conventions raw", None)
    stored = tmp_path / "dataset_statistics.json"
    for action, message in [
        ({"min": LOW}, "statistic 'max' is missing"),
        ({"min": LOW[:6], "max": HIGH[:6]}, "7 dimensions"),
        ({"min": LOW, "max": [math.nan] * 7}, "finite"),
    ]:
        stored.write_text(json.dumps({"franka": {"action": action}}))
        refused(message)
    stored.unlink()
    refused("dataset_statistics.json is missing")
    torch.save(weights | {"action_model.surprise.weight": torch.ones(1)}, file)
    refused("does not know: action_model.surprise.weight", "raw")
    del weights["action_model.model.transformer_blocks.2.attn1.to_v.bias"]
    torch.save(weights, file)
    refused("lacks the tensor action_model.model.transformer_blocks.2.attn1.to_v.bias", "raw")


def test_an_early_layerwise_head_reads_the_backbone_in_every_block(tmp_path, backbone):
    weights = write_run(run := tmp_path / "Qwen3-VL-PI-LIBERO-4in1", backbone, "QwenPI", include_state=True)
    checkpoint = open_checkpoint(str(run), "raw")  # Its state token reaches no action, so it needs no meaning.
    assert checkpoint.spec.state_stats is None
    check_against_starvla(checkpoint, backbone, "QwenPI", weights, interleaved=False)


@pytest.mark.parametrize("name", ["QwenGR00T", "QwenPI"])
def test_a_state_that_only_the_full_config_names_is_imported(tmp_path, backbone, name):
    weights = write_run(tmp_path, backbone, name)
    edit(tmp_path, {"datasets.vla_data.include_state": True}, "config.full.yaml")
    checkpoint = open_checkpoint(str(tmp_path), "libero")
    assert checkpoint.spec.contract.state == LIBERO.state
    check_against_starvla(checkpoint, backbone, name, weights, state=torch.tensor(LIBERO_STATE).float())
    with pytest.raises(TwoamError, match=r"include_state.*--embodiment"):
        open_checkpoint(str(tmp_path), "raw")
    (tmp_path / "dataset_statistics.json").write_text(json.dumps({"franka": {"action": statistics()["action"]}}))
    with pytest.raises(TwoamError, match=r"include_state.*describes no state"):
        open_checkpoint(str(tmp_path), "libero")


def test_a_state_as_text_is_normalised_as_its_data_mix_was(tmp_path, backbone):
    template = "Do {instruction} now"
    write_run(tmp_path, backbone, "QwenPI_v3", include_state=True, data_mix="openpi_libero_all", CoT_prompt=template)
    checkpoint = open_checkpoint(str(tmp_path), "libero")
    codec, (low, high) = Codec(checkpoint.spec), (np.array(STATE[key]) / 2 for key in ("min", "max"))
    state = low + (high - low) * (np.array([0, 1, 64, 127, 128, 200, 255, 300]) + 0.5) / 256
    ids = checkpoint.prompt.encode(Command("it"), codec.encode_state(state))
    assert (
        Tokenizer.from_str(checkpoint.tokenizer)
        .decode(ids)
        .startswith("Do it [STATE] 0 1 64 127 128 200 255 255 [ACTION] now")
    )
    # Quantiles bound nothing, and StarVLA leaves the constant fifth number as it is.
    expected = [0.6, 0.8, 0.85, 0.25, 2, 0.15, 0.75]
    np.testing.assert_allclose(codec.decode_actions(np.full((1, 7), 2.0), state), [expected], atol=1e-6)


def test_the_shipped_libero_takes_starvlas_gripper_and_the_clients_own_images(tmp_path, backbone):
    write_run(tmp_path, backbone, "QwenGR00T")
    spec, usual = (
        open_checkpoint(str(tmp_path), **how).spec for how in ({"embodiment": LIBERO}, {"conventions": "libero"})
    )
    assert spec.contract.embodiment == replace(LIBERO, action=BINARY_DELTAS) and not spec.mirror_images
    assert (spec.action_stats, spec.clip_actions) == (usual.action_stats, True)


def test_another_robot_assumes_nothing(tmp_path, backbone):
    write_run(tmp_path, backbone, "QwenPI", include_state=True, data_mix="mine")

    def opened(embodiment=ARM, **answers):
        return open_checkpoint(str(tmp_path), embodiment=embodiment, starvla=answers).spec

    def refused(message, embodiment=ARM, **answers):
        with pytest.raises(TwoamError, match=message):
            opened(embodiment, **answers)

    refused("attention=interleaved or --starvla attention=cross")
    refused("transformers=4 or --starvla transformers=5", attention="interleaved")
    refused("action_scaling=MODE", **SETTLED)
    refused("action_scaling=MODE", **SETTLED, action_scaling=["q99"] * 3)
    refused("state_scaling=MODE", **SETTLED, action_scaling="q99")
    refused("Did you mean `transformers`", transformer=4)
    answers = SETTLED | {"action_scaling": ["mean_std", "none"], "state_scaling": "min_max"}
    spec = opened(**answers)
    assert spec.contract.embodiment == ARM and not spec.clip_actions
    np.testing.assert_allclose(Codec(spec).encode_state(np.array(STATE["max"])), np.ones(8), atol=1e-6)
    decoded = Codec(spec).decode_actions(np.ones((1, 7)), LIBERO_STATE)
    np.testing.assert_allclose(decoded, [[*HIGH[:4], 1, HIGH[5], 1]], atol=1e-6)

    refused("action has 7 numbers, and the embodiment's has 8", replace(ARM, action=ARM.state), **answers)
    refused("state has 8 numbers, and the embodiment's has 7", replace(ARM, state=ARM.action), **answers)
    for gripper in (Gripper(open=0.08, closed=0.0), Gripper(open=-1.0, closed=1.0, binary=True)):
        refused("gripper actions go from 0 to 1", replace(ARM, action=(Joints(count=6), gripper)), **answers)
    robots = {"widowx": statistics(high=[3.0] * 6 + [1.0]), "franka": statistics()}
    (tmp_path / "dataset_statistics.json").write_text(json.dumps(robots))
    refused("robot=NAME. Choose from: widowx, franka", **answers)
    assert opened(**answers, robot="franka") == spec != opened(**answers, robot="widowx")
    edit(tmp_path, {"datasets.vla_data.action_mode": "rel"})
    refused("action_mode: rel", **answers, robot="franka")


@pytest.mark.parametrize(
    ("layers", "engine"), [(4, "torch"), (2, "torch"), pytest.param(4, "onnxruntime", marks=pytest.mark.slow)]
)
def test_a_bundle_with_state_and_transformers_5_gives_starvlas_actions(tmp_path, monkeypatch, layers, engine):
    """Each layer is a graph of its own, so DeepStack's features cross between them. Of two, the last has one too."""
    monkeypatch.setattr(qwen_stages, "parts", lambda layers: [range(index, index + 1) for index in range(len(layers))])
    oracle = qwen.publish(folder := tmp_path / "qwen", layers)
    weights = write_run(run := tmp_path / "run", (folder, oracle), "QwenGR00T", include_state=True)
    options = f"--embodiment libero --starvla transformers=5 --engine {engine} --precision fp32 --samples 1".split()
    assert export(["--ckpt", str(run), "--out", str(tmp_path / "out"), *options]) == 0
    with Policy.load(tmp_path / "out") as policy:
        observation = Observation(images=dict(zip(LIBERO.cameras, VIEWS, strict=True)), state=LIBERO_STATE)
        chunk = policy.predict(observation, Command("lift the cup"))
    prompt = open_checkpoint(str(run), "libero").prompt
    hidden = qwen.hidden_states(oracle, VIEWS, [*prompt.view_ids, *prompt.encode(Command("lift the cup"))], 5)
    noise, state = torch.tensor(chunk.noise)[None], torch.tensor(LIBERO_STATE).float()
    theirs = starvla_actions("QwenGR00T", weights, hidden, noise, **VARIANTS["QwenGR00T"], state=state)[0].numpy()
    motions = np.add(LOW, (theirs.clip(-1, 1) + 1) / 2 * np.subtract(HIGH, LOW))
    np.testing.assert_allclose(chunk.actions[:, :6], motions[:, :6], atol=1e-4)
