"""twoam-keys: make the secrets that links between machines need."""

import sys
from pathlib import Path

import click

from twoam.cli import command, say


@command("twoam-keys")
@click.argument("folder", type=Path, metavar="DIR")
def main(folder: Path) -> None:
    """Make keys for links between machines, in a new folder DIR to copy to each machine."""
    from twoam.wire import keys

    folder = folder.expanduser()
    keys.create(folder)
    say(f"Wrote {folder}. Whoever holds it can steer the robot, so copy it privately to each machine.")
    say(f'Give servers `--keys {folder}`, and set keys = "{folder}" under [policy] or [agent] in twoam.toml.')


if __name__ == "__main__":
    sys.exit(main())
