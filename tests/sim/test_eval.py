import json
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from scipy.stats import binomtest

from support import vla
from support.stranger import stranger
from support.vlm import MockVlm
from twoam.rates import interval
from twoam_sim.cli import main
from twoam_sim.evaluate import Conditions, Outcome, Results
from twoam_sim.report import summarise
from twoam_sim.scoring import Score


@pytest.fixture
def evaluate(starter_bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*options):
        common = ["--bundle", starter_bundle, "--tasks", 1, "--episodes", 1, "--jobs", 1, "--json", "report.json"]
        assert main(list(map(str, [*common, *options]))) == 0
        return json.loads(Path("report.json").read_text())

    return run


@pytest.mark.parametrize(("wins", "count"), [(0, 20), (7, 20), (20, 20), (163, 200), (1, 1)])
def test_intervals_are_wilsons(wins, count):
    assert interval(wins / count, count) == pytest.approx(
        binomtest(wins, count).proportion_ci(method="wilson"), abs=1e-6
    )


def test_figures_are_fractions_for_each_task_and_overall():
    scores = [(3, Score(3, 3, False)), (3, Score(3, 3, True)), (8, Score(1, 4, False)), (8, Score(4, 4, False))]
    outcomes = [Outcome(task=task, episode=n, score=score, done_step=None) for n, (task, score) in enumerate(scores)]
    report = summarise(Conditions(bundle_hash="x", agent="vlm"), outcomes, expected=4)
    figures = {name: [row[key] for key in ("strict", "relaxed", "completion")] for name, row in report["tasks"].items()}
    assert figures == {"3": [0.5, 1, 1], "8": [0.5, 0.5, 0.625]}
    assert [report["overall"][key] for key in ("strict", "relaxed", "completion")] == [0.5, 0.75, 0.8125]
    assert "simulator truth" not in " ".join(report["notes"])


def test_shards_merge_into_what_two_processes_measure_and_nothing_runs_twice(evaluate, capsys):
    whole = evaluate("--episodes", 2, "--jobs", 2)
    printed = " ".join(capsys.readouterr().out.split())
    assert "T1 2" in printed and "76.29" in printed and "not the paper's deployment contract" in printed

    assert "Only 1 of 2" in evaluate("--episodes", 2, "--shard", "1/2", "--out", "a")["notes"][-1]
    evaluate("--episodes", 2, "--shard", "2/2", "--out", "b")
    shutil.copytree("b", "a", dirs_exist_ok=True)
    written = [path.stat().st_mtime_ns for path in sorted(Path("a").glob("t1-*"))]
    assert evaluate("--episodes", 2, "--out", "a") == whole
    assert [path.stat().st_mtime_ns for path in sorted(Path("a").glob("t1-*"))] == written


def test_results_of_other_conditions_are_never_pooled(evaluate, starter_bundle, capsys):
    Results(Conditions(bundle_hash="another"), [], Path("out"))
    assert main(["--bundle", str(starter_bundle), "--out", "out", "--no-hints"]) == 1
    assert "another bundle_hash and hints" in capsys.readouterr().err


def test_a_report_says_how_the_local_agent_differs_and_a_changed_plan_is_not_pooled(evaluate, starter_bundle, capsys):
    stages = '[[stages]]\ndo = "pick"\nsay = "pick up the bottle"\n'
    Path("plan.toml").write_text(f"version = 1\nends_holding = true\n{stages}")
    options = ["--agent", "local", "--plan", "plan.toml", "--out", "out", "--videos", "0"]
    report = evaluate(*options)
    assert "plans were written and its eyes trained in this domain" in " ".join(report["notes"])
    assert report["overall"]["completion"] == 0 and report["episodes"][0]["done_step"]  # The task is about the bowl.
    Path("plan.toml").write_text(Path("plan.toml").read_text().replace("bottle", "bowl"))
    assert main(["--bundle", str(starter_bundle), *options]) == 1
    assert "another agent_files" in capsys.readouterr().err


def test_by_default_an_interrupted_run_resumes_and_a_finished_one_starts_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    conditions, outcome = Conditions(bundle_hash="x"), Outcome(task=1, episode=0, score=Score(0, 1, False), done_step=9)
    wanted = [(1, 0), (1, 1)]
    (results := Results(conditions, wanted, None)).add(outcome, [], 0)
    assert Results(conditions, wanted, None).known() == {(1, 0): outcome}
    assert Results(conditions, wanted[:1], None).folder != results.folder
    results.report.touch()
    assert Results(conditions, wanted, None).known() == {}


def test_a_version_1_results_folder_still_resumes(tmp_path):
    shutil.copytree(Path(__file__).parent / "data/results-v1", tmp_path, dirs_exist_ok=True)
    assert Results(Conditions(bundle_hash="x"), [(7, 0)], tmp_path).known()[7, 0].score == Score(2, 3, False)


def test_the_default_folder_keeps_the_name_that_version_1_gave_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Results(Conditions(bundle_hash="x"), [(7, 0)], None).folder == Path("runs/eval-46c734213f")


