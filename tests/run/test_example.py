import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from support.runs import Run, audit, module, only_recording
from twoam_runtime.recording import Recording

EXAMPLE = Path(__file__).parents[2] / "examples" / "gantry"


def test_the_example_installs_and_runs_as_a_robot_a_camera_and_an_agent(tiny_bundle, tmp_path):
    assert len((EXAMPLE / "twoam_gantry.py").read_text().splitlines()) < 80
    site = tmp_path / "site"
    install = "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", site, EXAMPLE
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    arguments = f"--config={EXAMPLE}/twoam.toml", f"--bundle={tiny_bundle}", "--no-console"
    settings = "--set=policy.threads=1", "--set=limits.tick_gap_s=30"
    env = os.environ | {"PYTHONPATH": str(site)}
    with Run(module("twoam_runtime.cli.run", *arguments, *settings), tmp_path, env=env) as run:
        run.expect("the arm is held")
        agent = run.children()["agent"]
        assert "{" not in "".join(agent.cmdline()) and "TWOAM_AGENT_OPTIONS" in agent.environ()
        run.press("resume")
        run.expect("^moving")
        run.press("hold")
        run.expect("operator: hold")
        run.press("quit")
        assert run.finish() == 0

    recording = Recording(only_recording(tmp_path))
    assert recording.header.rules.limits.speed_m_s == 0.1 and audit(recording.path) == []
    # The marker is red and off the diagonal, so a mirrored, turned or BGR image would fail this.
    asked = next(recording.predictions())
    assert asked.command.grasp == (750, 250)
    assert asked.observation.agent_view[30, 120].tolist() == [220, 30, 30]
    steps = [entry.record for entry in recording.entries("none")]
    moved = next(index for index, step in enumerate(steps) if step.outputs.mode == "moving")
    np.testing.assert_allclose(steps[moved + 1].inputs.state[:3], steps[moved].outputs.target[:3])
