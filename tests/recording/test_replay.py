import re
import shutil
import tracemalloc
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import av
import numpy as np
import pytest
from mcap.reader import make_reader

from support.rig import Rig, Says, Scripted, along_y, record, recording_to
from twoam import Command
from twoam.errors import InputError
from twoam_runtime import Policy
from twoam_runtime.cli.replay import main
from twoam_runtime.recording import Recording, timeline
from twoam_runtime.recording.replay import replay

VERSION_1 = Path(__file__).with_name("version_1.mcap")
HOSTILE = "</td><script>alert(1)</script>\x1b[2J"


def eventful_run(path):
    rig = Rig(Scripted(max_pinned=4), Says(Command(HOSTILE, grasp=(100, 900))), policy_s=0.2, gain=0.5)
    with closing(recording_to(path, rig)):
        rig.run(30)
        rig.arm.fault = HOSTILE
        rig.run(5)
        rig.policy.plan = lambda state: along_y(state) * np.nan
        rig.run(10, press=["reset"])
        rig.policy.plan = along_y
        rig.run(15, press=["reset"])
    return path


def compare(path, policy=None):
    recording = Recording(path)
    return replay(recording.entries(), recording.header.rules, policy)


def test_the_control_step_repeats_an_eventful_run_exactly(tmp_path):
    result = compare(eventful_run(tmp_path / "run.mcap"))
    assert result.targets.actions > 45 and (result.targets.max_abs, result.other_decisions) == (0, 0)


def test_a_recording_of_format_1_opens():
    recording = Recording(VERSION_1)
    entries = list(recording.entries())
    assert len(entries) == 60 and entries[32].record.outputs.mode == "fault"
    assert next(recording.predictions()).observation.agent_view.shape == (24, 32, 3)


def test_another_policys_differences_come_in_millimetres(tmp_path):
    record(tmp_path / "run.mcap", 60)
    result = compare(tmp_path / "run.mcap", Scripted(lambda state: along_y(state) + np.eye(8)[[2, 7]].T @ [0.002, 1]))
    assert result.chunks.max_mm == pytest.approx(2, abs=1e-3) and result.targets.max_mm == pytest.approx(2, abs=0.01)
    assert result.chunks.gripper_flips == result.chunks.actions and not result.is_within(5)
    assert not compare(tmp_path / "run.mcap", Scripted(lambda state: along_y(state) * np.nan)).is_within(1e9)
    with pytest.raises(InputError, match="horizon is 16"):
        compare(tmp_path / "run.mcap", Scripted(horizon=8))


def test_the_same_bundle_reproduces_its_actions_and_another_policy_fails_the_check(tiny_bundle, tmp_path, capsys):
    with Policy.load(tiny_bundle, threads=1) as policy:
        record(tmp_path / "same.mcap", 140, policy=policy, policy_s=0.2)
        result = compare(tmp_path / "same.mcap", policy)
    assert result.chunks.actions >= 48 and max(result.chunks.max_abs, result.targets.max_abs) <= 1e-5
    assert main([str(tmp_path / "same.mcap"), f"--bundle={tiny_bundle}", "--tolerance-mm=0.01"]) == 0
    record(tmp_path / "other.mcap", 20)
    assert main([str(tmp_path / "other.mcap"), f"--bundle={tiny_bundle}", "--tolerance-mm=1"]) == 1
    assert "not within 1 mm" in capsys.readouterr().err


def test_the_command_summarises_and_draws_and_text_stays_text(tmp_path, capsys):
    eventful_run(tmp_path / "run.mcap")
    assert main([str(tmp_path), f"--html={tmp_path}/report.html", f"--video={tmp_path}/run.mp4"]) == 0
    out = capsys.readouterr().out
    assert "fault at 1.50 s: the robot stopped" in out and "NaN" in out and "\x1b" not in out
    with av.open(str(tmp_path / "run.mp4")) as video:
        assert sum(1 for _ in video.decode(video=0)) == 59  # The first views come on the second tick.

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attrs: tags.append((tag, dict(attrs))), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "link", "iframe"} & {tag for tag, _ in tags}
    assert {attrs["src"][:15] for _, attrs in tags if "src" in attrs} == {"data:image/jpeg"}
    assert [attrs["x"] for tag, attrs in tags if tag == "rect" and attrs.get("class") == "fault"] == ["1.500", "2.050"]
    assert sum(HOSTILE in text for text in texts) >= 3


