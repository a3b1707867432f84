"""twoam-run as a user starts it, with the real server, Agent and console."""

import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import psutil
import pytest

from support.rig import GO, START, World
from support.runs import Run, audit, ideal_run, module, only_recording
from twoam import plugins
from twoam.steering import AgentView, Decision
from twoam.wire import Client, Unreachable
from twoam_runtime import Policy
from twoam_runtime.cli.run import main
from twoam_runtime.recording import Recording
from twoam_runtime.recording.replay import replay
from twoam_runtime.robots import RobotInfo, ideal
from twoam_runtime.run.timing import measure_loop
from twoam_runtime.supervisor import Child


def records(folder):
    return [entry.record for entry in Recording(only_recording(folder)).entries("none")]


@pytest.fixture(scope="module")
def server(tiny_bundle):
    arguments = f"--bundle={tiny_bundle}", "--bind=tcp://127.0.0.1:0", "--threads=1"
    with Run(module("twoam_runtime.cli.serve", *arguments)) as serve:
        yield serve.expect(r"ready on (\S+)")[1]


def test_a_run_starts_held_moves_once_armed_and_leaves_nothing_after_sigkill(tiny_bundle, tmp_path):
    with Run(ideal_run(f"--bundle={tiny_bundle}", "--say=go", "--grasp=412,655"), tmp_path) as run:
        run.expect("console: http://127.0.0.1")
        run.expect("the arm is held")
        run.press("going to lunch", "hold")
        run.expect("operator: hold")
        run.press("g")
        run.expect("^moving")
        children = run.children()
        assert children.keys() == {"policy", "agent", "console"}
        children["console"].kill()
        run.expect("the console was killed by signal 9, and is restarting")
        children["agent"].kill()
        run.expect("hold: the Agent")
        run.expect("^moving")
        run.children()["policy"].suspend()
        run.process.kill()
        assert run.survivors() == []

    steps = records(tmp_path)
    assert [step.inputs.buttons for step in steps if step.inputs.buttons] == [("hold",), ("resume",)]
    armed = next(index for index, step in enumerate(steps) if "resume" in step.inputs.buttons)
    assert all(step.outputs.target is None for step in steps[:armed])
    assert {step.outputs.command.grasp for step in steps if step.outputs.command} == {(412, 655)}
    assert audit(only_recording(tmp_path)) == []

    recording = Recording(only_recording(tmp_path))
    with Policy.load(tiny_bundle, threads=1) as policy:
        result = replay(recording.entries(), recording.header.rules, policy)
        assert recording.cut and recording.header.bundle_hash == policy.bundle_hash
    assert result.chunks.actions and max(result.chunks.max_abs, result.targets.max_abs) <= 1e-5


TELLTALE = """
import sys
from twoam_runtime.cli.run import main
from twoam_runtime.robots.ideal import IdealArm
IdealArm.stop = lambda self: print("the arm was stopped", flush=True)
sys.exit(main())
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_arm_and_closes_the_recording(number, server, tmp_path):
    python, _, _, *arguments = ideal_run(f"--policy={server}", "--say=go", "--armed", "--no-console")
    with Run([python, "-c", TELLTALE, *arguments], tmp_path, preexec_fn=default_signals) as run:
        run.expect("^moving")
        run.children()
        run.process.send_signal(number)
        run.expect("the arm was stopped")
        run.expect("policy round trip")
        assert run.finish() == 128 + number and run.survivors() == []
    assert not any("Traceback" in line for line in run.lines)
    recording = Recording(only_recording(tmp_path))
    assert list(recording.entries("none")) and not recording.cut


def default_signals():
    """A shell ignores SIGINT in its background jobs, and so would the run."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_a_shadow_run_computes_targets_and_sends_none(server, tmp_path):
    arguments = f"--policy={server}", "--say=go", "--shadow", "--no-console", "--video=out/run.mp4"
    with Run(ideal_run(*arguments), tmp_path) as run:
        run.expect("^moving")
        run.press("home", "quit")
        assert run.finish() == 0
    steps = records(tmp_path)
    assert np.ptp([step.inputs.state for step in steps], axis=0).max() == 0
    assert any(step.outputs.target is not None and (step.outputs.target != step.inputs.state).any() for step in steps)
    with av.open(str(tmp_path / "out/run.mp4")) as video:
        assert sum(1 for _ in video.decode(video=0)) == len(steps)


def test_a_remote_policy_that_dies_stops_the_arm_before_its_chunk_ends(tiny_bundle, tmp_path):
    address = f"ipc://{tmp_path.parent}/p"
    with Run(module("twoam_runtime.cli.serve", f"--bundle={tiny_bundle}", f"--bind={address}", "--threads=1")) as serve:
        serve.expect("ready on")
        with Run(ideal_run(f"--policy={address}", "--say=go", "--armed", "--no-console"), tmp_path) as run:
            run.expect("^moving")
            serve.process.kill()
            run.expect("hold: .*(connection to the policy broke|closed the connection)")


