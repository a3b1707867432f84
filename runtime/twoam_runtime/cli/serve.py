"""twoam-serve: answer requests for chunks."""

import functools
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import click

from twoam import plugins
from twoam.cli import POSITIVE, command, keys_option, say
from twoam.config import apply_change, parse_change
from twoam.errors import InputError
from twoam.spec import Contract
from twoam_runtime import Policy, serve
from twoam_runtime.cli.options import ENGINE, threads_option
from twoam_runtime.run.processes import LEDGER_AGENTS
from twoam_runtime.serve.episode import ServedAgent

_CANNOT_SERVE = {
    "scripted": "reads the truth of twoam's own simulator, which no client sends",
    "console": "is an operator at twoam-run's console",
}


@command("twoam-serve")
@click.option("--bundle", required=True, metavar="DIR", help="a folder from twoam-export, or a Hugging Face repository")
@click.option("--bind", metavar="ADDRESS", help="default: tcp://127.0.0.1:5555, or ws://127.0.0.1:8000 for a websocket")
@click.option("--protocol", type=click.Choice(serve.DEFAULT_ADDRESS, case_sensitive=False), default="twoam")
@click.option("--engine", type=ENGINE, default="auto")
@threads_option
@keys_option
@click.option("--agent", "name", type=str.lower, metavar="NAME", help="steer it: local, vlm, instruction or a plug-in")
@click.option("--plan", metavar="FILE", help="stages that you wrote, for the local Agent or a VLM")
@click.option("--vlm", "url", metavar="URL", help="the VLM Agent's OpenAI-compatible server")
@click.option("--model", metavar="NAME", help="the model's name on that server")
@click.option("--dialect", type=str.lower, metavar="qwen|gemini|pixels", help="how that model writes a point")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="any other option of the Agent")
@click.option("--no-hints", is_flag=True, help="give the policy the Agent's subtasks without points")
@click.option("--actions", type=POSITIVE, metavar="N", help="how many of a chunk's play between the Agent's rounds")
def main(
    bundle: str, bind: str | None, protocol: str, engine: str, threads: int | None, keys: str | None, **given: Any
) -> None:
    """Serve a bundle's policy to other processes, by itself or under an Agent."""
    address, agent = bind or serve.DEFAULT_ADDRESS[protocol], _agent(**given)
    # A trial: a bad address shows before the long load, and the port stays shut until the policy is warm.
    serve.bind(protocol, address, keys, agent).close()
    say(f"twoam-serve: loading {bundle}")
    began = time.monotonic()
    with (
        Policy.load(bundle, engine, threads) as policy,
        closing(serve.bind(protocol, address, keys, agent)) as server,
    ):
        if agent is not None:
            _check(agent, policy.contract)
        chosen = "auto chose" if engine == "auto" else "running"
        say(f"twoam-serve: {chosen} {policy.description}; warm after {time.monotonic() - began:.1f} s")
        if policy.contract.weights == "random":
            say("twoam-serve: these weights are random, so the actions mean nothing")
        server.serve(policy, lambda: say(f"twoam-serve: ready on {server.address} ({protocol} protocol)"))


def _agent(
    name: str | None, settings: Sequence[str], no_hints: bool, actions: int | None, **flags: str | None
) -> ServedAgent | None:
    """Mistakes in its options end here, before the policy loads."""
    options: dict[str, Any] = {}
    for setting in settings:
        apply_change(options, *parse_change(setting))
    options |= {key: value for key, value in flags.items() if value is not None}
    if name is None and options.keys() & {"url", "model", "dialect", "plan"}:
        name = "vlm" if options.keys() & {"url", "model", "dialect"} else "local"
    if name is None:
        if options or no_hints or actions:
            raise InputError("--set, --no-hints and --actions are for an Agent. Add one, such as --agent local")
        return None
    if reason := "keeps one memory for all its clients" if "://" in name else _CANNOT_SERVE.get(name):
        raise InputError(f"the Agent `{name}` cannot be served: it {reason}. Use --agent local or --agent vlm")
    if no_hints and name in LEDGER_AGENTS:
        options["hints"] = False  # A VLM is then asked for no points.
    open_agent = functools.partial(plugins.find("agent", name), options)
    open_agent()
    return ServedAgent(name, open_agent, not no_hints, actions, lambda text: say(f"twoam-serve: {text}"))


def _check(agent: ServedAgent, contract: Contract) -> None:
    if not contract.drives_robots:
        raise InputError(
            "this bundle's actions are raw, so an Agent could not hold the arm. Export it with its --embodiment"
        )
    if (agent.actions or 0) > contract.horizon:
        raise InputError(f"--actions is {agent.actions}, and this policy's chunks have {contract.horizon}")
    if agent.hints and not contract.takes_hints:
        say("twoam-serve: this policy takes language only, so the Agent's hints are dropped")


if __name__ == "__main__":
    sys.exit(main())
