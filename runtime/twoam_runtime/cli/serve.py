"""twoam-serve: answer requests for chunks."""

import argparse
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import get_args

from twoam.bundle import EngineName
from twoam.cli import command, positive, say
from twoam_runtime import Policy, serve


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="twoam-serve", description="Serve a bundle's policy to other processes.")
    add = parser.add_argument
    add("--bundle", required=True, metavar="DIR", help="a folder from twoam-export, or a Hugging Face repository")
    add("--bind", metavar="ADDRESS", help="default: tcp://127.0.0.1:5555, or ws://127.0.0.1:8000 for a websocket")
    add("--protocol", choices=serve.DEFAULT_ADDRESS, default="twoam", type=str.lower, help="default: twoam")
    add("--engine", choices=["auto", *get_args(EngineName)], default="auto", help="default: auto")
    add("--threads", type=positive, metavar="N", help="CPU threads for the engine (default: every core)")
    add("--keys", metavar="DIR", help="a folder from twoam-keys, required to bind beyond loopback")
    return parser


@command
def main(argv: Sequence[str] | None) -> None:
    args = _parser().parse_args(argv)
    address = args.bind or serve.DEFAULT_ADDRESS[args.protocol]
    # A trial: a bad address shows before the long load, and the port stays shut until the policy is warm.
    serve.bind(args.protocol, address, args.keys).close()
    say(f"twoam-serve: loading {args.bundle}")
    began = time.monotonic()
    with (
        Policy.load(args.bundle, args.engine, args.threads) as policy,
        closing(serve.bind(args.protocol, address, args.keys)) as server,
    ):
        chosen = "auto chose" if args.engine == "auto" else "running"
        say(f"twoam-serve: {chosen} {policy.description}; warm after {time.monotonic() - began:.1f} s")
        if policy.contract.weights == "random":
            say("twoam-serve: these weights are random, so the actions mean nothing")
        server.serve(policy, lambda: say(f"twoam-serve: ready on {server.address} ({args.protocol} protocol)"))


if __name__ == "__main__":
    sys.exit(main())
