import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.demos import CAMERA, POSES, write_lerobot
from support.toml import inline
from support.toy_source import DOWN, REACH_M, Reaching
from twoam import Command
from twoam.codec import Codec
from twoam_model.checkpoint import Checkpoint
from twoam_model.families.qwen_flow.model import Inputs
from twoam_train.batches import Batches
from twoam_train.config import TrainSettings, load_config
from twoam_train.optimizer import rate_factor
from twoam_train.run_folder import RunFolder

TOY = Path(__file__).with_name("toy.toml")
RED, BLUE = (255, 0, 0), (0, 0, 255)
STATE = np.array([0.4, 0.4, 0.4, *DOWN, 0])
ALL_STATE = ("train.optimizer=muon", "train.ema=0.9", "train.bf16=true", "train.steps=6")


def weights(run):
    return Checkpoint.load(run / "model.pt").weights


def assert_same(run, other, tolerance=0):
    torch.testing.assert_close(weights(run), weights(other), atol=tolerance, rtol=0)


def predict(checkpoint, colour, command, pinned=None):
    codec, ids = Codec(checkpoint.spec), torch.tensor([checkpoint.prompt.encode(command)])
    pixels = torch.zeros(1, 2, 32, 32, 3, dtype=torch.uint8)
    pixels[0, 0] = torch.tensor(colour)
    inputs = Inputs(pixels, ids, torch.tensor([ids.shape[1]]), torch.from_numpy(codec.encode_state(STATE[None])))
    start, pin = 0.3 * torch.randn(1, 4, 7, generator=torch.Generator().manual_seed(0)), torch.zeros(1, 4, 1)
    if pinned is not None:
        start[0, : len(pinned)], pin[0, : len(pinned)] = torch.from_numpy(codec.encode_actions(pinned, STATE)), 1
    with torch.no_grad():
        return codec.decode_actions(checkpoint.model().predict(inputs, start, pin)[0].numpy(), STATE)


def on_draw(monkeypatch, number, act):
    """Call `act(samples)` on the source's `number`-th training batch."""
    draw, calls = Reaching.draw, []

    def drawing(self, rng, count):
        samples = draw(self, rng, count)
        calls.append(count)
        if calls.count(8) == number + 1 and count == 8:  # The first of that size is only an example.
            act(samples)
        return samples

    monkeypatch.setattr(Reaching, "draw", drawing)


