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

_WITH_LEDGER = ("vlm", "local")


def _point(text: str) -> Point:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        raise click.BadParameter(f"`{text}` is not a point. Write it as X,Y, such as 412,655") from None
    return x, y


def _options(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise InputError(f"--options must be a JSON object: {error}") from None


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
@click.option("--plan", metavar="FILE", help="stages that you wrote, for the VLM or the local Agent")
@click.option("--eyes", metavar="FILE", help="the local Agent's eyes (default: those for LIBERO-Mem)")
@click.option("--no-hints", is_flag=True, help="send subtasks without points")
@click.option("--memory", metavar="DIR", help="where memory is kept (default: ~/.local/state/twoam/agent)")
@click.option("--probe", "image", type=Path, metavar="IMAGE", help="print and draw one round's command for a picture")
@click.option("--out", type=Path, metavar="FILE", help="where --probe saves its drawing (default: ./IMAGE.probe.png)")
@vlm_options
@relay_options(point=_point)
@click.option(
    "--agent", "--plugin", "plugin", metavar="NAME", help="vlm (the default), local, instruction or a plug-in"
)
@click.option("--options", default="{}", envvar="TWOAM_AGENT_OPTIONS", metavar="JSON", help="the plug-in's options")
def main(
    bind: str,
    keys: str | None,
    instruction: str | None,
    plan: str | None,
    eyes: str | None,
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
    name = (plugin or ("local" if eyes else "vlm")).strip()
    name = name.lower() if name.lower() in (*_WITH_LEDGER, "instruction") else name
    if (fixed and (plugin or "url" in vlm)) or ("url" in vlm and name not in _WITH_LEDGER):
        raise InputError("choose one Agent: --vlm, --agent, or --say with its points")
    if (plan and (fixed or name not in _WITH_LEDGER)) or (eyes and (fixed or name != "local")):
        raise InputError("--plan is for --agent vlm or local, and --eyes for --agent local")
    if fixed and no_hints and not fixed.get("say"):
        raise InputError("--no-hints leaves nothing of this command. Add --say")
    agent: Agent
    if fixed:
        agent = Relay(Command(fixed.pop("say", None), **fixed))
    else:
        chosen = {"instruction": instruction, "plan": plan, "eyes": eyes}
        own = {key: value for key, value in chosen.items() if value is not None}
        settings = _options(options) | (own if name in (*_WITH_LEDGER, "instruction") else {})
        if name in _WITH_LEDGER:
            state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "twoam", "agent")
            folder = None if image else memory or settings.get("memory", str(state))
            settings |= vlm | {"memory": folder} | ({"hints": False} if no_hints else {})
        agent = plugins.find("agent", name)(settings)
    agent = LanguageOnly(agent) if no_hints else agent
    if image:
        from twoam_agent.probe import probe

        probe(agent, image, out or Path(f"{image.stem}.probe.png"))
    else:
        _serve(agent, bind, keys)


if __name__ == "__main__":
    sys.exit(main())
