"""twoam-agent: serve an Agent to the runtime."""

import os
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from twoam import plugins
from twoam.cli import command, keys_option, relay_options, say
from twoam.errors import InputError, TwoamError
from twoam.messages import HINTS, Command, Point
from twoam.steering import Agent, AgentView, Decision
from twoam_agent.options import given_vlm_options, vlm_options
from twoam_agent.simple import LanguageOnly, Relay


def _point(text: str) -> Point:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise click.BadParameter(f"`{text}` is not a point. Write it as X,Y, such as 412,655") from None
    return x, y


def _open_plugin(name: str, options_json: str) -> Agent:
    try:
        options = msgspec.json.decode(options_json, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(f"--options must be a JSON object: {error}") from None
    return plugins.find("agent", name)(options)


def _serve(agent: Agent, bind: str, keys: str | None) -> None:
    from twoam.wire import Server

    last_error = ""

    def decide(view: AgentView) -> Decision:
        nonlocal last_error
        try:
            decision = agent.decide(view)
        except TwoamError as error:
            if str(error) != last_error:  # The runtime asks again at once, and would flood the terminal.
                say(f"twoam-agent: {(last_error := str(error))}")
            raise
        last_error = ""
        return decision

    with Server(bind, AgentView, keys=keys) as server:
        say(f"twoam-agent: ready on {server.address}")
        server.serve(decide)


@command("twoam-agent")
@click.option("--bind", default="tcp://127.0.0.1:5556", metavar="ADDRESS", help="where to listen")
@keys_option
@click.option("--instruction", metavar="TEXT", help="the task, in place of the one that twoam-run sends")
@click.option("--no-hints", is_flag=True, help="send subtasks without points")
@click.option("--memory", metavar="DIR", help="where memory is kept (default: ~/.local/state/twoam/agent)")
@click.option("--probe", "image", type=Path, metavar="IMAGE", help="print and draw one round's command for a picture")
@click.option("--out", type=Path, metavar="FILE", help="where --probe saves its drawing (default: ./IMAGE.probe.png)")
@vlm_options
@relay_options(point=_point)
@click.option("--plugin", metavar="NAME", help="in place of a VLM, an Agent from the twoam.agents entry point")
@click.option("--options", default="{}", envvar="TWOAM_AGENT_OPTIONS", metavar="JSON", help="the plug-in's options")
def main(
    bind: str,
    keys: str | None,
    instruction: str | None,
    no_hints: bool,
    memory: str | None,
    image: Path | None,
    out: Path | None,
    plugin: str | None,
    options: str,
    **given: Any,
) -> None:
    """Keep the task's memory, and answer each view from the robot with one command."""
    fixed = {key: value for key in ("say", *HINTS) if (value := given.pop(key)) is not None}
    vlm = given_vlm_options(**given)
    if bool(fixed) + bool(plugin) + ("url" in vlm) > 1:
        raise InputError("choose one Agent: --vlm, --plugin, or --say with its points")
    if fixed and no_hints and not fixed.get("say"):
        raise InputError("--no-hints leaves nothing of this command. Add --say")
    agent: Agent
    if fixed or plugin:
        agent = _open_plugin(plugin, options) if plugin else Relay(Command(fixed.pop("say", None), **fixed))
        agent = LanguageOnly(agent) if no_hints else agent
    else:
        from twoam_agent.vlm import open_agent

        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "twoam", "agent")
        memory = None if image else memory or str(state)
        agent = open_agent(vlm | {"instruction": instruction, "hints": not no_hints, "memory": memory})
    if image:
        from twoam_agent.probe import probe

        probe(agent, image, out or Path(f"{image.stem}.probe.png"))
    else:
        _serve(agent, bind, keys)


if __name__ == "__main__":
    sys.exit(main())