ONE_EPISODE = ["--tasks=1", "--episodes=1", "--jobs=1", "--videos=0", "--image-size=32", "--json=report.json"]


def test_an_imported_bundle_is_scored_in_liberos_own_look_unless_it_was_begun_in_the_other(
    exported, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    saved = vla.lerobot(
        tmp_path / "pi", "pi05", cameras=("image", "image2"), slots=("a", "b"), state_dim=8, action_dim=7
    )
    bundle = exported("--ckpt", saved.folder, *saved.options, "--embodiment=libero", "--engine=torch", "--device=cpu")

    def conditions(*options):
        assert main([f"--bundle={bundle}", *ONE_EPISODE, *options]) == 0
        report = json.loads(Path("report.json").read_text())
        assert report["overall"]["episodes"] == 1 and report["episodes"][0]["fault"] is None
        return report["conditions"]

    stock = conditions("--out=stock")
    assert stock["world"]["stock_look"]
    shutil.copytree("stock", "light")
    stock["world"]["stock_look"] = False
    Path("light/conditions.json").write_text(json.dumps(stock))
    assert conditions("--out=light") == stock


def test_an_openpi_server_is_scored_and_never_pooled_with_another(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    heard, metadata = [], {}

    def infer(request):
        heard.append(request)
        return {"actions": np.tile([0, 0, 0.01, 0, 0, 0, -1.0], (100, 1))}

    def evaluate(url, *options, rate_hz=20):
        Path("robot.toml").write_text(f'base = "libero"\nrate_hz = {rate_hz}')
        declaration = 'embodiment = "robot.toml"\nhorizon = 100\nexecuted = 50'
        Path("pi.toml").write_text(f'[policy]\naddress = "{url}"\n[policy.openpi]\n{declaration}')
        return main(["--config=pi.toml", *ONE_EPISODE, *options]), capsys.readouterr().err

    with stranger(infer, metadata) as url, stranger(infer) as other:
        assert main([f"--policy={url}", *ONE_EPISODE]) == 1 and "--config" in capsys.readouterr().err
        assert evaluate(url, "--out=out")[0] == 0
        assert json.loads(Path("report.json").read_text())["overall"]["episodes"] == 1
        assert evaluate(url, "--out=out")[0] == 0
        assert [request["prompt"] for request in heard] == ["pick up the bowl"] * 4
        assert heard[0]["observation/image"].shape == (224, 224, 3)
        assert "another declaration" in evaluate(url, "--out=out", rate_hz=10)[1]
        assert "another server" in evaluate(other, "--out=out")[1]
        metadata["checkpoint"] = "a later one"
        assert "another server" in evaluate(url, "--out=out")[1]
    unnamed = Conditions(bundle_hash="", server=url)
    assert Results(unnamed, [(1, 0)], None).folder != Results(unnamed, [(1, 0)], None).folder


def test_a_vlm_is_asked_over_http_and_its_failure_is_filmed(evaluate):
    with MockVlm(lambda request: '{"done": true}') as server:
        report = evaluate("--agent", "vlm", "--vlm", server.url, "--model", "mock", "--out", "out")
    assert server.requests and report["episodes"][0]["done_step"] is not None
    assert report["overall"]["completion"] == 0
    with av.open("out/t1-000.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) >= 100


def test_an_endpoint_that_keeps_failing_gives_an_error_and_no_score(starter_bundle, tmp_path, capsys):
    with MockVlm(lambda request: "no JSON here") as server:
        options = ["--agent", "vlm", "--vlm", server.url, "--tasks", "9", "--episodes", "1", "--out", str(tmp_path)]
        assert main(["--bundle", str(starter_bundle), *options]) == 1
    assert "error:" in capsys.readouterr().err
    assert not list(tmp_path.glob("t9-*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tasks 1,11", "from 1 to 10"),
        ("--tasks one", "such as 1,3,8"),
        ("--episodes 0", "--episodes"),
        ("--episodes 99999999", "1<=x<=10000"),
        ("--seed -1", "--seed"),
        ("--shard 3/2", "K/N"),
        ("--delay-ms nan", "milliseconds"),
        ("--hint-bias nan", "--hint-bias"),
        ("--agent scriptd", "Did you mean `scripted`"),
        ("--model x", "need --agent vlm"),
        ("--agent vlm --vlm http://me:secret@127.0.0.1:1/v1", "no password"),
        ("--layouts nowhere", "LIBERO-Mem checkout"),
        ("--image-size 2", "--image-size"),
        ("--json .", "is a folder"),
        ("--bundle nowhere", "nowhere"),
    ],
)
def test_mistakes_end_in_a_message_before_anything_is_written(
    starter_bundle, tmp_path, monkeypatch, capsys, options, message
):
    monkeypatch.chdir(tmp_path)
    status = main(["--bundle", str(starter_bundle), *options.split()])
    assert status in (1, 2) and message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
