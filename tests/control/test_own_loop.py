"""The example of docs/own-loop.md, on a simulated clock. tests/project/test_docs.py runs it as it stands."""

import re
from pathlib import Path

import numpy as np

from support.rig import Scripted, along_y
from support.runs import broken_limits
from twoam_runtime import Policy, clock, workers
from twoam_runtime.robots.ideal import IdealArm

PAGE = Path(__file__).parents[2] / "docs/own-loop.md"


def test_the_example_follows_the_agent_and_the_policy_within_the_limits(monkeypatch):
    time, policy, sent = clock.SimulatedClock(), Scripted(lambda state: along_y(state, step_m=0.02)), []

    class Worker(workers.InlineWorker):
        def close(self, last_job):
            last_job()

    send = IdealArm.send
    monkeypatch.setattr(IdealArm, "send", lambda arm, target: (sent.append(target), send(arm, target)))
    monkeypatch.setattr(Policy, "load", lambda _: policy)
    monkeypatch.setattr(clock, "WallClock", lambda: time)
    monkeypatch.setattr(workers, "ThreadWorker", lambda _: Worker(time, delay_s=0.1))
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE.read_text())[1], names := {})

    assert {command.subtask for _, command, _ in policy.requests} == {"pick up the bowl"} and len(policy.requests) > 1
    assert np.ptp(sent, axis=0)[1] > 0.3 and not broken_limits(sent, names["limits"])
