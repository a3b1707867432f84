"""twoam-train: demonstrations to a checkpoint."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from twoam.cli import POSITIVE, command, exclusive, say
from twoam.errors import InputError

REVIEW_EPISODES, SAMPLES = 3, 256


@command("twoam-train")
@click.argument("name", metavar="CONFIG")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="such as train.steps=100")
@click.option("--out", type=Path, metavar="DIR", help="train, and write DIR/model.pt; resumes the run in DIR")
@click.option("--eyes", type=Path, metavar="FILE.onnx", help="or train the eyes of --agent local, from the same labels")
@click.option("--review", "video", type=Path, metavar="FILE.mp4", help="or draw the labels over the demonstrations")
@click.option("--samples", type=Path, metavar="FILE.npz", help="or write samples for twoam-export --calibrate")
@click.option("--lerobot", type=Path, metavar="DIR", help="or write the episodes as a LeRobot v3 data set")
@click.option(
    "--count",
    type=POSITIVE,
    metavar="N",
    help=f"episodes of each set to review ({REVIEW_EPISODES}), or samples to write ({SAMPLES})",
)
def main(
    name: str,
    settings: Sequence[str],
    out: Path | None,
    eyes: Path | None,
    video: Path | None,
    samples: Path | None,
    lerobot: Path | None,
    count: int | None,
) -> int:
    """Train an Action Model on demonstrations.

    CONFIG is a TOML file, or a config that ships with twoam: starter, small, paper-4b.
    """
    exclusive("--out", "--eyes", "--review", "--samples", "--lerobot", required=True)
    if count and (out or eyes or lerobot):
        raise InputError("--count is for --review or --samples. To train, use --set train.steps=N")

    from twoam_train.config import load_config

    config = load_config(name, settings)
    if out:
        from twoam_train.trainer import train

        return 0 if train(config, out) else 128 + signal.SIGINT

    if eyes:
        from twoam_train.eyes.trainer import train_eyes

        train_eyes(config, eyes)
        say(f"saved {eyes}")
        return 0

    if lerobot:
        from twoam_train.lerobot_export.export import export_lerobot

        export_lerobot(config, lerobot)
        say(f"saved {lerobot}")
        return 0

    from twoam_train import review

    contract = config.final_contract()
    if video:
        review.write_overlay(video, config.data, contract, count or REVIEW_EPISODES)
    elif samples:
        review.write_samples(samples, config, contract, count or SAMPLES)
    say(f"saved {video or samples}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
