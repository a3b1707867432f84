"""Mistakes that must not cost a run, or spoil one in silence."""

import json
import re
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from support.demos import CAMERA, POSES, demonstration, write_lerobot
from support.toml import inline
from twoam import Command
from twoam.codec import Codec
from twoam.errors import InputError
from twoam_model.checkpoint import Checkpoint
from twoam_model.families.qwen_flow.model import Inputs
from twoam_model.sources import open_checkpoint
from twoam_train import trainer
from twoam_train.demonstrations import Demonstration

FROM_STARTER = ("model={start='starter'}", "contract={}", "train.batch=8")


def data(path, more=None, **data_set):
    return f"data={inline({'sets': [{'path': str(path), **POSES, 'camera': CAMERA, **data_set}], **(more or {})})}"


def saved_step(run):
    return json.loads((run / "run.json").read_text())["step"]


@pytest.fixture(scope="module")
def cups(tmp_path_factory):
    return write_lerobot(tmp_path_factory.mktemp("data") / "cups", storage="image")


@pytest.mark.parametrize(("words", "remedy"), [(120, "model.prompt.buckets=[256]"), (900, "data.sets.0.skip=['d/1']")])
def test_an_instruction_that_is_too_long_is_found_before_the_first_step(train, tmp_path, capsys, words, remedy):
    """120 words fit alone, and not beside three points."""
    episodes = [demonstration(0), demonstration(1) | {"task": " ".join(["cup"] * words)}]
    rarely = data(write_lerobot(tmp_path / "d", episodes=episodes), {"instruction_probability": 1e-9})
    assert train(tmp_path, rarely) == 1
    said = capsys.readouterr().err
    assert re.search(r'episode d/1 says `cup cup.*too long.*skip = \["d/1"\]', said) and "step 1" not in said
    assert train(tmp_path, rarely, remedy) == 0


def test_a_frame_that_fails_in_training_loses_no_step(train, cups, tmp_path, monkeypatch, capsys):
    read, calls = Demonstration.read, []

    def failing(self, step):
        calls.append(step)
        if len(calls) > 3 + 8 + 3 * 8:  # The checks, the example, and three steps.
            raise InputError("a damaged frame")
        return read(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Demonstration, "read", failing)
        patch.setattr("twoam_train.demonstrations.KEPT_BYTES", 0)  # So that each sample is one call.
        assert train(tmp_path, data(cups)) == 1
    assert "a damaged frame" in capsys.readouterr().err and saved_step(tmp_path) == 3
    assert train(tmp_path, data(cups, skip=["cups/1"])) == 0
    assert "resuming after step 3" in capsys.readouterr().err


@pytest.mark.parametrize("entry", ["cups/3", "cup/1", "1", "cups/episode_000001", "Cups/1", "mugs/*"])
def test_a_skip_that_matches_nothing_is_refused(read, cups, entry):
    with pytest.raises(InputError, match=rf"`{re.escape(entry)}` matches no episode.*like `cups/\d`"):
        read(cups, **POSES, skip=["cups/0", entry])


def test_skips_may_overlap(read, cups):
    assert [found.name for found in read(cups, **POSES, skip=["cups/[01]", "*/1", "cups/1"])] == ["cups/2"]


def predict(checkpoint, subtask):
    demo, codec = demonstration(0), Codec(checkpoint.spec)
    ids, state = torch.tensor([checkpoint.prompt.encode(Command(subtask))]), demo["state"][0]
    pixels = torch.zeros(1, 2, 64, 64, 3, dtype=torch.uint8)
    inputs = Inputs(pixels, ids, torch.tensor([ids.shape[1]]), torch.from_numpy(codec.encode_state(state[None])))
    with torch.no_grad():
        return codec.decode_actions(checkpoint.model().predict(inputs, torch.zeros(1, 16, 7))[0].numpy(), state) - state


def reaching(root, sides):
    """From one place and the same views, each instruction goes its own way along y."""
    views = dict.fromkeys(["agent_view", "wrist_view"], np.zeros((3, 48, 64, 3), np.uint8))
    state = demonstration(0)["state"][[0, 0, 0]]
    episodes = [
        {"state": state, "action": state + np.eye(8)[1] * side_m, "task": task, **views}
        for task, side_m in sides.items()
    ]
    return data(write_lerobot(root, storage="image", episodes=episodes))


