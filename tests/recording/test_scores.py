"""Trials as a table, and two sets of them compared."""

import csv
import json
import shutil
from contextlib import closing

import pytest

from support.rig import Rig, recording_to
from twoam.rates import difference_interval
from twoam.trials import Mark, NextTask
from twoam_runtime.cli.replay import main


def record_trials(path, trials):
    rig = Rig(start_held=True, run_id=path.stem)
    with closing(recording_to(path, rig)):
        for task, *mark in trials:
            rig.run(3, press=[NextTask(task), "start"])
            rig.run(press=[Mark(*mark)])


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ((48, 80), (56, 70), (0.0524, 0.3339)),
        ((3, 10), (9, 10), (0.1705, 0.8090)),
        ((0, 20), (0, 10), (-0.1611, 0.2775)),
        ((0, 20), (10, 10), (0.6791, 1.0)),
    ],
)
def test_the_difference_has_the_intervals_of_newcombes_own_examples(first, second, expected):
    found = difference_interval(first[0] / first[1], first[1], second[0] / second[1], second[1])
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_table_has_every_trial_of_a_folder_once_and_no_cell_becomes_a_formula_or_a_date(tmp_path, capsys):
    notes = ["=1+1", "-5 mm off", "+x", "@here", "3/5", "\t=1", 'slipped, "twice"\nthen held ✓', ""]
    record_trials(tmp_path / "a.mcap", [("stack", "success", note) for note in notes])
    record_trials(tmp_path / "b.mcap", [("=pour", "failure"), ("stack", "discarded"), ("stack", None, "why")])
    shutil.copy(tmp_path / "b.mcap", tmp_path / "b_repaired.mcap")
    assert main([str(tmp_path), f"--csv={tmp_path / 't.csv'}"]) == 0
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["note"] for row in rows[:8]] == [f"'{note}" for note in notes[:6]] + notes[6:]
    assert [(row["recording"], row["trial"], row["task"], row["outcome"]) for row in rows[8:]] == [
        ("b.mcap", "1", "'=pour", "failure"),
        ("b.mcap", "2", "stack", "discarded"),
        ("b.mcap", "3", "stack", "unmarked"),
    ]
    assert "all: 8 of 9 succeeded, 89% (95% interval 57–98%); 1 discarded; 1 unmarked" in capsys.readouterr().out


def test_two_sets_of_trials_are_compared_task_by_task(tmp_path, capsys):
    record_trials(tmp_path / "a.mcap", [("stack", "success")] * 3 + [("stack", "failure")] * 7)
    record_trials(tmp_path / "b.mcap", [("stack", "success")] * 9 + [("stack", "failure"), ("pour", "success")])
    assert main([str(tmp_path / "a.mcap"), f"--compare={tmp_path / 'b.mcap'}"]) == 0
    said = capsys.readouterr().out
    assert '"stack": A 30% of 10, B 90% of 10; +60 points (95% interval +17 to +81): B is better' in said
    assert '"pour": only B 100% of 1' in said and "compares unlike things" in said


def test_two_evaluations_are_compared_with_what_differed_between_them(tmp_path, capsys):
    from twoam_sim.report import MEASURES

    for name, mean in (("a", 0.9), ("b", 0.3)):
        figures = dict.fromkeys(MEASURES, 0.9) | {"strict": mean, "episodes": 10}
        report = {
            "overall": figures,
            "tasks": {"7": figures},
            "conditions": {"agent": "local", "world": {"seed": mean}},
        }
        (tmp_path / name).mkdir()
        (tmp_path / name / "report.json").write_text(json.dumps(report))
    assert main([str(tmp_path / "a"), f"--compare={tmp_path / 'b' / 'report.json'}"]) == 0
    said = capsys.readouterr().out
    assert "T7, strict: A 90% of 10, B 30% of 10; -60 points (95% interval -81 to -17): A is better" in said
    assert said.count("no clear difference") == 4 and said.endswith("The conditions differ in: world.seed.\n")

    record_trials(tmp_path / "c.mcap", [("stack", "success")])
    record_trials(tmp_path / "d.mcap", [("stack", "discarded")])
    for other, words in (
        ("c.mcap", "Compare two of one kind"),
        ("d.mcap", "nothing to compare"),
        ("e", "no recording"),
    ):
        assert main([str(tmp_path / "a"), f"--compare={tmp_path / other}"]) != 0
        assert words in capsys.readouterr().err
