import json
from pathlib import Path

import numpy as np
import pytest

from twoam.spec import Contract
from twoam_bench import latency, report
from twoam_bench.cli import main
from twoam_bench.workload import Workload
from twoam_runtime import Policy
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.engines import memory
from twoam_runtime.policy import local

MICRO = Path(__file__).parents[1] / "stored" / "version-1.twoam"


def test_a_report_has_every_stage_its_peers_and_its_conditions(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("twoam_bench.transport.measure", lambda _: {"twoam": np.ones(3), "openpi": np.full(3, 4)})
    assert (
        main(["--bundle", str(MICRO), "--calls", "4", "--frames", "640x480", "--json", str(tmp_path / "r.json")]) == 0
    )
    result, printed = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out
    rows = result["latency_ms"]
    for name in (*latency.STAGES, latency.WHOLE, latency.NEW_COMMAND, latency.STOCK):
        assert rows[name]["calls"] == 4 and 0 < rows[name]["p50"] <= rows[name]["p95"] <= rows[name]["max"]
        assert name in printed
    assert (
        result["speed_ups"]["twoam over stock transformers"] == rows[latency.STOCK]["p50"] / rows[latency.WHOLE]["p50"]
    )
    assert result["speed_ups"]["twoam's wire over openpi's"] == 4
    assert result["conditions"]["shapes"]["frames"] == "640×480" and "onnxruntime" in result["conditions"]["versions"]
    assert result["resident_gb"]["twoam"] > 0.01 and result["reuse_difference"] < 1e-6


def test_an_imported_family_is_timed_without_a_stock_baseline(exported, capsys, monkeypatch):
    monkeypatch.setattr("twoam_bench.transport.measure", lambda _: {})
    bundle = exported("--ckpt", "random:tiny-pi05", "--embodiment", "droid", "--engine", "torch", "--samples", 1)
    assert main(["--bundle", str(bundle), "--calls", "2"]) == 0
    printed = capsys.readouterr()
    assert latency.NEW_COMMAND in printed.out and "15 Hz" in printed.out and "has no pi model" in printed.err


def test_check_fails_when_the_rate_does_not_hold(monkeypatch, capsys):
    slow = latency.Measurements(ms={latency.WHOLE: [90.0] * 9 + [900.0], latency.NEW_COMMAND: [30.0]})
    monkeypatch.setattr(latency, "measure", lambda *_: slow)
    assert main(["--bundle", str(MICRO), "--no-peers"]) == 0
    assert main(["--bundle", str(MICRO), "--no-peers", "--check"]) == 1
    assert "20 Hz does not hold" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("p99_ms", "starved", "late_ms", "holds"),
    [(400, 0, 2, True), (401, 0, 0, False), (9, 1, 0, False), (9, 0, 2.1, False)],
)
def test_the_verdict(p99_ms, starved, late_ms, holds):
    loop = Metrics()
    loop.starved = starved
    loop.ms["tick lateness"].add(late_ms)
    assert report.judge(Contract(image_size=(64, 64)), p99_ms, loop)[0] == holds


@pytest.mark.parametrize("stage", latency.STAGES)
def test_an_injected_delay_shows_in_its_own_stage(monkeypatch, stage):
    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

    def delayed(function):
        def slow(*arguments):
            clock.now += 0.05
            return function(*arguments)

        return slow

    clock, policy = Clock(), Policy.load(MICRO, threads=1)
    for module in (latency, local, memory):
        monkeypatch.setattr(module, "time", clock)
    feeder = policy._backend._feeder
    places = {"encode": (feeder, "views"), "transport": (policy, "predict"), "decode": (feeder.codec, "decode_actions")}
    if stage in places:
        monkeypatch.setattr(*places[stage], delayed(getattr(*places[stage])))
    for steps in policy._backend._engine._steps.values():
        steps[:] = [(owner, delayed(step) if owner == stage else step) for owner, step in steps]
    workload = Workload(policy.contract)
    _, ms = latency.time_chunk(policy, workload.observation(), workload.command())
    assert {name: ms[name] for name in latency.STAGES} == pytest.approx({n: 50 * (n == stage) for n in latency.STAGES})
