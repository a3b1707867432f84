"""π0, π0.5 and SmolVLA from their files to their actions, against transformers' own layers. See `support.vla`."""

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import vla
from twoam import Command, Observation, TwoamError
from twoam.embodiment import load
from twoam_export.cli import main
from twoam_model.families.pi.openpi import CONFIGS
from twoam_model.sources import open_checkpoint
from twoam_runtime import Policy

TASKS = ("pick up the bowl", " Put the red_cube in\ndrawer 2\n")
SLOTS = ("camera1", "camera2", "camera3")
LIBERO = {"cameras": ("image", "wrist_image"), "action_dim": 7}
DROID = {"cameras": ("exterior_image_1_left", "wrist_image_left"), "action_dim": 8}
MARKED = [vla.TOKENIZER.token_to_id(token) for token in vla.MARKERS[1:]]


def policy_of(saved, *options):
    out = saved.folder.parent / "model.twoam"
    assert main([*saved.options, *options, "--engine=torch", "--device=cpu", "--samples=1", f"--out={out}"]) == 0
    return Policy.load(out)


def check(saved, policy, tasks=TASKS):
    for seed, task in enumerate(tasks):
        chunk = policy.predict(seen := saved.observation(seed), task)
        np.testing.assert_allclose(chunk.actions, saved.actions(seen, task, chunk.noise), atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("pi05", {"cameras": ("top", "left", "right"), "state_dim": 14, "action_dim": 14}),
        ("pi05", {"version": "0.4", "mode": "MIN_MAX"}),
        ("pi0", {"slots": SLOTS, "relative": True, "mode": "QUANTILE10"}),
        ("pi0", {"version": "0.4", "cameras": ("front",), "mode": "IDENTITY", "state_dim": 9}),
        ("smolvla", {"slots": SLOTS, "network": {"layers": 4, "expert_layers": 4, "cross": (1, 3)}}),
        ("smolvla", {"attention_mode": "self_attn", "network": {"cross": ()}}),
        ("smolvla", {"self_attn_every_n_layers": -1, "network": {"layers": 4, "cross": (0, 1)}}),
        ("smolvla", {"add_image_special_tokens": True, "network": {"markers": MARKED}}),
    ],
)
def test_lerobot_folders(tmp_path, kind, changes):
    saved = vla.lerobot(tmp_path / "policy", kind, **changes)
    with policy_of(saved) as policy:
        assert (policy.contract.cameras, policy.contract.executed) == (saved.cameras, 4)
        assert not policy.contract.drives_robots
        check(saved, policy)


OPENPI = {
    "pi05_libero": LIBERO | {"horizon": 10, "state_in_prompt": False},
    "pi0_libero": LIBERO | {"horizon": 50, "deltas": 6},
    "pi05_full_droid_finetune": DROID | {"horizon": 16, "deltas": 7},
    "pi0_droid": DROID | {"horizon": 10},
    "pi05_droid": DROID | {"horizon": 15},
    "pi05_droid_finetune": DROID | {"horizon": 16},
    "pi05_droid_jointpos_polaris": DROID | {"horizon": 15, "deltas": 7},
    "pi0_droid_jointpos_polaris": DROID | {"horizon": 10, "deltas": 7},
    "pi0_droid_jointpos_100k_polaris": DROID | {"horizon": 10, "deltas": 7},
    "paligemma_diffusion_droid": DROID | {"horizon": 10},
}
"""From openpi's training/config.py and training/misc at 15a9616."""


@pytest.mark.parametrize(
    "name", [name if index < 3 else pytest.param(name, marks=pytest.mark.slow) for index, name in enumerate(OPENPI)]
)
def test_openpi_configs(tmp_path, name):
    assert OPENPI.keys() == CONFIGS.keys()
    saved = vla.openpi(tmp_path / "policy", name, **OPENPI[name])
    with policy_of(saved) as policy:
        assert policy.contract.executed == (5 if "libero" in name else 8)
        check(saved, policy, TASKS[1:])