def test_fine_tuning_the_starter_learns_the_datas_own_words(train, tmp_path):
    sides = {"Fetch the cup": 0.05, "fetch the KNIFE!": -0.05}
    language = ("contract.takes_hints=false", "train.pin_probability=0", "train.lr=1e-3", "train.steps=60")
    assert train(tmp_path / "a", reaching(tmp_path / "set", sides), *FROM_STARTER, *language) == 0
    trained = Checkpoint.load(tmp_path / "a/model.pt")
    for task, side_m in sides.items():
        assert predict(trained, task)[-1, 1] == pytest.approx(side_m, abs=0.025)

    # A second round adds its own words, and a synonym starts out as the keyword that it stood for.
    more = reaching(tmp_path / "more", {"grab the box": 0.05, "crème cup": 0})
    assert (
        train(
            tmp_path / "b",
            more,
            *FROM_STARTER,
            *language,
            f"model.start={tmp_path}/a/model.pt",
            "train.lr=0",
            "train.steps=1",
        )
        == 0
    )
    again = Checkpoint.load(tmp_path / "b/model.pt")
    words = ["cup", "knife", "box", "cheese", "crème", "the"]
    assert len({tuple(again.prompt.encode(Command(word))) for word in words}) == len(words)
    for task in (*sides, "grab the box"):
        assert predict(again, task) == pytest.approx(predict(trained, task), abs=1e-6)


def test_a_run_that_began_without_its_words_resumes_without_them(train, cups, tmp_path, monkeypatch, capsys):
    """As one of version 1 did, whose run.json has no `words`."""
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "missing_words", lambda *_: ())
        assert train(tmp_path, data(cups), *FROM_STARTER, "train.steps=1") == 0
    progress = json.loads((tmp_path / "run.json").read_text()) | {"version": 1}
    del progress["words"]
    (tmp_path / "run.json").write_text(json.dumps(progress))
    assert train(tmp_path, data(cups), *FROM_STARTER, "train.steps=2") == 0
    assert re.search(r"(?s)began without the words .*tidy.*resuming after step 1", capsys.readouterr().err)
    assert Checkpoint.load(tmp_path / "model.pt").tokenizer == open_checkpoint("starter").tokenizer


def test_a_version_1_run_on_a_data_set_resumes(train, cups, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(cups.parent)
    settings = (data("cups", objects=[["cup", "tray"]]), "train.decay_fraction=0")
    assert train(tmp_path, *settings, "train.steps=2") == 0
    shutil.copy(Path(__file__).with_name("run-v1-lerobot.json"), tmp_path / "run.json")
    assert train(tmp_path, *settings) == 0
    said = capsys.readouterr().err
    assert "resuming after step 2" in said and "warning" not in said


def test_a_second_training_cannot_get_in_while_the_first_reads_its_data(train, tmp_path, monkeypatch, capsys):
    open_data, statuses = trainer.open_data, []

    def interrupted(*arguments):
        monkeypatch.setattr(trainer, "open_data", open_data)
        statuses.append(train(tmp_path, "train.lr=0.1"))
        return open_data(*arguments)

    monkeypatch.setattr(trainer, "open_data", interrupted)
    assert train(tmp_path) == 0 and statuses == [1]
    assert "another twoam-train is writing" in capsys.readouterr().err


@contextmanager
def files_limited_to(size_bytes):
    """The kernel then fails real writes part of the way through, as on a full disk."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize(
    ("size_bytes", "more"), [(100, ()), (100_000, ()), (6000, ("train.log_every=1", "train.steps=99"))]
)
def test_a_full_disk_ends_in_advice_and_the_run_resumes(train, tmp_path, capsys, size_bytes, more):
    """It strikes run.json, the optimiser's state, or the curves."""
    assert train(tmp_path, "train.steps=2") == 0
    before = (tmp_path / "model.pt").read_bytes()
    with files_limited_to(size_bytes):
        status = train(tmp_path, *more)
    assert status == 1 and (tmp_path / "model.pt").read_bytes() == before
    assert re.search(r"error: cannot write to .*likely full.*resumes after step 2", capsys.readouterr().err)
    assert train(tmp_path) == 0 and saved_step(tmp_path) == 4


def test_a_disk_with_no_room_for_a_save_is_refused_before_the_first_step(train, tmp_path, monkeypatch, capsys):
    assert train(tmp_path / "sized", "train.ema=0.9") == 0
    size_bytes = sum(file.stat().st_size for file in (tmp_path / "sized").rglob("*.pt"))
    usage = shutil.disk_usage(tmp_path)
    for share, status in ((0.85, 1), (1.0, 0)):
        capsys.readouterr()
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=share * size_bytes: usage._replace(free=free))
        assert train(tmp_path / "run", "train.ema=0.9") == status
        assert ("step 1/" in capsys.readouterr().err) == (status == 0)


def test_what_a_killed_save_left_is_cleared(train, tmp_path):
    assert train(tmp_path, "train.steps=2") == 0
    for draft in (".model.pt.x1/model.pt", "resume/.step-3-process-0.pt.x1/3.pt", "earlier/.step-000000002.pt.x1/2.pt"):
        (tmp_path / draft).parent.mkdir(parents=True)
        (tmp_path / draft).write_bytes(b"half a file")
    assert train(tmp_path) == 0
    left = sorted(file.name for file in tmp_path.rglob("*.pt"))
    assert left == ["model.pt", "step-000000002.pt", "step-4-process-0.pt"]
