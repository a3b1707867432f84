"""Serve the operator's console. twoam-run starts this, and prints the page's address."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence

from twoam.cli import command, say
from twoam.errors import InputError
from twoam.operator import TOKEN_VARIABLE, ConsoleAccess, Status


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(prog="python -m twoam_runtime.operator.console", description=__doc__)
    parser.add_argument("--bind", required=True, metavar="ADDRESS", help="where to listen for the runtime")
    parser.add_argument("--port", type=int, default=0, help="the page's port on 127.0.0.1 (default: any free one)")
    args = parser.parse_args(argv)
    if not 0 <= args.port < 1 << 16:
        raise InputError(f"--port must be from 0 to 65535, not {args.port}")

    from twoam.wire import Server
    from twoam_runtime.operator.console.relay import Relay
    from twoam_runtime.operator.console.web import PageServer

    given = os.environ.get(TOKEN_VARIABLE)
    relay = Relay()
    with (
        PageServer(relay, ConsoleAccess(args.port, given) if given else ConsoleAccess(args.port)) as page,
        Server(args.bind, Status) as link,
    ):
        threading.Thread(target=page.serve_forever, daemon=True).start()
        say(f"console: ready on {link.address}" + ("" if given else f". Open {page.access.url}"))
        link.serve(relay.exchange)


if __name__ == "__main__":
    sys.exit(main())
