"""twoam-serve: answer requests for chunks."""

import sys
import time
from contextlib import closing

import click

from twoam.cli import command, keys_option, say
from twoam_runtime import Policy, serve
from twoam_runtime.cli.options import ENGINE, threads_option


@command("twoam-serve")
@click.option("--bundle", required=True, metavar="DIR", help="a folder from twoam-export, or a Hugging Face repository")
@click.option("--bind", metavar="ADDRESS", help="default: tcp://127.0.0.1:5555, or ws://127.0.0.1:8000 for a websocket")
@click.option("--protocol", type=click.Choice(serve.DEFAULT_ADDRESS, case_sensitive=False), default="twoam")
@click.option("--engine", type=ENGINE, default="auto")
@threads_option
@keys_option
def main(bundle: str, bind: str | None, protocol: str, engine: str, threads: int | None, keys: str | None) -> None:
    """Serve a bundle's policy to other processes."""
    address = bind or serve.DEFAULT_ADDRESS[protocol]
    # A trial: a bad address shows before the long load, and the port stays shut until the policy is warm.
    serve.bind(protocol, address, keys).close()
    say(f"twoam-serve: loading {bundle}")
    began = time.monotonic()
    with (
        Policy.load(bundle, engine, threads) as policy,
        closing(serve.bind(protocol, address, keys)) as server,
    ):
        chosen = "auto chose" if engine == "auto" else "running"
        say(f"twoam-serve: {chosen} {policy.description}; warm after {time.monotonic() - began:.1f} s")
        if policy.contract.weights == "random":
            say("twoam-serve: these weights are random, so the actions mean nothing")
        server.serve(policy, lambda: say(f"twoam-serve: ready on {server.address} ({protocol} protocol)"))


if __name__ == "__main__":
    sys.exit(main())