@pytest.fixture(scope="module")
def learnt(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("learnt")
    settings = (
        "train.steps=300",
        "train.batch=16",
        "train.optimizer=muon",
        "train.ema=0.9",
        "corruption.drop_grasp=0.3",
    )
    assert train(run, *settings) == 0
    return run


def test_the_model_learns_to_follow_hints_and_to_see(learnt):
    checkpoint = Checkpoint.load(learnt / "model.pt")
    for x, side in ((200, -1), (800, 1)):
        for colour, gripper in ((RED, 1), (BLUE, 0)):
            last = predict(checkpoint, colour, Command("pick up the bowl", grasp=(x, 500)))[-1]
            assert last[1] - STATE[1] == pytest.approx(side * REACH_M, abs=0.03)
            assert last[7] == pytest.approx(gripper, abs=0.2)


def test_a_chunk_continues_its_pinned_prefix(learnt):
    """Without a hint both directions are as likely, so only the prefix can decide."""
    checkpoint = Checkpoint.load(learnt / "model.pt")
    assert checkpoint.spec.contract.max_pinned == 2
    for side in (-1, 1):
        pinned = np.tile(STATE, (2, 1))
        pinned[:, 1] += side * REACH_M * np.array([0.5, 0.67])
        actions = predict(checkpoint, BLUE, Command("pick up the bowl"), pinned)
        assert actions[-1, 1] - STATE[1] == pytest.approx(side * REACH_M, abs=0.03)


def test_tensorboard_has_each_falling_loss(learnt):
    events = EventAccumulator(str(learnt / "logs")).Reload()
    for name in ("loss", "aux_loss", "view_aux_loss"):
        curve = events.Scalars(name)
        assert (curve[0].step, curve[-1].step) == (1, 300) and curve[-1].value < curve[0].value / 3


def test_a_source_may_choose_the_pinned_prefix(learnt):
    checkpoint, config = Checkpoint.load(learnt / "model.pt"), load_config(str(TOY), ["train.batch=200"])

    def pins(options):
        return Batches(Reaching(options, checkpoint.spec.contract), checkpoint.spec, checkpoint.tokenizer, config)[
            0
        ].pinned

    assert np.bincount(pins({}).int()) / 800 == pytest.approx([0.5, 0.25, 0.25], abs=0.06)
    assert set(pins({"pinned": 1}).tolist()) == {1}


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert train(run, *ALL_STATE) == 0
    return run


def test_a_signal_saves_and_the_run_resumes_bit_for_bit(train, unbroken, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        on_draw(patch, 3, lambda _: os.kill(os.getpid(), signal.SIGTERM))
        assert train(tmp_path, *ALL_STATE) == 130
    assert "at step 3. The same command resumes" in capsys.readouterr().err
    assert train(tmp_path, *ALL_STATE) == 0
    assert "resuming after step 3" in capsys.readouterr().err
    assert_same(tmp_path, unbroken)
    assert [file.name for file in (tmp_path / "resume").iterdir()] == ["step-6-process-0.pt"]


@pytest.mark.parametrize("victim", [(torch, "save", 3), (torch, "save", 4), (RunFolder, "commit", 3)])
def test_a_crash_during_a_save_leaves_the_last_one_whole(train, unbroken, tmp_path, monkeypatch, victim):
    owner, name, fatal_call = victim
    real, calls = getattr(owner, name), []

    def failing(*args):
        calls.append(args)
        if len(calls) < fatal_call:
            return real(*args)
        if name == "save":
            args[1].write_bytes(b"half a file")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        assert train(tmp_path, *ALL_STATE, "train.save_every=2") == 1
    assert json.loads((tmp_path / "run.json").read_text())["step"] == 2 and weights(tmp_path)
    assert train(tmp_path, *ALL_STATE) == 0
    assert_same(tmp_path, unbroken)


def test_a_nan_stops_the_run_before_it_reaches_the_checkpoint(train, tmp_path, monkeypatch, capsys):
    on_draw(monkeypatch, 3, lambda samples: samples.actions.fill(np.nan))
    assert train(tmp_path, "train.save_every=1") == 1
    assert "step 3 gave NaN" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


def test_a_folder_is_never_taken_over(train, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        on_draw(patch, 2, lambda _: train(tmp_path))
        assert train(tmp_path) == 0
    assert "another twoam-train is writing" in capsys.readouterr().err
    before = (tmp_path / "model.pt").read_bytes()
    assert train(tmp_path, "train.lr=0.1") == 1
    assert "train.lr was 0.003" in capsys.readouterr().err
    (tmp_path / "run.json").unlink()
    assert train(tmp_path) == 1
    assert "holds a model but no run" in capsys.readouterr().err
    assert (tmp_path / "model.pt").read_bytes() == before


def test_a_run_of_format_version_1_still_resumes(train, tmp_path, capsys):
    assert train(tmp_path, "train.steps=2") == 0
    (tmp_path / "run.json").write_bytes(Path(__file__).with_name("run-v1.json").read_bytes())
    assert train(tmp_path) == 0
    assert "resuming after step 2" in capsys.readouterr().err


def test_the_rate_warms_up_holds_and_falls():
    settings = TrainSettings(steps=10, warmup_steps=3, decay_fraction=0.4)
    assert [rate_factor(step, settings) for step in range(10)] == [0.25, 0.5, 0.75, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def launch_two(out, *settings):
    """The documented launch command, on two CPU processes."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    command += ["--main_process_port", str(port), "-m", "twoam_train.cli", TOY, "--out", out]
    command += [word for setting in settings for word in ("--set", setting)]
    path = os.pathsep.join(filter(None, [str(TOY.parents[1]), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=env | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("stops", [[4], pytest.param([2, 4], marks=pytest.mark.slow)])
def test_two_sharded_processes_train_and_resume_as_one_process_does(train, tmp_path, stops):
    settings = ("train.ema=0.9", "train.recompute=true", "train.decay_fraction=0")
    for stop in stops:
        output = launch_two(tmp_path / "two", *settings, f"train.steps={stop}")
    assert "on 2 × cpu, 16 samples a step" + ", resuming after step 2" * (2 in stops) in output
    assert train(tmp_path / "one", *settings, "train.accumulate=2", "train.recompute=false") == 0
    assert_same(tmp_path / "two", tmp_path / "one", tolerance=1e-4)
    assert train(tmp_path / "half", *settings) == 0
    with pytest.raises(AssertionError):
        assert_same(tmp_path / "two", tmp_path / "half", tolerance=1e-3)
    whole, shard = ((tmp_path / run / "resume/step-4-process-0.pt").stat().st_size for run in ("one", "two"))
    assert shard < 0.6 * whole


@pytest.mark.slow
@pytest.mark.parametrize("method", ["train.optimizer=muon", "model.tune=lora"])
def test_sharding_in_bf16_stays_close_to_one_process(train, tmp_path, method):
    assert train(tmp_path / "start", "train.save_dtype=bfloat16") == 0
    settings = (f"model.start={tmp_path}/start/model.pt", "train.bf16=true", "train.decay_fraction=0", method)
    launch_two(tmp_path / "two", *settings)
    assert train(tmp_path / "one", "train.accumulate=2", *settings) == 0
    two, one = (EventAccumulator(str(tmp_path / run / "logs")).Reload().Scalars("loss") for run in ("two", "one"))
    assert two[-1].value == pytest.approx(one[-1].value, rel=0.02)
    assert weights(tmp_path / "two").keys() == weights(tmp_path / "one").keys()


@pytest.mark.slow
def test_sharded_processes_measure_held_out_error_and_train_on(train, tmp_path):
    cups = {"path": str(write_lerobot(tmp_path / "cups", storage="image")), **POSES, "camera": CAMERA}
    settings = (f"data={inline({'sets': [cups], 'holdout': 0.3})}", "train.ema=0.9", "train.save_every=2")
    launch_two(tmp_path / "two", *settings)
    assert train(tmp_path / "one", "train.accumulate=2", *settings) == 0
    assert_same(tmp_path / "two", tmp_path / "one", tolerance=1e-4)
    runs = (EventAccumulator(str(tmp_path / run / "logs")).Reload() for run in ("two", "one"))
    two, one = ([point.value for point in run.Scalars("holdout_position_mm")] for run in runs)
    assert len(two) == 2 and two == pytest.approx(one, rel=0.2)  # Two processes draw twice as many samples.


@pytest.mark.slow
def test_compiling_gives_the_same_losses(train, tmp_path):
    for compiled in ("true", "false"):
        assert train(tmp_path / compiled, f"train.compile={compiled}") == 0
    fast, plain = (EventAccumulator(str(tmp_path / run / "logs")).Reload().Scalars("loss") for run in ("true", "false"))
    assert [point.value for point in fast] == pytest.approx([point.value for point in plain], rel=1e-3)
