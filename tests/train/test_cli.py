"""twoam-train as a user runs it, on demonstrations."""

import re
import subprocess
import sys
from pathlib import Path

import av
import msgspec
import numpy as np
import psutil
import pytest
import torch
from PIL import ImageColor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.demos import OVERHEAD, demonstration, write_lerobot
from twoam import Command, Observation
from twoam.config import convert
from twoam.video import HINT_COLOURS
from twoam_model.checkpoint import Checkpoint
from twoam_runtime import Policy
from twoam_train.cli import main
from twoam_train.config import Config

CAMERA = ",".join(f"{key}={list(value)}" for key, value in msgspec.to_builtins(OVERHEAD).items())


@pytest.fixture(scope="module")
def cups(tmp_path_factory):
    """Settings that swap the toy source for a LeRobot data set."""
    root = write_lerobot(tmp_path_factory.mktemp("data") / "cups")
    data_set = f"format='lerobot',path='{root}',layout='xyzw',gripper=[0,1]"
    return [f"data={{sets=[{{{data_set}}}]}}", f"data.sets.0.camera={{{CAMERA}}}"]


def test_demonstrations_become_a_calibrated_policy(train, exported, cups, tmp_path):
    assert train(tmp_path, *cups, "data.holdout=0.3", "train.save_every=2") == 0
    assert [point.step for point in EventAccumulator(str(tmp_path / "logs")).Reload().Scalars("holdout_loss")] == [2, 4]
    assert train(tmp_path / "samples.npz", *cups, job="--samples") == 0
    with np.load(tmp_path / "samples.npz") as samples:
        assert samples["agent_view"].shape == samples["wrist_view"].shape == (256, 32, 32, 3)
        commands = [msgspec.json.decode(str(text), type=Command) for text in samples["command"]]
        assert len({(command.subtask is None, *command.points) for command in commands}) > 8
        observation = Observation(samples["agent_view"][0], samples["wrist_view"][0], samples["state"][0])
    bundle = exported("--ckpt", tmp_path / "model.pt", "--engine", "torch", "--calibrate", tmp_path / "samples.npz")
    actions = Policy.load(bundle, threads=1).predict(observation, commands[0]).actions
    assert actions.shape == (4, 8) and np.abs(actions[:, :3] - observation.state[:3]).max() < 1


def test_workers_do_not_change_the_result(train, cups, tmp_path):
    for workers in (0, 1):
        assert train(tmp_path / str(workers), *cups, f"train.workers={workers}") == 0
    alone, helped = (Checkpoint.load(tmp_path / run / "model.pt").weights for run in "01")
    torch.testing.assert_close(alone, helped, atol=0, rtol=0)


def test_the_review_video_draws_each_hint_on_its_spot(train, cups, tmp_path, capsys):
    assert train(tmp_path / "labels.mp4", *cups, job="--review") == 0
    assert "episode cups/2" in capsys.readouterr().err
    with av.open(str(tmp_path / "labels.mp4")) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert len(frames) == sum(len(demonstration(index)["state"]) for index in range(3))
    height, width = frames[0].shape[0], frames[0].shape[1] // 2

    def shows(step, hint, x, y):
        return np.abs(frames[step][int(y * height), int(x * width)] - ImageColor.getrgb(HINT_COLOURS[hint])).max() < 40

    assert shows(5, "grasp", 0.3, 0.3) and shows(5, "place", 0.7, 0.6)
    assert not shows(25, "grasp", 0.3, 0.3)


def test_data_with_no_points_trains_only_a_language_only_model(train, cups, tmp_path, capsys):
    assert train(tmp_path, cups[0]) == 1
    assert "contract.takes_hints = false" in capsys.readouterr().err
    assert train(tmp_path, *cups, "contract.takes_hints=false") == 0
    assert not Checkpoint.load(tmp_path / "model.pt").spec.contract.takes_hints


@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ("train.stpes=3", "Did you mean `steps`?"),
        ("train.steps=many", "train.steps"),
        ("train.steps", "KEY=VALUE"),
        ("data.source=nowhere:nothing", "data.source must name"),
        ("data={sets=[{format='recording',path='/no/such/folder'}]}", "does not exist"),
        ("data={}", "either [[data.sets]] or data.source"),
        ("model.tune=lora", "needs trained weights"),
        ("model.sizes={}", "say what to train"),
        ("model.sizes.vision.width=-32", "model.sizes"),
        ("model.freeze=['visoin.*']", "no parameter matches"),
        ("model.start=random:tiny", "at these model.sizes"),
        ("model.prompt.buckets=[4]", "too long"),
        ("contract.image_size=[33,32]", "multiple of 32"),
        ("contract.max_pinned=4", "below the horizon"),
        ("contract.action=[{kind='pose',mode='delta'}]", "always teaches absolute poses"),
        ("contract.mirrored=true", "Remove contract.mirrored"),
        ("contract.state=[{kind='gripper'}]", "lacks a pose"),
        ("contract.cameras=['top']", "gave 2 views a sample, not 1"),
        ("contract.action=[{kind='joints',count=6}]", "gave 8 numbers a state, not 6"),
    ],
)
def test_mistakes_end_in_advice(train, tmp_path, capsys, setting, advice):
    assert train(tmp_path, setting) == 1
    assert advice in capsys.readouterr().err
    assert not (tmp_path / "model.pt").exists()


def test_an_unknown_config_is_answered_with_the_nearest(tmp_path, capsys):
    assert main(["paper4b", "--out", str(tmp_path)]) == 1
    assert "Did you mean `paper-4b`?" in capsys.readouterr().err


@pytest.mark.slow
def test_a_signal_to_the_trainer_and_its_workers_still_saves(cups, tmp_path):
    command = [sys.executable, "-m", "twoam_train.cli", Path(__file__).with_name("toy.toml"), "--out", tmp_path]
    command += [word for setting in (*cups, "train.workers=1", "train.steps=9999") for word in ("--set", setting)]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as trainer:
        next(line for line in trainer.stderr if line.startswith("step 1/"))
        for process in (*(helpers := trainer.children()), trainer):
            process.terminate()
        assert "The same command resumes" in trainer.stderr.read()
        assert trainer.wait() == 130
    assert not psutil.wait_procs(helpers, timeout=30)[1]


def test_the_manuals_configs_are_valid():
    blocks = re.findall(r"```toml\n(.*?)```", (Path(__file__).parents[2] / "docs/training.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        convert(msgspec.toml.decode(block), Config, "docs/training.md").final_contract()
