"""Checkpoints in StarVLA's layout, at sizes of our choosing, against its equations written out on its own tensors."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

from support import qwen
from twoam import Command, TwoamError
from twoam.codec import Codec
from twoam.libero import BINARY_DELTAS
from twoam_model.families.qwen_flow.model import Inputs
from twoam_model.sources import open_checkpoint

TEXT_WIDTH = 96
LOW, HIGH = [-0.9, -0.8, -0.7, -0.1, 0.2, -0.3, 0.0], [0.5, 0.8, 0.9, 0.3, 0.2, 0.1, 1.0]
VARIANTS = {
    "QwenGR00T": {"blocks": 3, "width": 96, "head_dim": 48, "steps": 10, "horizon": 5, "context": TEXT_WIDTH},
    "QwenPI": {"blocks": 4, "width": 96, "head_dim": 32, "steps": 3, "horizon": 16, "context": TEXT_WIDTH},
    "QwenPI_v3": {"blocks": 3, "width": 48, "head_dim": 16, "steps": 7, "horizon": 9, "context": 48},
}


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, qwen.publish(folder)


def head_weights(name, blocks, width, context, **_):
    linears = {"action_encoder.layer1": (width, 7), "action_encoder.layer2": (width, 2 * width)}
    linears |= {"action_encoder.layer3": (width, width), "state_encoder.layer1": (8, 7)}
    linears |= {"action_decoder.layer1": (40, 24 if name == "QwenGR00T" else width), "action_decoder.layer2": (7, 40)}
    linears |= {"model.proj_out_1": (2 * width, width), "model.proj_out_2": (24, width)}
    linears |= {f"model.timestep_encoder.timestep_embedder.linear_{i}": (width, n) for i, n in [(1, 256), (2, width)]}
    for index in range(blocks):
        source = width if index % 2 and name != "QwenPI_v3" else context
        block = {"norm1.linear": (2 * width, width), "attn1.to_q": (width, width), "attn1.to_out.0": (width, width)}
        block |= {"attn1.to_k": (width, source), "attn1.to_v": (width, source)}
        block |= {"ff.net.0.proj": (4 * width, width), "ff.net.2": (width, 4 * width)}
        linears |= {f"model.transformer_blocks.{index}.{key}": shape for key, shape in block.items()}
    linears = {f"action_model.{key}": shape for key, shape in linears.items()}
    for index in range(blocks if name == "QwenPI_v3" else 0):
        linears |= {f"project_layers.{index}.0": (TEXT_WIDTH,), f"project_layers.{index}.1": (width, TEXT_WIDTH)}
    weights = {f"{key}.weight": torch.randn(shape) / shape[-1] ** 0.5 for key, shape in linears.items()}
    weights |= {f"{key}.bias": 0.1 * torch.randn(shape[0]) for key, shape in linears.items()}
    return weights | {
        f"action_model.{key}.weight": torch.randn(20, width) for key in ("future_tokens", "position_embedding")
    }


def write_run(folder, backbone, name, **data):
    sizes = VARIANTS[name]
    torch.manual_seed(1)
    weights = head_weights(name, **sizes)
    weights |= {f"qwen_vl_interface.model.{key}": value for key, value in backbone[1].state_dict().items()}
    (folder / "checkpoints").mkdir()
    torch.save(weights, folder / "checkpoints" / "steps_5_pytorch_model.pt")
    head = {"action_horizon": sizes["horizon"], "num_inference_timesteps": sizes["steps"]}
    head["diffusion_model_cfg"] = {"attention_head_dim": sizes["head_dim"], "num_layers": 36}
    framework = {"name": name, "qwenvl": {"base_vlm": str(backbone[0])}, "action_model": head}
    settings = {"framework": framework, "datasets": {"vla_data": {"obs_image_size": [96, 64], **data}}}
    (folder / "config.yaml").write_bytes(yaml.dump(settings).replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "dataset_statistics.json").write_text(json.dumps({"franka": {"action": {"min": LOW, "max": HIGH}}}))
    return weights


def starvla_actions(name, weights, hidden, actions, blocks, width, head_dim, steps, horizon, **_):
    def linear(key, x):
        key = key if key.startswith("project") else f"action_model.{key}"
        return F.linear(x, weights[f"{key}.weight"], weights[f"{key}.bias"])

    def heads(x):
        return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)

    contexts = [hidden[-1]] * blocks if name == "QwenGR00T" else hidden[-blocks:]
    for index in range(blocks if name == "QwenPI_v3" else 0):
        norm = (weights[f"project_layers.{index}.0.{kind}"] for kind in ("weight", "bias"))
        contexts[index] = linear(f"project_layers.{index}.1", F.layer_norm(contexts[index], [TEXT_WIDTH], *norm))
    for step in range(steps):
        t = int(step / steps * 1000)
        slow = t * torch.exp(-torch.arange(width // 2) * math.log(10_000) / (width // 2))
        fast = t * torch.exp(-torch.arange(128) * math.log(10_000) / 127)
        embedder = "model.timestep_encoder.timestep_embedder.linear_"
        time = F.silu(linear(f"{embedder}2", F.silu(linear(f"{embedder}1", torch.cat([fast.cos(), fast.sin()])))))
        x = torch.cat(
            [linear("action_encoder.layer1", actions), torch.cat([slow.sin(), slow.cos()]).expand(1, horizon, -1)], -1
        )
        x = linear("action_encoder.layer3", F.silu(linear("action_encoder.layer2", x)))
        x = x + weights["action_model.position_embedding.weight"][:horizon]
        x = torch.cat([weights["action_model.future_tokens.weight"][None], x], dim=1)
        for index in range(blocks):
            block = f"model.transformer_blocks.{index}."
            scale, shift = linear(f"{block}norm1.linear", time).chunk(2)
            normed = F.layer_norm(x, [width]) * (1 + scale) + shift
            source = normed if index % 2 and name != "QwenPI_v3" else contexts[index]
            q, k, v = (
                heads(linear(f"{block}attn1.to_{n}", y)) for n, y in zip("qkv", (normed, source, source), strict=True)
            )
            x = x + linear(f"{block}attn1.to_out.0", F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            widened = linear(f"{block}ff.net.0.proj", F.layer_norm(x, [width]))
            x = x + linear(f"{block}ff.net.2", F.gelu(widened, approximate="tanh"))
        if name == "QwenGR00T":
            shift, scale = linear("model.proj_out_1", time).chunk(2)
            x = linear("model.proj_out_2", F.layer_norm(x, [width], eps=1e-6) * (1 + scale) + shift)
        actions = (
            actions + linear("action_decoder.layer2", linear("action_decoder.layer1", x).relu())[:, -horizon:] / steps
        )
    return actions


@pytest.mark.parametrize("name", VARIANTS)
def test_other_sizes_steps_and_heads_import(tmp_path, backbone, name):
    weights, sizes = write_run(tmp_path, backbone, name), VARIANTS[name]
    checkpoint = open_checkpoint(str(tmp_path), "raw")
    assert checkpoint.spec.contract.image_size == (64, 96)
    views = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), dtype=np.uint8)
    ids, noise = checkpoint.prompt.encode(Command("pick up the bowl")), torch.randn(1, sizes["horizon"], 7)
    hidden = qwen.hidden_states(backbone[1], views, [*checkpoint.prompt.view_ids, *ids])
    inputs = Inputs(torch.tensor(views)[None], torch.tensor([ids + [7] * 4]), torch.tensor([len(ids)]), None)
    actual = checkpoint.model().requires_grad_(False).predict(inputs, noise)
    torch.testing.assert_close(actual, starvla_actions(name, weights, hidden, noise, **sizes), atol=1e-4, rtol=0)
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
    statistics = tmp_path / "dataset_statistics.json"
    for action, message in [
        ({"min": LOW}, "statistic 'max' is missing"),
        ({"min": LOW[:6], "max": HIGH[:6]}, "7 dimensions"),
        ({"min": LOW, "max": [math.nan] * 7}, "finite"),
    ]:
        statistics.write_text(json.dumps({"franka": {"action": action}}))
        refused(message)
    statistics.unlink()
    refused("dataset_statistics.json is missing")
    torch.save(weights | {"action_model.surprise.weight": torch.ones(1)}, file)
    refused("does not know: action_model.surprise.weight", "raw")
    del weights["action_model.model.transformer_blocks.2.attn1.to_v.bias"]
    torch.save(weights, file)
    refused("lacks the tensor action_model.model.transformer_blocks.2.attn1.to_v.bias", "raw")


def test_a_run_trained_with_state_is_refused(tmp_path, backbone):
    write_run(tmp_path, backbone, "QwenPI", include_state=True)
    with pytest.raises(TwoamError, match="include_state"):
        open_checkpoint(str(tmp_path), "raw")
