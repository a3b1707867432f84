import dataclasses

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import qwen
from twoam import TwoamError
from twoam_model.checkpoint import Checkpoint
from twoam_model.families.qwen_flow import synthetic
from twoam_model.families.qwen_flow.config import ExpertConfig, ModelConfig
from twoam_model.families.qwen_flow.model import Inputs
from twoam_model.families.qwen_flow.qwen import Qwen

EXPERT = ExpertConfig(blocks=2, width=32, heads=2, learned_tokens=2)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, qwen.publish(folder)


def pretrained(folder, image_size=(64, 64)):
    backbone = Qwen.open(str(folder))
    config = ModelConfig(vision=backbone.vision, language=backbone.language, expert=EXPERT)
    random = Checkpoint(*synthetic.describe(config, image_size, (64,))).randomized()
    return dataclasses.replace(random, weights=random.weights | backbone.pretrained(config))


@pytest.mark.parametrize("image_size", [(64, 64), (96, 160), (256, 256)])
def test_every_layer_matches_transformers(published, image_size):
    folder, oracle = published
    checkpoint, random = pretrained(folder, image_size), np.random.default_rng(0)
    model = checkpoint.model().requires_grad_(False)
    for length in (1, 9, 33, 64):
        views, ids = random.integers(0, 256, (2, *image_size, 3), dtype=np.uint8), random.integers(0, 256, length)
        expected = qwen.hidden_states(oracle, views, [*checkpoint.prompt.view_ids, *ids])
        padded = torch.tensor(np.pad(ids, (0, 64 - length)))[None]
        for ours, theirs in zip(model.backbone(torch.tensor(views)[None], padded), expected, strict=True):
            torch.testing.assert_close(ours[:, : theirs.shape[1]], theirs, atol=1e-4, rtol=0)


def test_a_missing_backbone_tensor_is_named(tmp_path):
    qwen.publish(tmp_path, layers=2)
    name = "model.language_model.layers.1.self_attn.k_norm.weight"
    for shard in tmp_path.glob("*.safetensors"):
        save_file(
            {key: value.clone() for key, value in load_file(shard).items() if key != name}, shard.with_suffix(".new")
        )
        shard.with_suffix(".new").replace(shard)
    with pytest.raises(TwoamError, match=f"lacks the tensor {name}"):
        pretrained(tmp_path)


def test_the_reference_workload_has_qwen3_vl_4bs_size_and_192_tokens():
    empty = Checkpoint(*synthetic.describe(*synthetic.WORKLOADS["4b"]))
    with torch.device("meta"):
        model = empty.untrained_model()
    ours = sum(weight.numel() for part in (model.vision, model.language) for weight in part.parameters())
    final_norm, second_frame = 2560, 1024 * 3 * 16 * 16
    assert ours + final_norm + second_frame == 4_437_815_808
    assert [model.view_tokens + bucket for bucket in empty.spec.prompt.buckets] == [192]


def test_training_and_inference_are_one_forward_pass():
    """Euler steps through the batched training call, with two flow samples and ragged prompts, give `predict`."""
    model = Checkpoint(*synthetic.describe(*synthetic.WORKLOADS["tiny"])).randomized().model().requires_grad_(False)
    torch.manual_seed(0)
    pixels, ids = torch.randint(256, (2, 2, 64, 64, 3), dtype=torch.uint8), torch.randint(256, (2, 12))
    inputs = Inputs(pixels, ids, torch.tensor([5, 12]), torch.randn(2, 10))
    start, pin = torch.randn(4, 16, 7), (torch.arange(16) < torch.tensor([[0], [3], [0], [8]]))[..., None].float()
    actions = start
    for time in (0.0, 0.5):
        actions = actions + 0.5 * (1 - pin) * model(inputs, actions, torch.full((4,), time), pin)[0]
    for row in range(4):
        one = slice(row // 2, row // 2 + 1)
        alone = Inputs(pixels[one], ids[one, : inputs.lengths[row // 2]], inputs.lengths[one], inputs.state[one])
        torch.testing.assert_close(model.predict(alone, start[row, None], pin[row, None])[0], actions[row])
    torch.testing.assert_close(actions[3, :8], start[3, :8], atol=0, rtol=0)
