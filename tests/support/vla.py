"""Tiny π0, π0.5 and SmolVLA checkpoints, written as LeRobot and openpi write them, with what those would answer.

policy = vla.lerobot(tmp_path, "smolvla", cameras=("front", "wrist"), state_dim=6, action_dim=6)
main([*policy.options, "--out", out])                   # twoam-export
policy.actions(observation, "pick up the cup", noise)   # what Policy.predict must give
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer

from support.vla_network import PADDED, SMOL_BACKBONE, Network
from twoam import Observation, TwoamError
from twoam.bundle import Bundle
from twoam_model.synthetic import small_tokenizer
from twoam_runtime import Policy

MARKERS = ("<bos>", "<fake_token_around_image>", "<global-img>")
TOKENIZER = Tokenizer.from_str(small_tokenizer(MARKERS, "Task State Action"))
STEPS = 2
_PROMPT_STEPS = {
    "pi05": "pi05_prepare_state_tokenizer_processor_step",
    "pi0": "pi0_new_line_processor",
    "smolvla": "smolvla_new_line_processor",
}
_ENDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}


@dataclass
class Saved:
    folder: Path
    options: list[str]
    """What twoam-export needs to read it."""
    cameras: tuple[str, ...]
    state_stats: dict
    action_stats: dict
    actions: Callable
    """Takes an `Observation`, text and noise."""

    def observation(self, seed=0):
        """A wide, a tall and a square view, and a state of which two numbers lie outside the statistics."""
        random, state = np.random.default_rng(seed), self.state_stats
        sizes = [(45, 80), (70, 33), (64, 64)]
        images = {name: random.integers(0, 256, (*sizes[i % 3], 3), np.uint8) for i, name in enumerate(self.cameras)}
        values = random.uniform(state["q01"], state["q99"])
        values[:2] = state["min"][0] - 0.1, state["max"][1] + 0.1
        return Observation(images=images, state=values)

    def edit(self, file, change):
        """Change one of its JSON files."""
        content = json.loads((self.folder / file).read_text())
        change(content)
        _write(self.folder / file, content)


def lerobot(
    folder,
    kind,
    *,
    cameras=("front", "wrist"),
    slots=None,
    state_dim=6,
    action_dim=6,
    mode=None,
    relative=False,
    version="0.7",
    network=None,
    **config,
):
    """`slots` are the base model's cameras, to whose first ones `cameras` are renamed. `config` changes config.json."""
    folder.mkdir(parents=True, exist_ok=True)
    old, smol, side = version == "0.4", kind == "smolvla", 32 if kind == "smolvla" else 42
    mode = mode or ("QUANTILES" if kind == "pi05" else "MEAN_STD")
    model, stats = Network(kind, side, **network or {}), (_statistics(state_dim, 1), _statistics(action_dim, 2))
    tensors = _older_keys(model.tensors()) if old and not smol else model.tensors()
    save_file({f"model.{key}": value for key, value in tensors.items()}, folder / "model.safetensors")

    seen = {f"observation.images.{name}": {"type": "VISUAL", "shape": [3, 224, 224]} for name in slots or cameras}
    defaults = {
        "type": kind,
        # A fine-tuned policy keeps its base's width here.
        "input_features": {"observation.state": {"type": "STATE", "shape": [PADDED]}} | seen,
        "output_features": {"action": {"type": "ACTION", "shape": [action_dim]}},
        "chunk_size": 6,
        "n_action_steps": 4,
        "max_state_dim": PADDED,
        "max_action_dim": PADDED,
        "min_period": 0.004,
        "max_period": 4.0,
        "empty_cameras": 0,
        "optimizer_lr": 1e-4,
    }
    if smol:
        _write(folder / "backbone/config.json", SMOL_BACKBONE)
        defaults |= {"num_steps": STEPS, "resize_imgs_with_padding": [side, side], "adapt_to_pi_aloha": False}
        defaults |= {"attention_mode": "cross_attn", "self_attn_every_n_layers": 2, "add_image_special_tokens": False}
        defaults |= {"vlm_model_name": str(folder / "backbone")}
    else:
        defaults |= {"num_inference_steps": STEPS, "image_resolution": [side, side], "dtype": "float32"}
        defaults |= {} if old else {"use_relative_actions": relative}
    _write(folder / "config.json", defaults | config)

    keys = {
        f"{key}.{kind}": row
        for key, rows in zip(("observation.state", "action"), stats, strict=False)
        for kind, row in rows.items()
    }
    keys |= {f"observation.images.{name}.mean": np.full((3, 1, 1), 0.5, np.float32) for name in cameras}
    save_file({key: torch.from_numpy(row) for key, row in keys.items()}, folder / "policy_statistics.safetensors")
    normalise = {"eps": 1e-8, "norm_map": {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode}}
    renames = {f"observation.images.{a}": f"observation.images.{b}" for a, b in zip(cameras, slots or (), strict=False)}
    names = [*(f"joint_{index}.pos" for index in range(action_dim - 1)), "Gripper.pos"]
    before = {
        "rename_observations_processor": {"rename_map": renames},
        "relative_actions_processor": {"enabled": relative, "exclude_joints": ["gripper"], "action_names": names},
        "normalizer_processor": normalise,
        _PROMPT_STEPS[kind]: {},
        "tokenizer_processor": {"max_length": 200 if kind == "pi05" else 48, "tokenizer_name": "tokenizer"},
    }
    after = {"unnormalizer_processor": normalise, "absolute_actions_processor": {"enabled": relative}}
    for file, steps in (("policy_preprocessor.json", before), ("policy_postprocessor.json", after)):
        state_file = {"state_file": "policy_statistics.safetensors"}
        steps = [{"registry_name": n, "config": c} | (state_file if "normal" in n else {}) for n, c in steps.items()]
        _write(folder / file, {"steps": steps})
    _write(folder / "tokenizer/tokenizer.json", json.loads(TOKENIZER.to_str()))

    def actions(observation, task, noise):
        views = [lerobot_view(observation.images[name], side, smol, -1 if old and not smol else 0) for name in cameras]
        state = _normalised(observation.state, stats[0], mode)
        if kind == "pi05":
            ids = _state_prompt(task, np.pad(state, (0, PADDED - state_dim)) if old else state)
        else:
            ids = _ids("<bos>" * (not smol) + task + "\n" * (not task.endswith("\n")))
        found = model(torch.stack(views), ids, torch.tensor(state).float(), torch.tensor(noise), STEPS)
        found = _plain(found[:, :action_dim].numpy(), stats[1], mode)
        if relative:
            found[:, :-1] += observation.state[: action_dim - 1]
        return found

    options = ["--ckpt", str(folder), *["--lerobot-version", version] * old]
    return Saved(folder, options, cameras, *stats, actions)


