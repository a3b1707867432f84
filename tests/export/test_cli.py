import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from support.shared import STARVLA, needs_starvla
from twoam import Command, Observation
from twoam.bundle import Bundle
from twoam.codec import Codec
from twoam_export.cli import main
from twoam_model.checkpoint import Checkpoint
from twoam_model.families.qwen_flow.model import Inputs
from twoam_runtime import Policy

STORED = Path(__file__).parents[1] / "stored"


@needs_starvla
@pytest.mark.parametrize("name", ["gr00t", "pi", "pi-v3"])
def test_starvla_checkpoints_give_starvlas_actions(exported, name):
    run = STARVLA / name
    file = run / "checkpoints" / "steps_1_pytorch_model.pt"
    bundle = exported("--ckpt", file, "--backbone", run / "backbone", "--conventions", "raw", "--samples", 1)
    expected = np.load(run / "expected.npz")
    with Policy.load(bundle, threads=1) as policy:
        for images, text, noise, actions in zip(
            *(expected[k] for k in ("images", "language", "noise", "actions")), strict=True
        ):
            chunk = policy.predict(Observation(*images, np.zeros(8)), Command(str(text)), noise)
            np.testing.assert_allclose(chunk.actions, actions, atol=1e-3, rtol=0)


def test_a_version_1_checkpoint_still_gives_its_actions():
    checkpoint, golden = Checkpoint.load(STORED / "version-1.pt"), np.load(STORED / "version-1.twoam" / "golden.npz")
    ids = checkpoint.prompt.encode(Bundle.open(STORED / "version-1.twoam").manifest.golden.command)
    inputs = Inputs(
        torch.tensor(np.stack([golden["agent_view"], golden["wrist_view"]]))[None],
        torch.tensor([ids]),
        torch.tensor([len(ids)]),
        torch.tensor(Codec(checkpoint.spec).encode_state(golden["state"]))[None],
    )
    actions = checkpoint.model().requires_grad_(False).predict(inputs, torch.tensor(golden["noise"])[None])
    np.testing.assert_allclose(actions[0], golden["normalised_actions"], atol=1e-5)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("pwned",)


def changed(change):
    def write(path):
        content = torch.load(STORED / "version-1.pt", weights_only=True)
        change(content)
        torch.save(content, path)

    return write


BROKEN = {
    "does not exist": lambda path: None,
    "truncated": lambda path: path.write_bytes((STORED / "version-1.pt").read_bytes()[:20_000]),
    "not a checkpoint": lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "a bare state dict": lambda path: torch.save(torch.nn.Linear(2, 2).state_dict(), path),
    "pickled code": lambda path: torch.save({"format": Payload()}, path),
    "lacks the tensor expert.action_in.bias": changed(lambda c: c["weights"].pop("expert.action_in.bias")),
    "expert.positions has shape [3]": changed(lambda c: c["weights"].update({"expert.positions": torch.ones(3)})),
    "missing required field `action_stats`": changed(lambda c: c["spec"].pop("action_stats")),
    "state statistics are missing": changed(lambda c: c["spec"].update(state_stats=None)),
    "format version 9": changed(lambda c: c.update(version=9)),
    "expert.positions holds NaN": changed(lambda c: c["weights"]["expert.positions"].fill_(torch.nan)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_bad_checkpoint_gets_one_clear_line_and_leaves_nothing(tmp_path, monkeypatch, capsys, message):
    monkeypatch.chdir(tmp_path)
    BROKEN[message](tmp_path / "model.pt")
    assert main(["--ckpt", "model.pt"]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path.name for path in tmp_path.iterdir()} <= {"model.pt"}


def test_only_a_bundle_is_ever_replaced(tmp_path, capsys):
    assert export_micro(tmp_path / "b") == 0
    assert export_micro(tmp_path / "b") == 0
    (tmp_path / "b" / "notes.txt").write_text("mine")
    assert export_micro(tmp_path / "b") == 1
    assert "notes.txt is no part of a bundle" in capsys.readouterr().err
    assert (tmp_path / "b" / "notes.txt").read_text() == "mine"


def export_micro(out):
    return main(["--ckpt", str(STORED / "version-1.pt"), "--engine", "torch", "--samples", "1", "--out", str(out)])


@pytest.mark.parametrize("exists", [False, True])
def test_an_export_to_a_link_fills_what_it_points_to(tmp_path, exists):
    if exists:
        shutil.copytree(STORED / "version-1.twoam", tmp_path / "disk")
    (tmp_path / "link").symlink_to("disk")
    assert export_micro(tmp_path / "link") == 0
    assert (tmp_path / "link").is_symlink() and Bundle.open(tmp_path / "disk").manifest.engine == "torch"


def test_an_export_to_a_mount_point_keeps_the_folder_and_replaces_its_files(tmp_path, monkeypatch):
    out = shutil.copytree(STORED / "version-1.twoam", tmp_path / "volume")
    (out / "lost+found").mkdir()
    monkeypatch.setattr(os.path, "ismount", lambda path: path == out)
    folder = out.stat().st_ino
    assert export_micro(out) == 0
    assert out.stat().st_ino == folder
    assert {path.name for path in out.iterdir()} == {"manifest.json", "lost+found", *Bundle.open(out).manifest.files}
