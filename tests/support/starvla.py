"""Runs in StarVLA's layout, at sizes of our choosing, and its equations written out on its own tensors."""

import json
import math

import torch
import torch.nn.functional as F
import yaml

from twoam.config import apply_change

TEXT_WIDTH = 96
LOW, HIGH = [-0.9, -0.8, -0.7, -0.1, 0.2, -0.3, 0.0], [0.5, 0.8, 0.9, 0.3, 0.2, 0.1, 1.0]
STATE = {"min": [-0.5, -0.3, 0.0, 0.4, -3, -2, 0.0, -0.04], "max": [0.2, 0.4, 1.4, 3.7, 3, 1, 0.04, 0.0]}
VARIANTS = {
    "QwenGR00T": {"blocks": 3, "width": 96, "head_dim": 48, "steps": 10, "horizon": 5, "context": TEXT_WIDTH},
    "QwenPI": {"blocks": 4, "width": 96, "head_dim": 32, "steps": 3, "horizon": 16, "context": TEXT_WIDTH},
    "QwenPI_v3": {"blocks": 3, "width": 48, "head_dim": 16, "steps": 7, "horizon": 9, "context": 48},
}


def head_weights(name, interleaved, blocks, width, context, **_):
    linears = {"action_encoder.layer1": (width, 7), "action_encoder.layer2": (width, 2 * width)}
    linears |= {
        "action_encoder.layer3": (width, width),
        "state_encoder.layer1": (12, 8),
        "state_encoder.layer2": (width, 12),
    }
    linears |= {"action_decoder.layer1": (40, 24 if name == "QwenGR00T" else width), "action_decoder.layer2": (7, 40)}
    linears |= {"model.proj_out_1": (2 * width, width), "model.proj_out_2": (24, width)}
    linears |= {f"model.timestep_encoder.timestep_embedder.linear_{i}": (width, n) for i, n in [(1, 256), (2, width)]}
    for index in range(blocks):
        source = width if index % 2 and interleaved else context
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
    weights = head_weights(name, name != "QwenPI_v3", **sizes)
    weights |= {f"qwen_vl_interface.model.{key}": value for key, value in backbone[1].state_dict().items()}
    (folder / "checkpoints").mkdir(parents=True)
    torch.save(weights, folder / "checkpoints" / "steps_5_pytorch_model.pt")
    head = {"action_horizon": sizes["horizon"], "num_inference_timesteps": sizes["steps"]}
    head["diffusion_model_cfg"] = {"attention_head_dim": sizes["head_dim"], "num_layers": 36}
    framework = {"name": name, "qwenvl": {"base_vlm": str(backbone[0])}, "action_model": head}
    settings = {"framework": framework, "datasets": {"vla_data": {"obs_image_size": [96, 64], **data}}}
    (folder / "config.yaml").write_bytes(yaml.dump(settings).replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "dataset_statistics.json").write_text(json.dumps({"franka": statistics()}))
    return weights


def statistics(low=LOW, high=HIGH, state=STATE):
    """Quantiles lie halfway to 0, the mean is the minimum and the deviation is the range."""

    def described(low, high):
        quantiles = {"q01": [value / 2 for value in low], "q99": [value / 2 for value in high]}
        return {
            "min": low,
            "max": high,
            "mean": low,
            "std": [b - a for a, b in zip(low, high, strict=True)],
        } | quantiles

    action = described(low, high) | {"mask": [True] * len(low)}
    return {"action": action, "state": described(state["min"], state["max"]), "num_transitions": 9}


def edit(folder, changes, file="config.yaml"):
    """Set dotted keys. A new file starts as a copy of config.yaml."""
    tables = yaml.safe_load((folder / (file if (folder / file).exists() else "config.yaml")).read_bytes())
    for key, value in changes.items():
        apply_change(tables, key, value)
    (folder / file).write_text(yaml.dump(tables))


def starvla_actions(
    name, weights, hidden, actions, blocks, width, head_dim, steps, horizon, state=None, interleaved=None, **_
):
    interleaved = name != "QwenPI_v3" if interleaved is None else interleaved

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
        if state is not None:
            x = torch.cat(
                [linear("state_encoder.layer2", linear("state_encoder.layer1", state).relu())[None, None], x], 1
            )
        for index in range(blocks):
            block = f"model.transformer_blocks.{index}."
            scale, shift = linear(f"{block}norm1.linear", time).chunk(2)
            normed = F.layer_norm(x, [width]) * (1 + scale) + shift
            source = normed if index % 2 and interleaved else contexts[index]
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