def openpi(folder, config, *, cameras, action_dim, horizon, deltas=0, state_in_prompt=None):
    """The other arguments say what openpi's training config `config` does."""
    from openpi_client.image_tools import resize_with_pad

    folder.mkdir(parents=True, exist_ok=True)
    pi05 = config.startswith("pi05")
    model, stats = Network("pi05" if pi05 else "pi0", 224), (_statistics(8, 1), _statistics(action_dim, 2))
    save_file(_older_keys(model.tensors()), folder / "model.safetensors")
    _write(folder / "config.json", {"action_dim": PADDED, "action_horizon": horizon, "paligemma_variant": "gemma_2b"})
    padded = [{kind: np.pad(row, (0, PADDED - len(row))).tolist() for kind, row in rows.items()} for rows in stats]
    _write(
        folder / "assets/lab/robot/norm_stats.json",
        {"norm_stats": dict(zip(("state", "actions"), padded, strict=True))},
    )
    _write(folder / "tokenizer/tokenizer.json", json.loads(TOKENIZER.to_str()))

    def actions(observation, task, noise):
        views = np.stack([resize_with_pad(observation.images[name], 224, 224) for name in cameras])
        mode = "QUANTILES" if pi05 else "MEAN_STD"
        state = _normalised(observation.state, stats[0], mode)
        as_text = pi05 if state_in_prompt is None else state_in_prompt
        ids = _state_prompt(task, state) if as_text else _ids("<bos>" + _tidy(task)) + _ids("\n")
        views = torch.from_numpy(views).permute(0, 3, 1, 2) / 255 * 2 - 1
        found = model(views, ids, torch.tensor(state).float(), torch.tensor(noise), 10)
        found = _plain(found[:, :action_dim].numpy(), stats[1], mode)
        found[:, :deltas] += observation.state[:deltas]
        return found

    options = ["--ckpt", str(folder), "--openpi-config", config, "--tokenizer", str(folder / "tokenizer")]
    return Saved(folder, options, cameras, *stats, actions)


