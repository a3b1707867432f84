"""`twoam-train --lerobot`. tests/model/test_real_lerobot.py trains on such a set with LeRobot itself."""

import json
import os
import re
import signal

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.spatial.transform import Rotation

from support import vla
from support.demos import CAMERA, POSES, demonstration, read_frame, write_lerobot
from support.rig import Rig, Says
from support.toml import inline
from twoam import Command, embodiment
from twoam.errors import InputError
from twoam_model.sources import open_checkpoint
from twoam_model.synthetic import small_tokenizer
from twoam_runtime.recording import Header
from twoam_runtime.recording.recorder import Recorder
from twoam_runtime.recording.writer import RecordingWriter
from twoam_train.lerobot_export.writer import SetWriter

COMMANDS = "lerobot.tasks=commands"
CLEAN = "corruption={drop_subtask=0,drop_grasp=0,drop_place=0,drop_move=0,noise=0}", "data.instruction_probability=0"


def data(*paths, **data_set):
    described = data_set or {**POSES, "camera": CAMERA, "objects": [["cup", "tray"]]}
    return f"data={inline({'sets': [{'path': str(path), **described} for path in paths]})}"


@pytest.fixture(scope="module")
def cups(tmp_path_factory):
    episodes = [demonstration(0), demonstration(1)]
    return write_lerobot(tmp_path_factory.mktemp("data") / "cups", storage="image", episodes=episodes)


@pytest.fixture(scope="module")
def export(train, cups):
    return lambda root, *settings: train(root, data(cups), "lerobot.max_tokens=0", *settings, job="--lerobot")


def column(root, name, episode=0):
    return np.array(pq.read_table(root / f"data/chunk-000/file-{episode:03d}.parquet")[name].to_pylist())


def tasks(root, episode=0):
    sentences = pq.read_table(root / "meta/tasks.parquet")["task"].to_pylist()
    return [sentences[index] for index in column(root, "task_index", episode)]


def pictures(root):
    with av.open(str(root / "videos/observation.images.agent_view/chunk-000/file-000.mp4")) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


def test_every_frame_keeps_its_pictures_numbers_and_instruction(export, read, tmp_path):
    root = tmp_path / "set"
    assert export(root) == 0
    again = read(root, format="lerobot", embodiment=str(root / "meta/twoam.json"))
    assert len(again) == 2 and not embodiment.load(root / "meta/twoam.json").hints.has_hints
    for index, found in enumerate(again):
        demo = demonstration(index)
        assert tasks(root, index) == [demo["task"]] * len(demo["state"])
        for key, rows in (("observation.state", demo["state"]), ("action", demo["action"])):
            axes = Rotation.from_quat(rows[:, 3:7]).as_matrix()[:, :2].reshape(-1, 6)
            assert column(root, key, index) == pytest.approx(np.c_[rows[:, :3], axes, rows[:, 7]], abs=1e-6)
        for step in (0, 7, len(demo["state"]) - 1):
            assert list(map(read_frame, found.read(step))) == [(index, step, 0), (index, step, 1)]


def test_another_rate_takes_real_frames_and_the_goals_for_the_end_of_their_periods(export, tmp_path):
    root = tmp_path / "set"
    assert export(root, "contract.rate_hz=10") == 0
    demo = demonstration(0)
    assert [read_frame(picture)[1] for picture in pictures(root)] == list(range(0, len(demo["state"]), 2))
    assert column(root, "action")[:, :3] == pytest.approx(demo["action"][1::2, :3])
    assert column(root, "timestamp")[3] == pytest.approx(0.3)


@pytest.mark.parametrize(("mirrored", "grasp_x", "place_x"), [(False, 30, 70), (True, 70, 30)])
def test_commands_are_worded_and_mirrored_with_their_pictures(export, tmp_path, mirrored, grasp_x, place_x):
    root = tmp_path / "set"
    assert export(root, COMMANDS, *CLEAN, f"lerobot.mirrored={inline(mirrored)}") == 0
    said = tasks(root)
    assert re.fullmatch(rf"pick up the cup grasp {grasp_x} 30 place {place_x} 60 move \d+ \d+", said[0])
    assert re.fullmatch(rf"place the cup on the tray place {place_x} 60 move \d+ \d+", said[25])
    assert read_frame(pictures(root)[25][:, :: -1 if mirrored else 1]) == (0, 25, 0)
    assert embodiment.load(root / "meta/twoam.json").mirrored == mirrored


def test_each_frame_is_corrupted_anew_and_keeps_something_that_has_words(export, tmp_path):
    wording = "lerobot.hints={place='to ({x}, {y})'}"
    root = tmp_path / "set"
    assert export(root, COMMANDS, wording, "corruption.drop_subtask=0.5") == 0
    found = [
        re.fullmatch(r"((?:pick|place|tidy)[\w ]+?)? ?(?:to \((\d+), \d+\))?", task)
        for task in tasks(root) + tasks(root, 1)
    ]
    assert {(bool(match[1]), bool(match[2])) for match in found} == {(True, True), (True, False), (False, True)}
    xs = [int(match[2]) for match in found if match[2]]
    assert (np.mean(xs), np.std(xs)) == pytest.approx((700, 15), abs=6)


