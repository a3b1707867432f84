"""twoam-run: drive a robot with a policy and an Agent, behind the guard."""

import argparse
import math
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twoam.cli import command, say
from twoam.errors import InputError
from twoam.messages import HINTS


def _parser() -> argparse.ArgumentParser:
    """An option whose destination has a dot sets that key of the config."""
    parser = argparse.ArgumentParser(prog="twoam-run", description=__doc__, allow_abbrev=False)
    off: dict[str, Any] = {"action": "store_false", "default": None}
    add = parser.add_argument
    add("--config", type=Path, metavar="FILE", help="default: twoam.toml in the working folder, if there is one")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change the config, as in robot.task=3")
    add("--robot", dest="robot.name", metavar="NAME", help="franka, libero, ideal, or a plug-in")

    group = parser.add_argument_group("policy")
    add = group.add_mutually_exclusive_group().add_argument
    add("--bundle", dest="policy.bundle", metavar="DIR", help="start a server for this bundle")
    add("--policy", dest="policy.address", metavar="ADDRESS", help="use a running server: tcp://… or openpi://…")
    group.add_argument("--engine", dest="policy.engine", metavar="NAME", help="the bundle's engine (default: auto)")
    group.add_argument("--keys", metavar="DIR", help="a folder made by twoam-keys, for peers at an address")

    add = parser.add_argument_group("Agent").add_argument
    add(
        "--agent",
        dest="agent.name",
        metavar="NAME",
        help="vlm, console (the default), scripted, a plug-in or an address",
    )
    add("--instruction", dest="agent.instruction", metavar="TEXT", help="the task (default: the simulator's own)")
    add("--vlm", dest="agent.options.url", metavar="URL", help="the VLM Agent's OpenAI-compatible server")
    add("--model", dest="agent.options.model", metavar="NAME", help="the model's name on that server")
    add("--dialect", dest="agent.options.dialect", metavar="qwen|gemini|pixels", help="how that model writes a point")
    add("--no-hints", dest="agent.hints", help="give the policy subtasks without points", **off)
    add("--say", metavar="TEXT", help="in place of an Agent, repeat this subtask")
    for hint in HINTS:
        add(f"--{hint}", metavar="X,Y", help=f"in place of an Agent, repeat this {hint} point, from 0 to 1000")

    group = parser.add_argument_group("this run")
    add = group.add_mutually_exclusive_group().add_argument
    text = "a simulator waits for each round and chunk (its default, unless the console gives the commands)"
    add("--lockstep", dest="pacing.lockstep", action="store_true", default=None, help=text)
    add("--real-time", dest="pacing.lockstep", help="nothing waits, as on hardware", **off)
    add = group.add_argument
    add("--seconds", type=float, default=math.inf, metavar="S", help="end after this much of the robot's time")
    add("--shadow", action="store_true", help="run everything, and send nothing to the robot")
    add("--armed", action="store_true", help="do not start held (simulated robots only)")
    add("--video", type=Path, metavar="FILE", help="write an MP4 with the hints drawn")
    add("--record", dest="recording.folder", metavar="DIR", help="where the recording goes (default: recordings)")
    add("--no-record", dest="recording.enabled", help="make no recording", **off)
    add("--no-console", dest="console.enabled", help="serve no web page", **off)
    return parser


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    from twoam_runtime.run.config import parse_change

    changes = dict(map(parse_change, args.set))
    changes |= {key: value for key, value in vars(args).items() if "." in key and value is not None}
    if args.keys is not None:
        changes |= {"policy.keys": args.keys, "agent.keys": args.keys}
    if any(getattr(args, f"agent.options.{name}") for name in ("url", "model", "dialect")):
        changes.setdefault("agent.name", "vlm")
    if changes.keys() & {"policy.bundle", "policy.address"}:  # Either replaces whichever the file has.
        changes = {"policy.bundle": None, "policy.address": None} | changes
    return changes


@command
def main(argv: Sequence[str] | None) -> int:
    args = _parser().parse_args(argv)
    relay = [f"--{name}={value}" for name in ("say", *HINTS) if (value := getattr(args, name)) is not None]
    changes = _changes(args)
    if relay and "agent.name" in changes:
        raise InputError("--say and its points take the place of an Agent. Leave out --agent and --vlm")
    if not args.seconds > 0:
        raise InputError(f"--seconds must be above 0, not {args.seconds}")

    from twoam_runtime.operator.display import print_metrics
    from twoam_runtime.run import config
    from twoam_runtime.run.runner import Options, Runner

    options = Options(relay, args.seconds, args.video, args.shadow, args.armed)
    runner = Runner(config.for_run(args.config, changes, say), options)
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