def test_a_labs_own_openpi_config(tmp_path):
    saved = vla.openpi(tmp_path / "policy", "pi05_droid", cameras=("top",), action_dim=5, horizon=4, deltas=2)
    lines = ['base = "pi05_droid"', 'cameras = ["top"]', "action_dim = 5", "action_horizon = 4", "executed = 2"]
    (tmp_path / "mine.toml").write_text("\r\n".join([*lines, "delta_columns = [0, 1]"]), encoding="utf-8-sig")
    with policy_of(saved, "--openpi-config", str(tmp_path / "mine.toml")) as policy:
        check(saved, policy, TASKS[:1])


def test_an_embodiment_names_the_cameras_keeps_the_models_order_and_words_the_hints(tmp_path):
    saved = vla.lerobot(tmp_path / "policy", "pi0", cameras=("hand", "top"), slots=SLOTS)
    (tmp_path / "arm.toml").write_text(
        'base = "so101"\naliases = { top = "front", hand = "wrist" }\n[hints]\ngrasp = "grasp it at {x} {y}"'
    )
    with policy_of(saved, "--embodiment", str(tmp_path / "arm.toml")) as policy:
        assert policy.contract.cameras == ("front", "wrist") and policy.contract.drives_robots
        assert (policy.contract.rate_hz, policy.contract.takes_hints) == (30, True)
        check(saved, policy)
        own = saved.observation()
        seen = Observation(images={"front": own.images["top"], "wrist": own.images["hand"]}, state=own.state)
        chunk = policy.predict(seen, Command("lift", grasp=(412, 655)))
        np.testing.assert_allclose(
            chunk.actions, saved.actions(own, "lift grasp it at 412 655", chunk.noise), atol=3e-5
        )
        with pytest.raises(TwoamError, match="too long: 53 tokens, and this model takes 48"):
            policy.predict(seen, Command(" ".join(["lift"] * 38), grasp=(412, 655)))


def test_the_file_that_a_camera_error_shows_does_fit(tmp_path):
    saved = vla.lerobot(tmp_path, "smolvla", cameras=("up", "side"))
    with pytest.raises(TwoamError, match="no camera called up or side") as error:
        open_checkpoint(str(tmp_path), embodiment=load("so101"))
    (tmp_path / "arm.toml").write_text(str(error.value).partition("\n")[2].replace("NAME", "so101"))
    assert open_checkpoint(str(tmp_path), embodiment=load(tmp_path / "arm.toml")).spec.views == saved.cameras


@pytest.mark.parametrize("name", ["tiny-pi05", "tiny-pi0", "tiny-smolvla"])
def test_random_workloads_take_any_robot_and_twoams_own_camera_names(name):
    views = {"agent_view": 1, "wrist_view": 2}
    plain = open_checkpoint(f"random:{name}").spec.contract
    assert (plain.select(views), plain.state_dim, plain.horizon) == ({"image": 1, "wrist_image": 2}, 8, 50)
    for robot in map(load, ("libero", "droid", "so101")):
        contract = open_checkpoint(f"random:{name}", embodiment=robot).spec.contract
        assert (contract.action, contract.weights) == (robot.action, "random")
        assert list(contract.select(views).values()) == [1, 2]


def test_a_model_trained_in_bf16_keeps_its_rounded_rotary_frequencies(tmp_path):
    vla.lerobot(tmp_path, "pi05", dtype="bfloat16")
    cos, sin = open_checkpoint(str(tmp_path)).model().rotary[:, 200]
    angles = 200 * torch.tensor([1, 0.10009765625, 0.010009765625, 0.00099945068359375])
    torch.testing.assert_close(torch.stack([cos, sin]), torch.stack([angles.cos(), angles.sin()]))