def test_a_terminal_takes_single_keys_shows_a_status_line_and_is_restored(server, tmp_path):
    ours, theirs = pty.openpty()
    before = termios.tcgetattr(theirs)

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    def read_until(text, seen=b""):
        while text not in seen:
            seen += os.read(ours, 4096)

    os.write(ours, b"g")  # Typed too early, so it must not count.
    command = ideal_run(f"--policy={server}", "--say=go \x1b]0;owned\x07", "--no-console")
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, cwd=tmp_path, env=env, preexec_fn=take_terminal, **streams) as run:
        try:
            read_until(b"HELD | tick")
            os.write(ours, b"g")
            read_until(b"| go  ]0;owned")
            os.write(ours, b"q")
            read_until(b"recording: ")
            assert run.wait(30) == 0
        finally:
            run.kill()
    assert termios.tcgetattr(ours) == before
    assert [step.inputs.buttons for step in records(tmp_path) if step.inputs.buttons] == [("resume",)]


def test_a_world_runs_in_lockstep_to_its_horizon(server, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plugins, "find", lambda kind, name: lambda options, now: World(**options))
    arguments = f"--robot=toy --set=robot.horizon=40 --policy={server} --say=go --move=1,2 --no-hints --no-console"
    fast = "speed_m_s acceleration_m_s2 rotation_rad_s rotation_rad_s2"  # Or the chunks would play more slowly.
    assert main([*arguments.split(), *(f"--set=limits.{key}=1000" for key in fast.split())]) == 0
    assert re.search(r"40 ticks \(40 moving\).*\n40 steps\nrecording: ", capfd.readouterr().out)
    asked = [step.outputs for step in records(tmp_path) if step.outputs.ask_policy]
    assert [(outputs.tick, outputs.ask_policy.command) for outputs in asked] == [(0, GO), (16, GO), (32, GO)]


def test_a_child_that_lets_a_request_time_out_is_replaced(tmp_path):
    address, lines = f"ipc://{tmp_path.parent}/a", []
    view = AgentView("episode", 0, "", np.zeros((8, 8, 3), np.uint8), START)
    child = Child("the Agent", ["twoam_agent.cli", "--say=go", f"--bind={address}"], lines.append)
    with closing(child), Client(address, Decision) as client:
        child.wait_until_ready()
        (frozen,) = [process for process in psutil.Process().children() if f"--bind={address}" in process.cmdline()]
        frozen.suspend()
        with pytest.raises(Unreachable), child.expected_to_answer():
            client.call(view, 0.1)
        assert client.call(view, 90).command == GO
    assert not frozen.is_running() and lines == ["the Agent stopped answering, and is restarting"]


HARDWARE = """
[cameras]
agent_view = { kind = "video", path = "x.mp4" }
wrist_view = { kind = "video", path = "x.mp4" }
"""


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("", None, "choose a robot with --robot, or run twoam-doctor"),
        ("--robot=franka", None, "run twoam-doctor"),
        ("--robot=idael --bundle=x", None, "Did you mean `ideal`"),
        (
            "--robot=ideal --bundle=missing --no-console --agent=tcp://127.0.0.1:1",
            None,
            "policy server failed: .*missing",
        ),
        ("--robot=ideal --policy={server} --say=go --grasp=5,2000 --no-console", None, "the Agent failed: grasp point"),
        ("--robot=ideal --policy={server} --no-console", None, "nothing would give commands"),
        ("--robot=ideal --policy={server} --say=go --agent=vlm", None, "take the place of an Agent"),
        ("--robot=ideal --policy={server} --agent=vlm --no-console", None, "give --instruction"),
        ("--robot=ideal --policy={server} --lockstep", None, "cannot do. Run it in real time"),
        ("--robot=ideal --policy={server} --set=robot.imagesize=1", None, "Did you mean `image_size`"),
        ("--robot=ideal --policy={server} --set=limits.speed=1", None, "Did you mean `speed_m_s`"),
        ("--robot=ideal --policy={server} --record=twoam.toml/x", "", "cannot record: .*--no-record"),
        ("--robot=ideal --policy={server} --config=other.toml", None, "no config at .*other.toml. Run twoam-doctor"),
        ("--robot=ideal --policy={server} --hardware", "", "random weights may not drive hardware"),
        ("--robot=ideal --policy={server} --hardware --armed", "", "--armed is for simulated robots"),
        ("--robot=ideal --policy={server} --hardware", HARDWARE, "would drive a real arm blind"),
    ],
)
def test_a_mistake_ends_in_its_cause_and_remedy(arguments, config, message, server, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    if config is not None:
        Path("twoam.toml").write_text(config)
    if "--hardware" in arguments:
        monkeypatch.setattr(ideal, "RobotInfo", lambda name, **info: RobotInfo(name, **info | {"simulated": False}))
    assert main([*arguments.format(server=server).replace("--hardware", "").split(), "--seconds=0.1"]) == 1
    error = capfd.readouterr().err
    assert re.search(f"error: .*{message}", error) and "Traceback" not in error
    assert not Path("recordings").exists()


@pytest.mark.timing
def test_ticks_are_on_time_while_the_policy_and_the_recorder_are_busy(starter_bundle):
    metrics = measure_loop(starter_bundle, seconds=30)
    assert metrics.ms["tick lateness"].percentile(99) <= 2 and metrics.starved == 0
