"""The files that StarVLA's trainer has left over the years, and what is concluded from them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from support import qwen
from support.starvla import edit, write_run
from twoam import TwoamError, hub
from twoam_model.families.qwen_flow.qwen import Qwen
from twoam_model.sources import open_checkpoint

HEAD, DIT = "framework.action_model.", "framework.action_model.diffusion_model_cfg."
TRAINER = {"output_dir": "results/run", "datasets.vla_data.include_state": False}
STEP_5 = "checkpoints/steps_5_pytorch_model.pt"


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    return folder, qwen.publish(folder)


def log(run, day, transformers="4.57.0", kind="run"):
    (files := run / "wandb" / "wandb" / f"{kind}-{day}_101500-a1b2c3" / "files").mkdir(parents=True)
    packages = f"sentence-transformers==3.0.1\r\ntransformers=={transformers}\r\ntransformers-stream-generator==0.0.4"
    (files / "requirements.txt").write_text(packages)


def self_attention(run, **answers):
    return open_checkpoint(str(run), "raw", starvla=answers).config.expert.self_attention


def test_a_folder_gives_its_newest_checkpoint_and_says_which(tmp_path, backbone, capsys):
    weights = write_run(tmp_path, backbone, "QwenGR00T")

    def save(name, mark):
        marked = {key: value.clone() for key, value in weights.items()}
        marked["action_model.action_decoder.layer2.bias"].fill_(mark)
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (save_file if name.endswith(".safetensors") else torch.save)(marked, tmp_path / name)

    def mark(name=""):
        return open_checkpoint(str(tmp_path / name), "raw").weights["expert.decoder.down.bias"][0]

    save("checkpoints/steps_40_model.safetensors", 40)
    save("checkpoints/steps_40/pytorch_model/mp_rank_00_model_states.pt", 0)
    assert mark() == 40 and "steps_40_model.safetensors, of the run's 2" in capsys.readouterr().err
    save("final_model/pytorch_model.pt", 41)
    assert mark() == 41 and "final_model/pytorch_model.pt, of the run's 3" in capsys.readouterr().err
    assert (mark("final_model"), mark("checkpoints/steps_40_model.safetensors")) == (41, 40)
    with pytest.raises(TwoamError, match="holds 2 checkpoints"):
        mark("checkpoints")
    save("final_model/model.safetensors", 42)
    save("copied.pt", 43)
    assert (mark("final_model/model.safetensors"), mark("copied.pt")) == (42, 43)


@pytest.mark.parametrize(
    ("folder", "name", "expected"),
    [
        ("qwen3-vl-pi-libero-4in1", "QwenPI", False),
        ("models--StarVLA--Qwen3-VL-PI-LIBERO-4in1/snapshots/0a1b", "QwenPI", False),
        ("Qwen3VL-PI_v3-Bridge-RT_1", "QwenPI_v3", False),
        ("StarVLA-Qwen3vl4b-PIv3-RoboDojo", "QwenPI_v3", True),
        ("Qwen3-VL-PI-LIBERO-4in1-tuned", "QwenPI", True),
        ("Qwen3-VL-PI-LIBERO-4in1/mine", "QwenPI", True),
    ],
)
def test_a_published_run_is_known_by_its_name(tmp_path, backbone, folder, name, expected):
    write_run(run := tmp_path / folder, backbone, name, include_state=False)
    edit(run, {f"{DIT}interleave_self_attention": True})
    (run / STEP_5).rename(tmp_path / "blob")
    (run / STEP_5).symlink_to(tmp_path / "blob")  # As in the hub's cache.
    assert self_attention(run) == expected
    assert self_attention(run, attention="interleaved") and not self_attention(run, attention="cross")


@pytest.mark.parametrize(
    ("changes", "days", "expected", "said"),
    [
        (TRAINER, [], True, "pass --starvla attention=cross"),
        (TRAINER, ["20260520"], False, "no self-attention"),
        (TRAINER, ["20260701", "20260705"], True, None),
        (TRAINER | {f"{DIT}use_canonical_forward": True}, ["20260520"], True, None),
        (TRAINER | {f"{DIT}interleave_self_attention": False}, ["20260701"], False, None),
    ],
)
def test_a_runs_dates_settle_its_attention(tmp_path, backbone, capsys, changes, days, expected, said):
    write_run(tmp_path, backbone, "QwenPI")
    edit(tmp_path, changes)
    for day in days:
        log(tmp_path, day)
    assert self_attention(tmp_path) == expected
    assert said in capsys.readouterr().err if said else "attention" not in capsys.readouterr().err


def test_an_early_trainers_files_settle_its_attention(tmp_path, backbone):
    write_run(tmp_path, backbone, "QwenPI")
    edit(tmp_path, TRAINER)
    (tmp_path / "config.json").write_text("{}")
    assert not self_attention(tmp_path)
    (tmp_path / "config.json").unlink()
    text = (tmp_path / "config.yaml").read_text()
    edit(tmp_path, {}, "config.full.yaml")
    (tmp_path / "config.yaml").write_text(text.replace("action_horizon: 16", "future_action_window_size: 15"))
    assert not self_attention(tmp_path)
    edit(tmp_path, {"version_id": "0.21"}, "config.full.yaml")
    assert self_attention(tmp_path)


def test_an_edit_of_config_yaml_overrules_the_full_config(tmp_path, backbone):
    write_run(tmp_path, backbone, "QwenPI")
    edit(tmp_path, {f"{DIT}interleave_self_attention": True}, "config.full.yaml")
    edit(tmp_path, {f"{DIT}interleave_self_attention": False})
    assert not self_attention(tmp_path)
    (tmp_path / "config.yaml").unlink()
    assert self_attention(tmp_path)


def test_the_logs_name_the_transformers_and_a_disagreement_is_asked_about(tmp_path, backbone, capsys):
    write_run(tmp_path, backbone, "QwenPI")

    def outputs(**answers):
        return open_checkpoint(str(tmp_path), "raw", starvla=answers).config.language.outputs

    assert outputs() == "stream" and "pass --starvla transformers=5" in capsys.readouterr().err
    log(tmp_path, "20260701", "5.3.0", "offline-run")
    assert outputs() == "normed" and "transformers" not in capsys.readouterr().err
    log(tmp_path, "20260601", "4.57.0")
    with pytest.raises(TwoamError, match="attention=interleaved or --starvla attention=cross"):
        outputs()
    with pytest.raises(TwoamError, match="transformers=4 or --starvla transformers=5"):
        outputs(attention="cross")
    assert outputs(attention="cross", transformers=4) == "stream"


def test_without_the_full_config_a_trained_state_encoder_is_not_thrown_away(tmp_path, backbone):
    weights = write_run(tmp_path, backbone, "QwenGR00T")
    edit(tmp_path, {"output_dir": "results/run"})
    with pytest.raises(TwoamError, match=r"state encoder has been trained.*include_state=true"):
        open_checkpoint(str(tmp_path), "libero")
    assert open_checkpoint(str(tmp_path), "libero", starvla={"include_state": True}).config.expert.state_dim == 8
    untouched = torch.nn.Linear(1024, 96).weight.detach().bfloat16()
    torch.save(weights | {"action_model.state_encoder.layer2.weight": untouched}, tmp_path / STEP_5)
    assert open_checkpoint(str(tmp_path), "libero").config.expert.state_dim is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected `object`"),
        ("framework: [", "cannot be read"),
        ("framework: {name: QwenOFT}", "is a QwenOFT run"),
        ("framework: {name: QwenPI, action_model: {num_inference_timesteps: many}}", "num_inference_timesteps"),
        ("datasets: {}", "missing required field `framework`"),
    ],
)
def test_a_bad_config_is_named(tmp_path, backbone, text, message):
    write_run(tmp_path, backbone, "QwenPI")
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(TwoamError, match=message):
        open_checkpoint(str(tmp_path), "raw")


@pytest.mark.parametrize(
    ("base_vlm", "repository"),
    [
        ("./playground/Pretrained_models/Qwen3-VL-2B-Instruct/", "Qwen/Qwen3-VL-2B-Instruct"),
        ("models/Qwen3-VL-4B-Instruct-Action", "StarVLA/Qwen3-VL-4B-Instruct-Action"),
        ("playground/Pretrained_models/nvidia/Cosmos-Reason2-2B", "nvidia/Cosmos-Reason2-2B"),
        ("a-lab/Qwen3-VL-4B-robots", "a-lab/Qwen3-VL-4B-robots"),
        ("/cache/models--a-lab--Qwen3-VL-4B-robots/snapshots/66285a", "a-lab/Qwen3-VL-4B-robots@66285a"),
    ],
)
def test_base_vlm_leads_to_its_publisher(tmp_path, backbone, monkeypatch, base_vlm, repository):
    write_run(tmp_path, backbone, "QwenGR00T")
    edit(tmp_path, {"framework.qwenvl.base_vlm": base_vlm})
    asked = []
    monkeypatch.setattr(hub, "folder", lambda name, _: asked.append(name) or backbone[0])
    open_checkpoint(str(tmp_path / STEP_5), "raw")
    assert asked == [f"hf://{repository}"]


def test_a_private_backbone_is_found_in_the_checkout_or_asked_for(tmp_path, backbone):
    weights = write_run(run := tmp_path / "results" / "Checkpoints" / "run", backbone, "QwenGR00T")
    edit(run, {"framework.qwenvl.base_vlm": "./playground/Qwen3-VL-4B-mine"})
    with pytest.raises(TwoamError, match=r"Qwen3-VL-4B-mine, is not here.*--backbone"):
        open_checkpoint(str(run), "raw")
    shutil.copytree(backbone[0], tmp_path / "playground" / "Qwen3-VL-4B-mine")
    table = "qwen_vl_interface.model.model.language_model.embed_tokens.weight"
    torch.save(weights | {table: torch.cat([weights[table], torch.ones(9, 96)])}, run / STEP_5)
    assert open_checkpoint(str(run), "raw").config.language.vocabulary == len(weights[table]) + 9
    torch.save({key: value for key, value in weights.items() if "k_norm" not in key}, run / STEP_5)
    with pytest.raises(TwoamError, match="the only backbone"):
        open_checkpoint(str(run), "raw")


def test_a_backbone_reads_the_same_as_transformers_4_and_5_save_it(tmp_path, backbone):
    four, five = (shutil.copytree(backbone[0], tmp_path / name) for name in ("4", "5"))
    config = json.loads((four / "config.json").read_text())
    rope = config["text_config"].pop("rope_parameters")
    config["text_config"] |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (four / "config.json").write_text(json.dumps(config))
    pixels = json.loads((five / "preprocessor_config.json").read_text())
    (five / "preprocessor_config.json").unlink()
    (five / "processor_config.json").write_text(json.dumps({"image_processor": pixels, "video_processor": {}}))
    (four / "processor_config.json").write_text(json.dumps({"processor_class": "Qwen3VLProcessor"}))
    old, new = (vars(Qwen.open(str(folder))) | {"name": "", "folder": ""} for folder in (four, five))
    assert old == new and new["pixel_std"] == qwen.STD


@pytest.mark.parametrize("file", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_the_prompt_follows_the_backbones_chat_template(tmp_path, backbone, file):
    write_run(run := tmp_path / "run", backbone, "QwenGR00T")
    folder = shutil.copytree(backbone[0], tmp_path / "thinking")
    template = (
        "<|im_start|>system\nHelp.<|im_end|>\n<|im_start|>user\n{% for part in messages[0].content %}"
        "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}<|im_end|>\n"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"
    )
    (folder / file).write_text(template if file.endswith("jinja") else json.dumps({"chat_template": template}))
    prompt = open_checkpoint(str(run), "raw", str(folder)).spec.prompt
    assert prompt.head == "<|im_start|>system\nHelp.<|im_end|>\n<|im_start|>user\n"
    assert prompt.tail == "<|im_end|>\n<|im_start|>assistant\n<think>\n"