def test_the_statistics_have_quantiles_and_no_spread_that_is_too_small_to_divide_by(export, tmp_path):
    root = tmp_path / "set"
    assert export(root) == 0
    stats = json.loads((root / "meta/stats.json").read_text())
    x = np.concatenate([demonstration(index)["action"][:, 0] for index in range(2)])
    found = [stats["action"][name][0] for name in ("mean", "std", "q01", "q10", "q90", "q99")]
    assert found == pytest.approx([x.mean(), x.std(), *np.percentile(x, [1, 10, 90, 99])], abs=1e-6)
    for key in ("action", "observation.state"):  # The hand never turns in this set.
        assert min(np.subtract(stats[key]["q99"], stats[key]["q01"])) >= 0.02 and min(stats[key]["std"]) >= 0.01
    red, green, _ = np.ravel(stats["observation.images.agent_view"]["mean"])
    assert red - green == pytest.approx(0.25)  # A quarter of each picture is red, and the rest grey.


def test_a_task_that_smolvla_would_cut_is_refused(export, tmp_path, capsys):
    """With a token to each common word and digit, each longest point takes 9 and the last newline 1."""
    (tmp_path / "tokenizer.json").write_text(small_tokenizer())
    checked = (COMMANDS, f"lerobot.tokenizer={tmp_path}/tokenizer.json", "lerobot.max_tokens=48")
    assert export(tmp_path / "set", *checked, f"data.wording.pick={' '.join(['cup'] * 21)}") == 1
    assert re.search(r"episode cups/0 says `cup cup.*49 tokens.*max_tokens = 0", capsys.readouterr().err)
    assert export(tmp_path / "set", *checked, f"data.wording.pick={' '.join(['cup'] * 20)}") == 0


def test_an_interrupted_export_leaves_nothing(export, tmp_path, monkeypatch):
    monkeypatch.setattr(SetWriter, "finish", lambda _: os.kill(os.getpid(), signal.SIGINT))
    assert export(tmp_path / "set") == 130 and not list(tmp_path.iterdir())


def test_an_export_never_overwrites(export, tmp_path, monkeypatch, capsys):
    """Not even a folder that appears while it works."""
    root = tmp_path / "set"
    monkeypatch.setattr(SetWriter, "finish", lambda _: (root.mkdir(), (root / "mine").touch()))
    assert export(root) == 1 and export(root) == 1 and "never overwritten" in capsys.readouterr().err
    assert sorted(tmp_path.rglob("*")) == [root, root / "mine"]


def test_sets_whose_pictures_differ_in_shape_are_refused(export, cups, tmp_path, capsys):
    square = demonstration(0) | {"wrist_view": demonstration(0)["wrist_view"][:, :, :48]}
    other = write_lerobot(tmp_path / "square", storage="image", episodes=[square])
    assert export(tmp_path / "set", data(cups, other)) == 1
    assert "episode square/0: its wrist_view is 1.00 times as wide" in capsys.readouterr().err


@pytest.mark.parametrize("view_hz", [10, 0])
def test_a_recordings_picture_lasts_until_the_next_unless_that_is_too_long(export, tmp_path, capsys, view_hz):
    rig = Rig(agent=Says(Command("pick up the cup", grasp=(100, 200))))
    recorder = Recorder(RecordingWriter(tmp_path / "run.mcap", Header(rules=rig.rules, started_ns=0)), view_hz)
    rig.watchers.append(recorder)
    rig.run(60)
    recorder.close()
    root = tmp_path / "set"
    status = export(root, data(tmp_path / "run.mcap", format="recording"), COMMANDS, *CLEAN)
    if not view_hz:
        assert status == 1 and "recording.view_hz=20" in capsys.readouterr().err
        return
    sent = np.array([record.outputs.target[:3] for record in rig.records if record.outputs.mode == "moving"])
    actions = column(root, "action")[:, :3]
    assert len(pictures(root)) == len(actions) >= len(sent) - 1 and actions == pytest.approx(sent[-len(actions) :])
    assert set(tasks(root)) == {"pick up the cup grasp 10 20"}


@pytest.mark.parametrize("kind", ["pi05", "smolvla"])
def test_a_checkpoint_that_has_the_sets_statistics_has_its_embodiment(export, tmp_path, capsys, kind):
    root = tmp_path / "set"
    assert export(root, COMMANDS) == 0
    saved = vla.lerobot(tmp_path / "policy", kind, cameras=("agent_view", "wrist_view"), state_dim=10, action_dim=10)
    file = saved.folder / "policy_statistics.safetensors"
    stats = json.loads((root / "meta/stats.json").read_text())
    tensors = load_file(file) | {
        f"{key}.{name}": torch.tensor(values, dtype=torch.float32)
        for key in stats
        for name, values in stats[key].items()
    }
    save_file(tensors, file)
    contract = open_checkpoint(str(saved.folder)).spec.contract
    assert contract.takes_hints and contract.embodiment == embodiment.load(root / "meta/twoam.json")

    tensors["twoam.embodiment.max"][5] += 1
    save_file(tensors, file)
    with pytest.raises(InputError, match=r"different embodiments.*--embodiment"):
        open_checkpoint(str(saved.folder))
    assert open_checkpoint(str(saved.folder), embodiment=contract.embodiment).spec.contract == contract
    assert "--embodiment replaces" in capsys.readouterr().err
