"""A lab's day on the Franka's simulator, by the commands of docs/lab.md. Each stage ends with a check of its result.

A stage goes on from what is in the folder, so the same command resumes a day that was interrupted.
"""

import csv
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.spatial.transform import Rotation

from lab import table
from lab.bench import CALIBRATION, Bench, MachineStalled
from support.runs import audit, only_recording
from twoam_runtime.recording import Recording
from twoam_train.config import load_config
from twoam_train.sources import read_demonstrations

TASK = '"put the cube on the pad"'
MAX_STALLS = 3


class Size(NamedTuple):
    demonstrations: int
    training: tuple[str, ...]
    trials: int
    trial_s: float
    successes: int


FULL = Size(demonstrations=150, training=(), trials=20, trial_s=20, successes=16)
SHORT = Size(2, ("train.steps=30", "train.batch=16", "train.compile=false"), 2, trial_s=2.5, successes=0)


def calibrate(bench, _size):
    if not (bench.folder / CALIBRATION).exists():
        for unfinished in ("poses", "calibration"):
            shutil.rmtree(bench.folder / unfinished, ignore_errors=True)
        bench.type("twoam-calibrate --marker marker.png")
        with bench.running("twoam-run --teach --record poses", bench.folder / "marker.png") as (engineer, _):
            engineer.show_marker()
        bench.type(f"twoam-calibrate --recording poses/{only_recording(bench.folder / 'poses').name}")
    camera = json.loads((bench.folder / CALIBRATION).read_text())["camera"]
    error_m = np.linalg.norm(camera["position_m"] - table.EYE_M)
    turn = Rotation.from_quat(camera["orientation_xyzw"]) * Rotation.from_matrix(table.camera_axes()).inv()
    error_deg = np.degrees(turn.magnitude())
    print(f"measured: the calibration is {1000 * error_m:.1f} mm and {error_deg:.2f}° from the camera's true pose")
    assert error_m < 0.01 and error_deg < 1


def teach(bench, size):
    for path in recordings(bench, "demos"):
        if all(trial.outcome == "unmarked" for trial in Recording(path).trials()):
            path.unlink()  # Its run was interrupted, and training would take a file with no marks whole.
    if missing := range(len(judged(bench, "demos")), size.demonstrations):
        with bench.running(f"twoam-run --teach --instruction {TASK} --record demos") as (engineer, _):
            for number in missing:
                print(f"demonstration {number + 1}: {engineer.demonstrate(np.random.default_rng([0, number]))}")
    outcomes = [trial.outcome for trial in judged(bench, "demos")]
    print(f"measured: {outcomes.count('success')} of {len(outcomes)} demonstrations put the cube on the pad")
    assert outcomes.count("success") >= 0.95 * size.demonstrations


def review(bench, _size):
    bench.type("twoam-train small --review labels.mp4 --count 1")
    config = load_config("small", [f"data.sets.0.path={bench.folder / 'demos'}"])
    successes = [trial for trial in judged(bench, "demos") if trial.outcome == "success"]
    misses = []
    for trial, episode in zip(successes, read_demonstrations(config.data, config.final_contract()), strict=True):
        cube_m = np.array([*map(float, trial.note.split()[1:]), table.CUBE_HALF_M])
        ((transfer, _),), labels = episode.labels.transfers, episode.labels
        found = labels.grasp[: transfer.grasp], labels.place
        truths = table.point_at(cube_m), table.point_at(table.PAD_M + np.array([0, 0, table.CUBE_HALF_M]))
        misses.append([np.linalg.norm(points - true, axis=1).max() for points, true in zip(found, truths, strict=True)])
    grasp, place = np.max(misses, axis=0)
    print(
        f"measured: of 1000, grasp points are within {grasp:.0f} of the cube, and place points {place:.0f} of the pad"
    )
    assert grasp < 25 and place < 50  # Where they look smallest, half a cube is 30 wide, and half the pad 70 deep.


def train(bench, size):
    bench.type(" --set ".join(["twoam-train small --out small", *size.training]))


