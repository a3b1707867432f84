"""A small Qwen3-VL made and run by transformers: the oracle for twoam's backbone."""

import json

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from twoam_model.synthetic import small_tokenizer

MEAN, STD = [0.48, 0.46, 0.41], [0.27, 0.26, 0.28]


def publish(folder, layers=4):
    """Save a random model as the hub lays one out, and return it."""
    tokenizer = small_tokenizer()
    ids = Tokenizer.from_str(tokenizer).get_vocab()
    vision = {"depth": 3, "hidden_size": 48, "num_heads": 3, "intermediate_size": 80, "out_hidden_size": 96}
    vision |= {"num_position_embeddings": 49, "deepstack_visual_indexes": [0, 2], "patch_size": 16}
    text = {"num_hidden_layers": layers, "hidden_size": 96, "intermediate_size": 160, "vocab_size": len(ids)}
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [8, 5, 3]}}
    config = Qwen3VLConfig(vision_config=vision, text_config=text, image_token_id=ids["<|image_pad|>"])
    torch.manual_seed(0)
    model = Qwen3VLForConditionalGeneration(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():  # Its own initialisation leaves every bias 0 and every norm 1.
        weight.normal_(float(weight.ndim == 1 and name.endswith("weight")), 0.3 if weight.ndim == 1 else 0.06)
    model.save_pretrained(folder, max_shard_size="1MB")
    (folder / "tokenizer.json").write_text(tokenizer)
    processor = {"image_mean": MEAN, "image_std": STD, "size": {"shortest_edge": 64 * 64}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


def hidden_states(model, views, ids, version=4):
    """Each layer's output as transformers 4.57 reported it: after DeepStack, and before the final norm.

    With `version` 5 it is what the installed transformers reports.
    """
    _, height, width, _ = views.shape
    patches = [
        np.repeat(view[y : y + 16, x : x + 16].transpose(2, 0, 1)[:, None], 2, axis=1).ravel()
        for view in (views / 255 - MEAN) / STD
        for top in range(0, height, 32)
        for left in range(0, width, 32)
        for y in (top, top + 16)
        for x in (left, left + 16)
    ]
    text, seen, ids = model.model.language_model, [], torch.tensor([list(ids)])
    hooks = [
        reader.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].clone()))
        for reader in [*text.layers[1:], text.norm]
    ]
    output = model.model(
        output_hidden_states=True,
        input_ids=ids,
        mm_token_type_ids=(ids == model.config.image_token_id).int(),
        pixel_values=torch.tensor(np.array(patches), dtype=torch.float32),
        image_grid_thw=torch.tensor([[1, height // 16, width // 16]] * len(views)),
    )
    for hook in hooks:
        hook.remove()
    return seen if version == 4 else list(output.hidden_states[1:])
