"""twoam-doctor: write a starter config if there is none, then check this machine and all that the config names."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from twoam.cli import command, say

STYLES = {"ok": "green", "skip": "dim", "warn": "yellow", "FAIL": "bold red"}


@command
def main(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="twoam-doctor", description=__doc__, epilog="It never moves the arm.")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--config", type=Path, default=Path("twoam.toml"), metavar="FILE", help="default: %(default)s")
    add("--bundle", metavar="DIR", help="on a machine that only serves: check it and this bundle, with no config")
    text = "where the cameras' pictures go (default: %(default)s)"
    parser.add_argument("--snapshots", type=Path, default=Path("snapshots"), metavar="DIR", help=text)
    args = parser.parse_args(argv)

    from rich.console import Console
    from rich.text import Text

    from twoam_runtime import doctor
    from twoam_runtime.operator.display import printable
    from twoam_runtime.run import config

    if args.bundle is not None:
        rig = config.Config(policy=config.PolicyConfig(bundle=args.bundle))
    else:
        if doctor.write_starter(args.config):
            say(f"Wrote {args.config}. Fill in its empty values, then run twoam-doctor again.")
        rig = config.load(args.config)
    console, failures = Console(), 0
    for name, (status, text) in doctor.examine(rig, args.snapshots):
        console.print(Text.assemble((f"{status:<6}", STYLES[status]), f"{name:<12}{printable(text)}"), soft_wrap=True)
        failures += status == "FAIL"
    say(f"{failures} of the checks failed." if failures else "No check failed.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
