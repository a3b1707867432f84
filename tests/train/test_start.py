"""Every way that a run can start."""

from pathlib import Path

import numpy as np
import pytest
import torch

from support.qwen import publish
from support.starvla import write_run
from twoam import Command
from twoam.embodiment import Embodiment
from twoam.spec import Stats
from twoam_model.checkpoint import Checkpoint
from twoam_model.families.qwen_flow.model import Inputs
from twoam_model.families.qwen_flow.qwen import Qwen
from twoam_model.sources import open_checkpoint
from twoam_model.synthetic import small_tokenizer
from twoam_train.config import ModelSettings, load_config
from twoam_train.start import Start
from twoam_train.statistics import inherit, measure
from twoam_train.tuning import choose_trained, merge_lora

STARVLA = Path(__file__).parents[3] / "shared/data/starvla"
SMALL_EXPERT = "model.sizes={expert={blocks=2,width=32,heads=2,output_width=32,decoder_width=32,state_width=32}}"


def changed_parts(before, after):
    """The parts of the model, such as `vision.blocks`, in which some tensor differs."""
    differing = (name for name, old in before.items() if not torch.equal(old.float(), after[name]))
    return {".".join(name.split(".")[:2]) for name in differing}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """A tiny Qwen3-VL, saved in bf16 by transformers."""
    from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

    folder = tmp_path_factory.mktemp("qwen")
    sizes = {"hidden_size": 32, "intermediate_size": 32}
    vision = sizes | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
    text = sizes | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2]}
    config = Qwen3VLConfig(
        vision_config=vision | {"deepstack_visual_indexes": [0]},
        text_config=text | {"vocab_size": 512, "rope_parameters": rope},
    )
    Qwen3VLForConditionalGeneration(config).bfloat16().save_pretrained(folder)
    (folder / "tokenizer.json").write_text(small_tokenizer(), encoding="utf-8")
    pixels = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5], "min_pixels": 1024}'
    (folder / "preprocessor_config.json").write_text(pixels)
    return folder


@pytest.mark.parametrize("bf16", ["true", "false"])
@pytest.mark.parametrize("tune", ["frozen", "lora", "full"])
def test_a_qwen_backbone_is_frozen_adapted_or_trained(train, qwen, tmp_path, tune, bf16):
    settings = (f"model.backbone={qwen}", SMALL_EXPERT, f"model.tune={tune}", "model.lora_rank=2", f"train.bf16={bf16}")
    assert train(tmp_path, *settings) == 0
    trained = Checkpoint.load(tmp_path / "model.pt")
    published = Qwen.open(str(qwen)).pretrained(trained.config)
    adapted = {"vision.blocks", "vision.merger", "vision.deepstack", "language.layers"}
    everything = adapted | {"vision.patch_embedding", "vision.positions", "language.embedding"}
    assert changed_parts(published, trained.weights) == {"frozen": set(), "lora": adapted, "full": everything}[tune]
    name = "language.layers.0.qkv.weight"
    rank = torch.linalg.matrix_rank(trained.weights[name] - published[name], atol=1e-6)
    assert rank == {"frozen": 0, "lora": 2, "full": 32}[tune]


def test_merging_lora_keeps_the_function():
    checkpoint = open_checkpoint("random:tiny")
    inputs = Inputs(torch.randint(255, (1, 2, 64, 64, 3)), torch.arange(5)[None], torch.tensor([5]), torch.ones(1, 10))
    model, noise = checkpoint.model(), torch.randn(1, 16, 7)
    before = model.predict(inputs, noise)
    choose_trained(model, ModelSettings(tune="lora", lora_rank=2))
    assert torch.equal(model.predict(inputs, noise), before)
    for name, weight in model.named_parameters():
        if name.endswith("lora_up"):
            torch.nn.init.normal_(weight, std=0.5)
    merge_lora(merged := model.state_dict())
    plain = Checkpoint(checkpoint.config, checkpoint.spec, checkpoint.tokenizer, merged).model()
    torch.testing.assert_close(plain.predict(inputs, noise), model.predict(inputs, noise), atol=1e-4, rtol=0)
    assert (plain.predict(inputs, noise) - before).abs().max() > 0.01