def test_a_file_cut_anywhere_gives_its_whole_steps_or_a_clear_error(tmp_path):
    data, counts = VERSION_1.read_bytes(), []
    for length in [0, 5, 60, *np.sort(np.random.default_rng(0).integers(900, len(data), 40))]:
        (tmp_path / "cut.mcap").write_bytes(data[:length])
        if length < 900:
            with pytest.raises(InputError, match=r"cut\.mcap"):
                Recording(tmp_path / "cut.mcap")
            continue
        recording = Recording(tmp_path / "cut.mcap")
        counts.append(len(list(recording.entries())))
        assert recording.cut
    assert counts == sorted(counts) and counts[-1] > 50


def test_damage_is_named_and_never_read_as_data(tmp_path):
    data, rng, refused = VERSION_1.read_bytes(), np.random.default_rng(1), 0
    states = [entry.record.inputs.state.tolist() for entry in Recording(VERSION_1).entries()]
    for offset in rng.integers(0, len(data), 80):
        (tmp_path / "bad.mcap").write_bytes(data[:offset] + bytes([data[offset] ^ 0x55]) + data[offset + 1 :])
        try:
            read = [entry.record.inputs.state.tolist() for entry in Recording(tmp_path / "bad.mcap").entries()]
            assert all(state in states for state in read)
        except InputError as error:
            refused += "bad.mcap" in str(error)
    assert refused > 40


def test_a_cut_recording_can_be_given_its_index_back(tmp_path, capsys):
    (tmp_path / "cut.mcap").write_bytes(VERSION_1.read_bytes()[:20_000])
    assert main([str(tmp_path / "cut.mcap"), f"--repair={tmp_path}/whole.mcap"]) == 0
    assert "cut short" in capsys.readouterr().out
    assert main([str(tmp_path / "cut.mcap")]) == 0 and "cut.mcap --repair" in capsys.readouterr().out
    with (tmp_path / "whole.mcap").open("rb") as file:
        assert make_reader(file).get_summary().chunk_indexes
    assert compare(tmp_path / "whole.mcap").targets == compare(tmp_path / "cut.mcap").targets


def test_the_zeros_that_a_power_cut_leaves_are_named_with_a_repair_that_works(tmp_path, capsys):
    (tmp_path / "cut.mcap").write_bytes(VERSION_1.read_bytes()[:20_000])
    (tmp_path / "zeros.mcap").write_bytes(VERSION_1.read_bytes()[:20_000] + bytes(50_000))
    assert main([str(tmp_path / "zeros.mcap")]) == 1 and "zeros.mcap --repair" in capsys.readouterr().err
    assert main([str(tmp_path / "zeros.mcap"), f"--repair={tmp_path}/whole.mcap"]) == 0
    assert compare(tmp_path / "whole.mcap").targets == compare(tmp_path / "cut.mcap").targets


def test_a_recording_of_format_1_replays_exactly():
    result = compare(VERSION_1)
    assert result.targets.actions > 45 and result.targets.max_abs < 1e-12 and result.other_decisions == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "no recording at recordings"),
        ("notes.txt", "not an MCAP recording"),
        ("future.mcap", "format version 9.*Upgrade"),
        ("run.mcap --html=run.mcap", "never overwritten"),
        ("run.mcap --video=.", "never overwritten"),
    ],
)
def test_a_mistake_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(VERSION_1, "run.mcap")
    Path("notes.txt").write_text("this is not a recording")
    Path("future.mcap").write_bytes(VERSION_1.read_bytes().replace(b"version\1\0\0\0001", b"version\1\0\0\0009"))
    assert main(arguments.split()) == 1
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("usual", [60, pytest.param(1200, marks=pytest.mark.slow)])
def test_ten_times_the_length_replays_in_the_same_memory(tmp_path, monkeypatch, usual):
    monkeypatch.setattr(timeline, "MAX_COLUMNS", 50)
    peaks = []
    for ticks in (20, usual, 10 * usual):  # The first pays for the imports.
        record(tmp_path / f"{ticks}.mcap", ticks, views_every=0, policy=Scripted(lambda state: along_y(state, 1e-4)))
        tracemalloc.start()
        assert main([str(tmp_path / f"{ticks}.mcap")]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    print(f"peak bytes: {peaks[1:]}")
    assert peaks[2] < peaks[1] + 60_000