def errors_against_cases(bundle, folder):
    """For each case that a reference left in `folder`, the worst action's error in units of the normalisation's scale.

    A case whose text the reference cut short must be refused, and has no entry.
    """
    scale, cases = np.array(Bundle.open(bundle).manifest.spec.action_stats.scale), np.load(folder / "cases.npz")
    cameras, errors = {key.rpartition(".")[2]: cases[key] for key in cases if key.startswith("observation.")}, []
    with Policy.load(bundle) as policy:
        for index, task in enumerate(map(str, cases["task"])):
            seen = Observation(
                images={name: views[index] for name, views in cameras.items()}, state=cases["state"][index]
            )
            if "input_ids" in cases and cases["input_ids"][index, -1] >= 0:
                with pytest.raises(TwoamError, match="too long"):
                    policy.predict(seen, task)
                continue
            actions = policy.predict(seen, task, cases["noise"][index]).actions
            errors.append((np.abs(actions - cases["actions"][index]) / scale).max())
    print(f"{folder.name}: {', '.join(f'{error:.1e}' for error in errors)}")
    return errors


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def _older_keys(tensors):
    """As under transformers 4: a level more in the vision tower, and the token table only as the tied head."""
    table = "paligemma.model.language_model.embed_tokens"
    renamed = (key.replace("vision_tower.", "vision_tower.vision_model.") for key in tensors)
    return {
        key.replace(table, "paligemma.lm_head"): value for key, value in zip(renamed, tensors.values(), strict=True)
    }


def _statistics(width, seed):
    random = np.random.default_rng(seed)
    mean, std = random.uniform(-0.3, 0.3, width), random.uniform(0.05, 0.2, width)
    spreads = {"mean": 0, "min": -3, "q01": -2, "q10": -1, "q90": 1.5, "q99": 2.5, "max": 3.5}
    return {
        kind: np.float32(row) for kind, row in ({k: mean + n * std for k, n in spreads.items()} | {"std": std}).items()
    }


def _normalised(values, stats, mode):
    if mode in _ENDS:
        low, high = (stats[kind] for kind in _ENDS[mode])
        return 2 * (values - low) / (high - low) - 1
    return (values - stats["mean"]) / stats["std"] if mode == "MEAN_STD" else values


def _plain(normalised, stats, mode):
    if mode in _ENDS:
        low, high = (stats[kind] for kind in _ENDS[mode])
        return (normalised + 1) / 2 * (high - low) + low
    return normalised * stats["std"] + stats["mean"] if mode == "MEAN_STD" else normalised


def _ids(text):
    return TOKENIZER.encode(text).ids


def _tidy(task):
    return task.strip().replace("_", " ").replace("\n", " ")


def _state_prompt(task, state):
    bins = np.floor((state + 1) * 128).clip(-1, 255).astype(int)
    return _ids(f"<bos>Task: {_tidy(task)}, State: {' '.join(map(str, bins))};\nAction: ")


def lerobot_view(image, side, to_corner, fill):
    ratio = max(image.shape[:2]) / side
    height, width = (int(length / ratio) for length in image.shape[:2])
    view = F.interpolate(torch.from_numpy(image).permute(2, 0, 1)[None] / 255, (height, width), mode="bilinear")[0]
    left, top = (side - width, side - height) if to_corner else ((side - width) // 2, (side - height) // 2)
    return F.pad(view, (left, side - width - left, top, side - height - top), value=fill) * 2 - 1
