"""twoam-demos: record demonstrations for the starter."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from twoam.cli import command, positive, say
from twoam_sim.cli import seed


@command
def main(argv: Sequence[str] | None) -> None:
    parser = argparse.ArgumentParser(
        prog="twoam-demos",
        description="Record random pick-and-place moves in the LIBERO-Mem scenes, for the starter's recipe to label.",
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="one file an episode; those already there are kept")
    add("--episodes", type=positive, default=100, metavar="N", help="default: %(default)s")
    add("--seed", type=seed, default=0, metavar="N", help="default: %(default)s")
    add("--jobs", type=positive, metavar="N", help="processes (default: one a core)")
    args = parser.parse_args(argv)

    from twoam_train.starter.demos import record_missing

    record_missing(args.out, args.episodes, args.seed, args.jobs)
    say(f"{args.episodes} episodes are in {args.out}")