@pytest.mark.skipif(not STARVLA.exists(), reason="needs ../shared/data/starvla")
@pytest.mark.parametrize("framework", ["gr00t", "pi", "pi-v3"])
def test_a_starvla_checkpoint_learns_hints_state_and_absolute_actions(train, tmp_path, framework):
    file, backbone = STARVLA / framework / "checkpoints/steps_1_pytorch_model.pt", STARVLA / framework / "backbone"
    origin = (f"model.start={file}", f"model.backbone={backbone}", "model.conventions=libero", "model.sizes={}")
    assert train(tmp_path, *origin, "contract.horizon=20", "train.steps=1", "train.batch=2", "train.lr=1e-4") == 0
    trained, imported = Checkpoint.load(tmp_path / "model.pt"), open_checkpoint(str(file), "libero", str(backbone))
    contract = trained.spec.contract
    assert (contract.embodiment, contract.horizon) == (Embodiment(), 20)
    assert not trained.spec.mirror_images
    assert trained.prompt.encode(Command(grasp=(1, 2)), np.zeros(10))
    assert trained.spec.prompt.state_as_text == (framework == "pi-v3") == (trained.config.expert.state_dim is None)
    for name, old in imported.weights.items():
        assert (trained.weights[name][: len(old)] - old).abs().max() < 2e-4, name


def test_a_starvla_run_with_state_and_transformers_5_trains_on_the_same_features(train, tmp_path):
    backbone = tmp_path / "qwen", publish(tmp_path / "qwen")
    write_run(tmp_path / "run", backbone, "QwenGR00T", include_state=True)
    origin = (f"model.start={tmp_path}/run", "model.conventions=libero", "model.starvla.transformers=5")
    assert train(tmp_path / "out", *origin, "model.sizes={}", "train.steps=1", "train.batch=2") == 0
    trained = Checkpoint.load(tmp_path / "out" / "model.pt")
    assert trained.config.language.outputs == "normed" and "language.norm.weight" in trained.weights
    assert trained.spec.contract.state == Embodiment().state


def test_continuing_keeps_the_weights_and_their_normalisation(train, tmp_path):
    assert train(tmp_path / "first", "contract.weights=starter") == 0
    start = f"model.start={tmp_path}/first/model.pt"
    assert (
        train(tmp_path / "second", start, "train.seed=1", 'model.freeze=["vision.*", "language.*", "expert.b*"]') == 0
    )
    first, second = (Checkpoint.load(tmp_path / run / "model.pt") for run in ("first", "second"))
    assert second.spec == first.spec and second.spec.contract.weights == "starter"
    changed = changed_parts(first.weights, second.weights)
    assert "expert.decoder" in changed and all(part.startswith("expert.") for part in changed)
    assert "expert.blocks" not in changed


def test_constant_dimensions_get_a_floor_and_a_scale_that_no_longer_fits_is_replaced():
    state = np.tile([0.4, 0, 0.2, 1, 0, 0, 0, 0], (5, 1))
    constant = measure(state, np.repeat(state[:, None], 3, axis=1), Embodiment())
    assert min(constant.state.scale) == 0.01 and min(constant.actions.scale) == 0.002
    old, new = Stats((0, 0, 0), (1, 0.02, 1)), Stats((0.5, 0, 9), (2, 0.5, 1))
    assert inherit(old, new) == Stats((0, 0, 9), (1, 0.5, 1))


def test_a_model_from_scratch_takes_its_tokenizer_and_initial_weights_from_functions(train, tmp_path, monkeypatch):
    (tmp_path / "my_recipe.py").write_text(
        "from twoam_model.synthetic import small_tokenizer\n"
        "def tokenizer():\n"
        "    return small_tokenizer().replace('bowl', 'dish')\n"
        "def initialise(model, tokenizer):\n"
        "    model.language.embedding.weight[tokenizer.token_to_id('dish')] = 7\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    hooks = ("model.tokenizer=my_recipe:tokenizer", "model.initialise=my_recipe:initialise")
    assert train(tmp_path, *hooks, 'model.freeze=["language.embedding.*"]') == 0
    trained = Checkpoint.load(tmp_path / "model.pt")
    assert (trained.weights["language.embedding.weight"][trained.prompt.encode(Command("dish"))[0]] == 7).all()


def test_the_papers_config_fits_a_qwen_backbone(qwen):
    config = load_config("paper-4b", [f"model.backbone={qwen}"])
    start = Start(config)
    assert (start.contract.image_size, start.contract.horizon, start.contract.max_pinned) == ((256, 256), 16, 8)
    assert load_config("paper-4b").model.backbone == "Qwen/Qwen3-VL-4B-Instruct"