def test_a_runs_folder_and_a_repository_give_the_last_policy(tmp_path, monkeypatch):
    vla.lerobot(tmp_path / "checkpoints/020000/pretrained_model", "smolvla", chunk_size=7)
    vla.lerobot(tmp_path / "checkpoints/010000/pretrained_model", "smolvla", chunk_size=5)
    with pytest.raises(TwoamError, match="holds 2 checkpoints, so name one"):
        open_checkpoint(str(tmp_path))
    (tmp_path / "checkpoints/last").symlink_to("020000")
    assert open_checkpoint(str(tmp_path)).spec.contract.horizon == 7

    def download(repository, revision, allow_patterns):
        from huggingface_hub.utils import filter_repo_objects

        source, cache = tmp_path / "checkpoints/010000/pretrained_model", tmp_path / "cache"
        files = [path.relative_to(source).as_posix() for path in source.rglob("*.*")]
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            (cache / name).symlink_to(source / name)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert open_checkpoint("lab/smolvla-cups").spec.contract.horizon == 5


def test_a_sentencepiece_model_merges_by_score_and_falls_back_to_bytes(tmp_path):
    from tokenizers import Tokenizer
    from transformers.convert_slow_tokenizer import import_protobuf

    from twoam_model import tokenizer

    model = import_protobuf().ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = 2, True
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    kinds = {"<unk>": 2, "<bos>": 3, "<loc01>": 4, "<0xC3>": 6, "<0xA9>": 6}
    for rank, piece in enumerate([*kinds, "up", "▁c", "cu", "▁", "c", "u", "p"]):
        model.pieces.add(piece=piece, type=kinds.get(piece, 1), score=-rank)
    (tmp_path / "words.model").write_bytes(model.SerializeToString())
    found = Tokenizer.from_str(tokenizer.read(str(tmp_path / "words.model"), "")).encode("cup cé<loc01>").tokens
    assert found == ["c", "up", "▁c", "<0xC3>", "<0xA9>", "<loc01>"]


def tensors(file, change):
    def edit(saved):
        save_file(change(load_file(saved.folder / file)), saved.folder / "new")
        (saved.folder / "new").replace(saved.folder / file)

    return edit


def config(**changes):
    return lambda saved: saved.edit("config.json", lambda content: content.update(changes))


def steps(change):
    return lambda saved: saved.edit("policy_preprocessor.json", lambda content: change(content["steps"]))


def remove(name):
    return lambda saved: (saved.folder / name).unlink()


def options(*more):
    return lambda saved: saved.options.extend(more)


def nothing(saved):
    saved.options[2:] = []


