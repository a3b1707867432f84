"""Options that the commands which export, build, serve and time a bundle share."""

import re
from typing import get_args

import click

from twoam.bundle import EngineName
from twoam.cli import POSITIVE
from twoam_runtime.engines.gpu import SM_OF

ENGINE = click.Choice(["auto", *get_args(EngineName)])
threads_option = click.option(
    "--threads", type=POSITIVE, metavar="N", help="the engine's CPU threads (default: every core)"
)


def parse_sm(text: str) -> int:
    """A GPU's name or `smNN` as a compute capability."""
    if match := re.fullmatch(r"sm(\d{2,3})", text.lower()):
        return int(match[1])
    if text.lower() not in SM_OF:
        raise click.BadParameter(f"choose from {', '.join(SM_OF)}, or give a compute capability such as sm89")
    return SM_OF[text.lower()]
