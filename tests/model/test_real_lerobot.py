"""What the real LeRobot saves, trains and runs: `make test-families`, `test-fine-tuning` and `test-smolvla`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, processors

from support.demos import CAMERA, POSES, read_frame, write_lerobot
from support.toml import inline
from support.vla import errors_against_cases
from twoam import Command, Observation
from twoam.bundle import PARITY
from twoam.prompt import PromptEncoder
from twoam_export.cli import main
from twoam_export.parity import TOLERANCES, Report
from twoam_model.synthetic import small_tokenizer
from twoam_runtime import Policy
from twoam_runtime.cli.run import main as run
from twoam_runtime.recording import Recording
from twoam_train.cli import main as train

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
LEROBOT = Path(__file__).parents[2] / ".cache" / "lerobot-0.7.1" / "bin" / "python"
ARM = {
    "state": ([0.1, -0.2, 0.3, 0, 1, 40], [0.3] * 5 + [20]),
    "action": ([0.2, -0.1, 0.3, 0, 1, 50], [0.2] * 5 + [25]),
}
BIMANUAL = {"state": ([0.1] * 14, [0.5] * 14), "action": ([0.2] * 14, [0.4] * 14)}
PI_SLOTS = ["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"]
JOINTS = ["pan", "lift", "elbow", "flex", "roll", "Gripper.pos"]
TWO = {"cameras": ["front", "wrist"], **ARM}
SMOL = {"kind": "smolvla", "num_vlm_layers": 4, **TWO}
POLICIES = {
    "pi05-three-cameras": {"kind": "pi05", "mode": "MEAN_STD", "cameras": ["top", "left", "right"], **BIMANUAL}
    | {"chunk_size": 20, "n_action_steps": 5, "num_inference_steps": 4},
    "pi05-bf16": {"kind": "pi05", "mode": "QUANTILES", "slots": PI_SLOTS, "dtype": "bfloat16", **TWO},
    "pi05-relative": {"kind": "pi05", "mode": "QUANTILE10", "empty_cameras": 1, "use_relative_actions": True, **TWO},
    "pi0-relative": {"kind": "pi0", "mode": "MIN_MAX", "cameras": ["front"], "slots": PI_SLOTS, **ARM}
    | {"use_relative_actions": True, "action_feature_names": JOINTS, "min_period": 0.01, "max_period": 2.0},
    "smolvla": SMOL | {"mode": "MEAN_STD", "slots": ["camera1", "camera2", "camera3"], "empty_cameras": 1},
    "smolvla-self-attention": SMOL | {"mode": "IDENTITY", "attention_mode": "self_attn", "prefix_length": 200},
    "smolvla-markers": SMOL | {"mode": "QUANTILES", "add_image_special_tokens": True, "self_attn_every_n_layers": 3},
    "smolvla-short-expert": SMOL | {"mode": "MIN_MAX", "num_expert_layers": 2, "self_attn_every_n_layers": -1},
}


def with_lerobot(folder, policies, script="save_with_lerobot.py"):
    tokenizer = Tokenizer.from_str(small_tokenizer(["<bos>", "<pad>"], "Task State Action"))
    bos = ("<bos>", tokenizer.token_to_id("<bos>"))
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[bos])
    tokenizer.save(words := str(folder / "tokenizer.json"))
    jobs = {str(folder / name): job | {"tokenizer": words} for name, job in policies.items()}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([LEROBOT, Path(__file__).with_name(script), folder / "jobs.json"], env=alone, check=True)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return with_lerobot(tmp_path_factory.mktemp("lerobot"), POLICIES)


@pytest.mark.parametrize("name", POLICIES)
def test_small_policies_give_lerobots_actions(saved, exported, name):
    bundle = exported("--ckpt", saved / name, "--engine", "torch", "--device", "cpu", "--samples", 1)
    errors = errors_against_cases(bundle, saved / name)
    assert len(errors) == 3 and max(errors) < 5e-4


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    """A base of each kind, from another robot, after three steps on a set from twoam that is then deleted."""
    folder = tmp_path_factory.mktemp("fine_tuned")
    cups = {"path": str(write_lerobot(folder / "cups")), **POSES, "camera": CAMERA, "objects": [["red_cup", "tray"]]}
    (folder / "cups.toml").write_text(f"data.sets = [{inline(cups)}]\n[lerobot]\ntasks = 'commands'\nmirrored = true")
    assert train([str(folder / "cups.toml"), "--lerobot", str(folder / "set")]) == 0
    bases = {
        "smolvla": SMOL | {"mode": "MEAN_STD", "slots": ["camera1", "camera2", "camera3"]},
        "pi05": {"kind": "pi05", "mode": "QUANTILES", "slots": PI_SLOTS, **TWO},
    }
    for base in bases.values():
        pairs = zip(("agent_view", "wrist_view"), base["slots"], strict=False)
        base["rename_map"] = {f"observation.images.{ours}": f"observation.images.{slot}" for ours, slot in pairs}
        base["data_set"] = str(folder / "set")
    with_lerobot(folder, bases, "train_with_lerobot.py")
    shutil.rmtree(folder / "set")
    return folder


@pytest.mark.parametrize("kind", ["smolvla", "pi05"])
def test_a_fine_tuned_policy_is_given_the_prompts_that_it_was_trained_on(fine_tuned, exported, monkeypatch, kind):
    folder = fine_tuned / kind
    before, after = (
        load_file(folder / at / "model.safetensors") for at in ("base", "run/checkpoints/last/pretrained_model")
    )
    assert any(not torch.equal(before[name], after[name]) for name in before)
    bundle = exported("--ckpt", folder / "run", "--engine", "torch", "--device", "cpu", "--samples", 1)
    fed, encode, prompts, hinted = json.loads((folder / "fed.json").read_text()), PromptEncoder.encode, [], 0
    with Policy.load(bundle) as policy:
        contract = policy.contract
        assert contract.takes_hints and contract.drives_robots and contract.cameras == ("agent_view", "wrist_view")
        monkeypatch.setattr(PromptEncoder, "encode", lambda *given: prompts.append(encode(*given)) or prompts[-1])
        for frame in fed:
            picture = np.uint8(frame["picture"])
            assert read_frame(picture[:, ::-1]) == (frame["episode_index"], frame["frame_index"], 0)
            # What an Agent, which sees the upright view, would have said. The control loop orients it.
            subtask, *hints = re.split(r" ?\b(grasp|place|move) (\d+) (\d+)", frame["task"])
            points = {
                hints[i]: (1000 - 10 * int(hints[i + 1]), 10 * int(hints[i + 2])) for i in range(0, len(hints), 4)
            }
            assert points.get("place", (700, 600)) == pytest.approx((700, 600), abs=70)
            hinted += bool(points)
            seen = Observation(images=dict.fromkeys(contract.cameras, picture), state=frame["observation.state"])
            policy.predict(seen, contract.orient(Command(subtask, **points)))
    assert prompts == [frame["ids"] for frame in fed] and len(fed) == 12 and hinted >= 6


def test_a_full_size_smolvla_on_smolvlm2_drives_libero_in_int8(starter_bundle, tmp_path):
    """Its expert is untrained, so it completes no task. The statistics are of the order of LIBERO's."""
    policy = {"kind": "smolvla", "pretrained": True, "mode": "MEAN_STD", "cameras": ["image", "image2"]}
    policy["state"] = [-0.05, 0.03, 0.95, 3.0, -0.2, -0.1, 0.03, -0.03], [0.1, 0.15, 0.1, 0.3, 0.9, 0.3, 0.014, 0.014]
    policy["action"] = [0.0] * 7, [0.35, 0.35, 0.45, 0.04, 0.06, 0.08, 1.0]
    folder = with_lerobot(tmp_path, {"smolvla": policy | {"n_action_steps": 10}}) / "smolvla"
    options = ["--ckpt", str(folder), "--embodiment", "libero", "--device", "cpu"]
    assert (
        main([*options, "--engine=torch", "--precision=fp32", "--samples=1", f"--out={tmp_path / 'fp32.twoam'}"]) == 0
    )
    assert max(errors_against_cases(tmp_path / "fp32.twoam", folder)) < 5e-4

    def drive(bundle, recording, *more):
        libero = ["--robot", "libero", "--agent", "scripted", "--set", "robot.task=8", "--no-console"]
        assert run([*libero, "--bundle", str(bundle), "--record", str(tmp_path / recording), *more]) == 0
        (file,) = (tmp_path / recording).glob("*.mcap")
        return file

    bundle = tmp_path / "int8.twoam"
    calibration = drive(starter_bundle, "starter")
    assert (
        main([*options, "--precision=int8", "--samples=4", "--calibrate", str(calibration), "--out", str(bundle)]) == 0
    )
    report = msgspec.json.decode((bundle / PARITY).read_bytes(), type=Report)
    print({name: f"{error:.1%}" for name, error in report.stages.items()})
    assert report.source == calibration.name and max(report.stages.values()) < TOLERANCES["int8"].stage

    driven = Recording(drive(bundle, "driven", "--seconds", "3"))
    states = [prediction.observation.state for prediction in driven.predictions()]
    assert len(states) >= 5 and abs(states[-1][:3] - states[0][:3]).max() > 0.005