def export(bench, _size):
    bundle, checkpoint = bench.folder / "small.twoam", bench.folder / "small" / "model.pt"
    if not bundle.exists() or bundle.stat().st_mtime < checkpoint.stat().st_mtime:
        shutil.rmtree(bench.folder / "trials", ignore_errors=True)  # They were another policy's.
        bench.type("twoam-train small --samples samples.npz --count 32")
        bench.type("twoam-export --ckpt small/model.pt --calibrate samples.npz --out small.twoam")
    gate = json.loads((bundle / "parity.json").read_text())
    assert gate["source"] == "samples.npz" and gate["position_mm"] < 0.1 and not gate["failures"]


def trials(bench, size):
    if missing := range(len(judged(bench, "trials")), size.trials):
        line = f"twoam-run --robot franka --bundle small.twoam --instruction {TASK} --record trials"
        with bench.running(line) as (engineer, simulator):
            for number in missing:
                print(f"trial {number + 1}: {engineer.try_policy(np.random.default_rng([1, number]), size.trial_s)}")
            times_s, path_m, _ = simulator.path()
        check_following(Recording(recordings(bench, "trials")[-1]), times_s, path_m)
    assert not [problem for path in recordings(bench, "trials") for problem in audit(path)]
    bench.type(f"twoam-replay trials/{recordings(bench, 'trials')[-1].name} --html report.html")
    bench.type("twoam-replay trials --csv trials.csv")
    with (bench.folder / "trials.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["outcome"] != "unmarked"]
    assert [f'"{row["task"]}"' for row in rows] == [TASK] * size.trials
    assert all(trial.ticks.keys() == {"policy"} for trial in judged(bench, "trials"))
    successes = sum(row["outcome"] == "success" for row in rows)
    print(f"measured: the policy put the cube that was pointed at on the pad in {successes} of {len(rows)} trials")
    assert successes >= size.successes


def check_following(recording, times_s, path_m):
    """The simulator's own hand went where the policy's targets led."""
    played = [entry.record for entry in recording.entries("none") if entry.driver == "policy"]
    targets_m = np.array([record.outputs.target[:3] for record in played])
    due_s = [record.inputs.now_s + recording.header.rules.period_s for record in played]
    reached_m = np.column_stack([np.interp(due_s, times_s, axis) for axis in path_m.T])
    error_m, span_m = np.median(np.linalg.norm(reached_m - targets_m, axis=1)), np.ptp(reached_m, axis=0).max()
    print(f"measured: the hand ranged over {1000 * span_m:.0f} mm, a median of {1000 * error_m:.1f} from its targets")
    assert span_m > 0.03 and error_m < 0.005


def recordings(bench, folder):
    return sorted((bench.folder / folder).glob("*.mcap"))


def judged(bench, folder):
    found = (trial for path in recordings(bench, folder) for trial in Recording(path).trials())
    return [trial for trial in found if trial.outcome != "unmarked"]


STAGES = {stage.__name__: stage for stage in (calibrate, teach, review, train, export, trials)}


def play(stage, bench, size):
    for _ in range(MAX_STALLS):
        try:
            return stage(bench, size)
        except MachineStalled as error:
            print(f"The whole machine paused ({error}), so the stage goes on in a new run.")
    return stage(bench, size)


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.argument("stages", nargs=-1, type=click.Choice(STAGES))
@click.option("--short", is_flag=True, help="every stage, at a size at which the policy cannot learn the task")
@click.option("--demonstrations", type=click.IntRange(2), help=f"in place of {FULL.demonstrations}")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="for twoam-train")
def main(folder, stages, short, demonstrations, settings):
    sys.stdout.reconfigure(line_buffering=True)
    bench, size = Bench(folder), SHORT if short else FULL
    size = size._replace(demonstrations=demonstrations or size.demonstrations, training=size.training + settings)
    for name in stages or STAGES:
        began_s, cpu_s = time.monotonic(), sum(os.times()[:4])
        play(STAGES[name], bench, size)
        print(f"{name}: {time.monotonic() - began_s:.0f} s, and {sum(os.times()[:4]) - cpu_s:.0f} s of CPU\n")


if __name__ == "__main__":
    main()
