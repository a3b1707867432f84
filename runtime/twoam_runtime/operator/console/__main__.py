"""The console's process."""

import os
import sys
import threading

import click

from twoam.cli import command, say
from twoam.operator import TOKEN_VARIABLE, ConsoleAccess, Poll, Status


@command("python -m twoam_runtime.operator.console")
@click.option("--bind", required=True, metavar="ADDRESS", help="where to listen for the runtime")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="the page's port on 127.0.0.1; 0 is any free one"
)
def main(bind: str, port: int) -> None:
    """Serve the operator's console. twoam-run starts this, and prints the page's address."""
    from twoam.wire import Server
    from twoam_runtime.operator.console.relay import Relay
    from twoam_runtime.operator.console.web import PageServer

    given = os.environ.get(TOKEN_VARIABLE)
    relay = Relay()
    with (
        PageServer(relay, ConsoleAccess(port, given) if given else ConsoleAccess(port)) as page,
        Server(bind, Status | Poll) as link,
    ):
        threading.Thread(target=page.serve_forever, daemon=True).start()
        say(f"console: ready on {link.address}" + ("" if given else f". Open {page.access.url}"))
        link.serve(relay.exchange)


if __name__ == "__main__":
    sys.exit(main())
