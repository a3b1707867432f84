"""twoam-doctor: check a machine and its rig."""

import sys
from pathlib import Path

import click

from twoam.cli import command, exclusive, say

STYLES = {"ok": "green", "skip": "dim", "warn": "yellow", "FAIL": "bold red"}


@command("twoam-doctor")
@click.option("--config", "file", type=Path, default="twoam.toml", metavar="FILE")
@click.option("--bundle", metavar="DIR", help="on a machine that only serves: check it and this bundle, with no config")
@click.option("--snapshots", type=Path, default="snapshots", metavar="DIR", help="where the cameras' pictures go")
def main(file: Path, bundle: str | None, snapshots: Path) -> int:
    """Write a starter config if there is none, then check this machine and all that the config names.

    It never moves the arm.
    """
    exclusive("--config", "--bundle")

    from rich.console import Console
    from rich.text import Text

    from twoam_runtime import doctor
    from twoam_runtime.operator.display import printable
    from twoam_runtime.run import config

    if bundle is not None:
        rig = config.Config(policy=config.PolicyConfig(bundle=bundle))
    else:
        if doctor.write_starter(file):
            say(f"Wrote {file}. Fill in its empty values, then run twoam-doctor again.")
        rig = config.load(file)
    console, failures = Console(), 0
    for name, (status, text) in doctor.examine(rig, snapshots):
        console.print(Text.assemble((f"{status:<6}", STYLES[status]), f"{name:<12}{printable(text)}"), soft_wrap=True)
        failures += status == "FAIL"
    say(f"{failures} of the checks failed." if failures else "No check failed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
