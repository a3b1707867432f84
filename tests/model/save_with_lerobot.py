"""Run by the real LeRobot's Python: saves policies as its trainer would, and what it answers to a few requests.

usage: save_with_lerobot.py JOBS.json, which maps each folder to write to the arguments of `save`.
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from transformers import AutoConfig, AutoProcessor, PreTrainedTokenizerFast

SMOLVLM = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
TASKS = ["pick up the black bowl and place it on the plate", " Put the red_cube in\ndrawer 2. ", "lift it\n"]
FRAMES = [(120, 160), (256, 256), (200, 90)]


def shrink_pi(kind, vocabulary):
    """LeRobot has π0's sizes in its code."""
    code = importlib.import_module(f"lerobot.policies.{kind}.modeling_{kind}")
    stock = importlib.import_module("lerobot.policies.pi_gemma")

    def paligemma(config):
        config.text_config.vocab_size = vocabulary
        vision = config.vision_config
        vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers, vision.projection_dim = 32, 48, 2, 64
        return stock.PaliGemmaForConditionalGenerationWithPiGemma(config=config)

    def expert(config):
        config.vocab_size = vocabulary
        return stock.PiGemmaForCausalLM(config=config)

    code.PaliGemmaForConditionalGenerationWithPiGemma, code.PiGemmaForCausalLM = paligemma, expert
    code.get_gemma_config = lambda variant: code.GemmaConfig(64 if variant == "gemma_2b" else 48, 3, 80, 8, 1, 16)


def small_smolvlm(folder):
    """SmolVLM2's own tokenizer, with narrower towers."""
    config = AutoConfig.from_pretrained(SMOLVLM)
    text, vision = config.text_config, config.vision_config
    text.hidden_size, text.intermediate_size, text.num_hidden_layers = 64, 96, 6
    text.num_attention_heads, text.num_key_value_heads, text.head_dim = 4, 2, 16
    vision.hidden_size, vision.intermediate_size, vision.num_hidden_layers, vision.num_attention_heads = 32, 48, 2, 4
    config.dtype = text.dtype = vision.dtype = torch.float32
    config.save_pretrained(folder)
    AutoProcessor.from_pretrained(SMOLVLM).save_pretrained(folder)
    return str(folder)


def statistics(mean, std):
    spreads = {"mean": 0, "min": -3, "q01": -2, "q10": -1, "q90": 1.5, "q99": 2.5, "max": 3.5}
    mean, std = torch.tensor(mean), torch.tensor(std)
    return {"std": std} | {name: mean + spread * std for name, spread in spreads.items()}


def save(folder, kind, cameras, state, action, mode, tokenizer, slots=None, pretrained=False, **changes):
    """`state` and `action` are a mean and a standard deviation each. `cameras` are renamed to the first `slots`."""
    torch.manual_seed(0)
    keys = [f"observation.images.{name}" for name in cameras]
    slots = [f"observation.images.{name}" for name in slots or cameras]
    if kind != "smolvla":
        words = PreTrainedTokenizerFast(tokenizer_file=tokenizer, pad_token="<pad>")
        words.save_pretrained(folder / "words")
        shrink_pi(kind, len(words))
        changes["text_tokenizer_name"] = str(folder / "words")
    else:
        changes["vlm_model_name"] = SMOLVLM if pretrained else small_smolvlm(folder / "backbone")
        changes["load_vlm_weights"] = pretrained
    if "dtype" in changes:
        changes["dtype"] = getattr(torch, changes["dtype"])
    config = make_policy_config(
        kind,
        device="cpu",
        input_features={"observation.state": PolicyFeature(FeatureType.STATE, (len(state[0]),))}
        | {key: PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for key in slots},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (len(action[0]),))},
        normalization_mapping={"VISUAL": NormalizationMode.IDENTITY}
        | dict.fromkeys(["STATE", "ACTION"], NormalizationMode(mode)),
        **changes,
    )
    policy = get_policy_class(kind)(config).eval().requires_grad_(False)
    for weight in () if pretrained else policy.parameters():  # LeRobot's own start would leave many layers idle.
        noise = torch.randn(weight.shape) * (0.2 if weight.ndim == 1 else weight[0].numel() ** -0.5)
        weight.copy_(noise + weight if weight.ndim == 1 else noise)
    stats = {"observation.state": statistics(*state), "action": statistics(*action)}
    stats |= {key: {"mean": torch.full((3, 1, 1), 0.5), "std": torch.ones(3, 1, 1)} for key in slots[: len(keys)]}
    before, after = make_pre_post_processors(config, dataset_stats=stats)
    before.steps[0].rename_map = {key: slot for key, slot in zip(keys, slots, strict=False) if key != slot}
    for part in (policy, before, after):
        part.save_pretrained(folder)

    policy.float()  # Rounding is not what is compared. What bf16 did to the weights and rotary frequencies stays.
    random, answers = np.random.default_rng(0), {"task": TASKS}
    for task in TASKS:
        case = {key: random.integers(0, 256, (*size, 3), np.uint8) for key, size in zip(keys, FRAMES, strict=False)}
        batch = {key: torch.from_numpy(image).permute(2, 0, 1) / 255 for key, image in case.items()}
        case["state"] = np.float32(random.normal(*state))
        case["noise"] = random.standard_normal((config.chunk_size, config.max_action_dim), np.float32)
        batch = before(batch | {"observation.state": torch.from_numpy(case["state"]), "task": task})
        case["actions"] = after(policy.predict_action_chunk(batch, noise=torch.from_numpy(case["noise"])[None]))[0]
        for key, value in case.items():
            answers.setdefault(key, []).append(np.asarray(value))
    np.savez(folder / "cases.npz", **answers)


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        save(Path(name), **job)
