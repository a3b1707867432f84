"""twoam-run: drive a robot with a policy and an Agent, behind the guard."""

import math
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from twoam.cli import command, exclusive, keys_option, relay_options, say
from twoam.config import parse_change
from twoam.errors import InputError
from twoam.messages import HINTS

CONFIG_KEYS = {
    "robot": ["robot.name"],
    "bundle": ["policy.bundle"],
    "policy": ["policy.address"],
    "engine": ["policy.engine"],
    "keys": ["policy.keys", "agent.keys"],
    "agent": ["agent.name"],
    "instruction": ["agent.instruction"],
    "plan": ["agent.options.plan"],
    "vlm": ["agent.options.url"],
    "model": ["agent.options.model"],
    "dialect": ["agent.options.dialect"],
    "record": ["recording.folder"],
}
"""The keys of the config that each option sets to its value."""
SWITCHES = {
    "lockstep": ("pacing.lockstep", True),
    "real_time": ("pacing.lockstep", False),
    "no_hints": ("agent.hints", False),
    "no_record": ("recording.enabled", False),
    "no_console": ("console.enabled", False),
}
"""The key that each flag sets, and to what."""


def _changes(settings: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
    changes = dict(map(parse_change, settings))
    changes |= {key: given[name] for name, keys in CONFIG_KEYS.items() if given[name] is not None for key in keys}
    changes |= dict(change for name, change in SWITCHES.items() if given[name])
    if given["vlm"] or given["model"] or given["dialect"]:
        changes.setdefault("agent.name", "vlm")
    if changes.keys() & {"policy.bundle", "policy.address"}:  # Either replaces whichever the file has.
        changes = {"policy.bundle": None, "policy.address": None} | changes
    return changes


@command("twoam-run")
@click.option("--config", "file", type=Path, metavar="FILE", help="default: twoam.toml here, if there is one")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="change the config, as in robot.task=3")
@click.option("--robot", metavar="NAME", help="franka, libero, ideal, or a plug-in")
@click.option("--bundle", metavar="DIR", help="start a server for this bundle")
@click.option("--policy", metavar="ADDRESS", help="use a running server: tcp://… or openpi://…")
@click.option("--engine", metavar="NAME", help="the bundle's engine (default: auto)")
@keys_option
@click.option(
    "--agent", metavar="NAME", help="console (default), local, vlm, instruction, scripted, a plug-in or an address"
)
@click.option("--instruction", metavar="TEXT", help="the task (default: the simulator's own)")
@click.option("--plan", metavar="FILE", help="stages that you wrote, for the local Agent or a VLM")
@click.option("--vlm", metavar="URL", help="the VLM Agent's OpenAI-compatible server")
@click.option("--model", metavar="NAME", help="the model's name on that server")
@click.option("--dialect", metavar="qwen|gemini|pixels", help="how that model writes a point")
@click.option("--no-hints", is_flag=True, help="give the policy subtasks without points")
@relay_options(point=str)  # twoam-agent reads the points.
@click.option(
    "--lockstep",
    is_flag=True,
    help="a simulator waits for each round and chunk (its default, unless the console gives the commands)",
)
@click.option("--real-time", is_flag=True, help="nothing waits, as on hardware")
@click.option("--seconds", type=float, default=math.inf, metavar="S", help="end after this much of the robot's time")
@click.option(
    "--teach", is_flag=True, help="no policy: move the arm by SpaceMouse, gamepad or keyboard, in the console"
)
@click.option("--guide", is_flag=True, help="no policy: move the arm by hand, with the gripper on a key")
@click.option("--shadow", is_flag=True, help="run everything, and send nothing to the robot")
@click.option("--armed", is_flag=True, help="do not start held (simulated robots only)")
@click.option("--video", type=Path, metavar="FILE", help="write an MP4 with the hints drawn")
@click.option("--record", metavar="DIR", help="where the recording goes (default: recordings)")
@click.option("--no-record", is_flag=True, help="make no recording")
@click.option("--no-console", is_flag=True, help="serve no web page")
def main(
    file: Path | None,
    settings: Sequence[str],
    seconds: float,
    teach: bool,
    guide: bool,
    shadow: bool,
    armed: bool,
    video: Path | None,
    **given: Any,
) -> int:
    """Drive a robot with a policy and an Agent, behind the guard."""
    exclusive("--bundle", "--policy")
    exclusive("--lockstep", "--real-time")
    for other in (
        "--bundle",
        "--policy",
        "--agent",
        "--plan",
        "--vlm",
        "--lockstep",
        "--say",
        *(f"--{hint}" for hint in HINTS),
    ):
        exclusive("--teach", "--guide", other)
    relay = [f"--{name}={given[name]}" for name in ("say", *HINTS) if given[name] is not None]
    changes = _changes(settings, given)
    if teach or guide:
        changes["pacing.lockstep"] = False
    if relay and changes.keys() & {"agent.name", "agent.options.plan"}:
        raise InputError("--say and its points take the place of an Agent. Leave out --agent, --plan and --vlm")
    if not seconds > 0:
        raise InputError(f"--seconds must be above 0, not {seconds}")

    from twoam_runtime.operator.display import print_metrics
    from twoam_runtime.run import config
    from twoam_runtime.run.runner import Options, Runner

    options = Options(relay, seconds, video, shadow, armed, teach="device" if teach else "hand" if guide else None)
    runner = Runner(config.for_run(file, changes, say), options)
    previous = signal.signal(signal.SIGHUP, lambda number, _: sys.exit(128 + number))  # The terminal was closed.
    try:
        runner.run()
    finally:
        signal.signal(signal.SIGHUP, previous)
        if runner.metrics.ticks:
            print_metrics(runner.metrics)
        for line in runner.results:
            print(line)
    if runner.fault is not None:
        say(f"error: the run ended in a fault: {runner.fault}")
    return int(runner.fault is not None)


if __name__ == "__main__":
    sys.exit(main())
