"""twoam-demos: record demonstrations for the starter."""

from pathlib import Path

import click

from twoam.cli import NATURAL, POSITIVE, command, say


@command("twoam-demos")
@click.option(
    "--out", type=Path, required=True, metavar="DIR", help="one file an episode; those already there are kept"
)
@click.option("--episodes", type=POSITIVE, default=100, metavar="N")
@click.option("--seed", type=NATURAL, default=0, metavar="N")
@click.option("--jobs", type=POSITIVE, metavar="N", help="processes (default: one a core)")
@click.option("--whole-tasks", is_flag=True, help="the ten tasks in turn, in place of random moves")
def main(out: Path, episodes: int, seed: int, jobs: int | None, whole_tasks: bool) -> None:
    """Record random pick-and-place moves in the LIBERO-Mem scenes, for the starter's recipe to label."""
    from twoam_train.starter.demos import record_missing

    record_missing(out, episodes, seed, jobs, whole_tasks)
    say(f"{episodes} episodes are in {out}")