STATISTICS, WEIGHTS = "policy_statistics.safetensors", "model.safetensors"
MISTAKES = [
    ("pi05", tensors(STATISTICS, lambda _: {}), "no statistics observation.state.q01"),
    ("smolvla", tensors(STATISTICS, lambda t: {f"so100.buffer.{k}": v for k, v in t.items()}), "only so100.buffer."),
    ("pi05", tensors(STATISTICS, lambda t: t | {"action.q99": t["action.q99"] / 0}), "must be finite"),
    ("pi05", tensors(WEIGHTS, lambda t: t | {"model.lora_A.weight": torch.ones(2)}), "does not know: lora_A.weight"),
    ("pi0", tensors(WEIGHTS, lambda t: {k: v for k, v in t.items() if "state_" not in k}), "lacks the tensor state_"),
    ("pi05", config(use_relative_actions=None), "--lerobot-version 0.4 or 0.5"),
    ("pi05", options("--lerobot-version", "old"), "must be like 0.4"),
    ("pi05", config(use_visual_memory=True), "sees one moment only"),
    ("pi05", config(use_peft=True), "merge_and_unload"),
    ("pi05", config(type="pi0_fast"), "`pi0_fast` policy"),
    ("pi05", config(image_resolution=[56, 56]), "has shape [9, 32], not [16, 32]"),
    ("pi05", config(chunk_size="ten"), "$.chunk_size"),
    ("pi05", config(n_action_steps=9), "9 actions cannot be executed of a chunk of 6"),
    ("pi05", remove("config.json"), "--openpi-config pi0_libero"),
    ("pi05", remove("policy_preprocessor.json"), "migrate_policy_normalization"),
    ("pi05", remove("tokenizer/tokenizer.json"), "paligemma_tokenizer.model"),
    ("pi05", remove(WEIGHTS), "lacks the model.safetensors"),
    ("pi0", steps(lambda s: s.append({"registry_name": "image_crop_resize_processor"})), "image_crop_resize_processor"),
    ("pi0", steps(lambda s: s[1]["config"].update(enabled=True)), "only one of its two processors"),
    ("pi0", steps(lambda s: s[2]["config"]["norm_map"].update(VISUAL="MEAN_STD")), "normalises its images"),
    ("pi0", options("--embodiment", "libero"), "state has 6 numbers, and the embodiment's has 8"),
    ("pi0", options("--conventions", "raw"), "--conventions cannot be used"),
    ("smolvla", config(adapt_to_pi_aloha=True), "adapt_to_pi_aloha"),
    ("smolvla", remove("backbone/config.json"), "--backbone"),
    ("openpi", nothing, "pass the config that it was trained with"),
    ("openpi", options("--openpi-config", "pi05_driod"), "Did you mean `pi05_droid`"),
    ("openpi", options("--openpi-config", "pi0_droid"), "holds the weights of π0.5"),
    ("openpi", options("--openpi-config", "pi05_libero"), "action_horizon of 15"),
    ("openpi", options("--openpi-config", "pi0_fast_droid"), "openpi://"),
    ("openpi", options("--openpi-config", "pi05_droid_jointpos_polaris", "--embodiment", "droid"), "are positions"),
    ("openpi", config(paligemma_variant="gemma_2b_lora"), "drops LoRA"),
    ("openpi", remove("assets/lab/robot/norm_stats.json"), "Copy the `assets` folder"),
]


@pytest.mark.parametrize(("kind", "mistake", "message"), MISTAKES, ids=[message for *_, message in MISTAKES])
def test_what_is_missing_or_not_understood_is_named(tmp_path, capsys, kind, mistake, message):
    folder = tmp_path / "policy"
    saved = vla.openpi(folder, "pi05_droid", **OPENPI["pi05_droid"]) if kind == "openpi" else vla.lerobot(folder, kind)
    mistake(saved)
    assert main([*saved.options, "--out", str(tmp_path / "model.twoam")]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "model.twoam").exists()


ONES = {"backbone.weight": torch.ones(2)}
FOREIGN = {
    "convert_jax_model_to_pytorch.py": {"params/_METADATA": {}, "assets/droid/norm_stats.json": {}},
    "GR00T": {"config.json": {"model_type": "Gr00tN1d7"}, "model-00001-of-00002.safetensors": ONES},
    "DeepSpeed": {"global_step9/mp_rank_00_model_states.pt": {"ds_version": "0.16"}},
    "Lightning": {"last.pt": {"pytorch-lightning_version": "2.5", "state_dict": ONES}},
    "a bare state dict": {"model.safetensors": ONES},
    "PEFT adapter": {"adapter_config.json": {}, "adapter_model.safetensors": ONES},
    "`act` policy": {"config.json": {"type": "act", "input_features": {}}, "model.safetensors": ONES},
    "`openvla` model": {"config.json": {"model_type": "openvla"}},
}


@pytest.mark.parametrize("message", FOREIGN)
def test_an_unsupported_format_is_named(tmp_path, message):
    for name, content in FOREIGN[message].items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write = {".pt": torch.save, ".safetensors": save_file}.get(path.suffix)
        write(content, path) if write else path.write_bytes(msgspec.json.encode(content))
    with pytest.raises(TwoamError, match=message):
        open_checkpoint(str(tmp_path))
