"""The wall-clock versions of the latency tests, with the loop's real threads."""

import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from support.rig import Arm, Camera, Says, Scripted, along_y
from support.runs import broken_limits
from twoam_runtime import clock
from twoam_runtime.clock import WallClock
from twoam_runtime.control import Rules
from twoam_runtime.control.metrics import Histogram, Metrics
from twoam_runtime.run.loop import Loop, Peers
from twoam_runtime.run.priority import Priority
from twoam_runtime.workers import ThreadWorker


def run_for(ticks, policy_s, agent_s):
    def plan(state):
        time.sleep(policy_s)
        return along_y(state)

    def decide(view):
        time.sleep(agent_s if agent.views else 0)
        return Says.decide(agent, view)

    policy, agent, arm, metrics = Scripted(plan), Says(ttl_s=15), Arm(time.monotonic, gain=0.3), Metrics()
    agent.decide = decide
    rules = Rules(contract=policy.contract, limits=arm.info.limits, start_held=False)
    with closing(ThreadWorker("policy")) as policy_worker, closing(ThreadWorker("agent")) as agent_worker:
        peers, cameras = Peers(policy, policy_worker, agent, agent_worker), [Camera(time.monotonic)] * 2
        with closing(Priority(True, print)) as priority:
            watchers = [lambda tick: metrics.add(tick.record), priority.watch]
            loop, began = Loop(rules, arm, cameras, peers, WallClock(), watchers=watchers), time.monotonic()
            loop.run(lambda _: metrics.ticks == ticks)
            return metrics, arm, time.monotonic() - began


@pytest.mark.timing
@pytest.mark.parametrize(("policy_s", "agent_s"), [(0, 5), (0.2, 600), (0.38, 0), (0.8, 5), (1.6, 0)])
def test_ticks_keep_their_deadlines_however_slow_the_peers_are(policy_s, agent_s):
    metrics, arm, elapsed_s = run_for(120, policy_s, agent_s)
    assert elapsed_s == pytest.approx(6, abs=0.03)
    assert metrics.ms["tick lateness"].percentile(99) <= 2
    assert metrics.ms["control step"].percentile(50) < 1
    assert (metrics.starved == 0) == (policy_s < 0.4)
    assert metrics.modes["moving"] > 30 and broken_limits(arm.sent, arm.info.limits) == []


def test_small_delays_do_not_add_up_and_a_long_one_is_not_caught_up(monkeypatch):
    now_s, wakes_s, delays_s = [100.0], [], iter([0.002, 0.002, 0.18, 0, 0])
    monkeypatch.setattr(WallClock, "now", staticmethod(lambda: now_s[0]))
    monkeypatch.setattr(clock, "time", SimpleNamespace(sleep=lambda s: now_s.append(now_s.pop() + s + next(delays_s))))
    wall = WallClock()
    for _ in range(5):
        wall.wait(0.05)
        wakes_s.append(now_s[0] - 100)
    assert wakes_s == pytest.approx([0.052, 0.102, 0.33, 0.38, 0.43])


def test_percentiles_agree_with_numpy():
    values, histogram = np.random.default_rng(0).lognormal(2, 1, 20_000), Histogram()
    for value in values:
        histogram.add(value)
    found = [histogram.percentile(percent) for percent in (50, 95, 99, 100)]
    assert found == pytest.approx(np.percentile(values, [50, 95, 99, 100]), rel=0.01)
