"""`twoam-export`: a checkpoint to a bundle."""

import gc
import os
import sys
import time
from pathlib import Path
from typing import Any, get_args

import click

from twoam.bundle import Bundle, Precision
from twoam.cli import POSITIVE, command, say
from twoam.config import parse_change
from twoam_runtime.cli.options import ENGINE, parse_sm
from twoam_runtime.engines import gpu

DEVICE = click.Choice(["auto", "cpu", "cuda"])
PRECISION = click.Choice(["auto", *get_args(Precision)])


@command("twoam-export")
@click.option("--ckpt", required=True, help="a file, folder or Hugging Face id; starter; or random:4b|pi05|smolvla")
@click.option("--out", type=Path, default="model.twoam", metavar="DIR")
@click.option("--engine", type=ENGINE, default="auto", help="auto: the fastest on this machine")
@click.option("--device", type=DEVICE, default="auto", help="auto: a GPU if the engine finds one")
@click.option("--precision", type=PRECISION, default="auto", help="auto: the target's fastest that passes the gate")
@click.option("--gpu", "sm", type=parse_sm, metavar="NAME", help=f"another GPU: {', '.join(gpu.SM_OF)}, or e.g. sm89")
@click.option("--calibrate", type=Path, metavar="FILE", help="real samples: a recording, or an .npz from twoam-train")
@click.option("--samples", type=POSITIVE, metavar="N", help="calibrate on N, gate on N more (default: 8; 2 for a 4B)")
@click.option("--embodiment", metavar="NAME|FILE", help="an imported model's robot: libero, droid, so101 or a TOML")
@click.option("--tokenizer", metavar="DIR_OR_ID", help="π0, π0.5, SmolVLA: a tokenizer, in place of the one it names")
@click.option("--openpi-config", metavar="NAME|FILE", help="openpi: its training config, such as pi05_droid, or a TOML")
@click.option("--lerobot-version", metavar="X.Y", help="π0, π0.5: the LeRobot that trained it, if older than 0.5.1")
@click.option("--backbone", metavar="DIR_OR_ID", help="StarVLA, SmolVLA: a backbone's config, in place of its own")
@click.option("--conventions", type=click.Choice(["libero", "raw"]), help="StarVLA: how to read its images and actions")
@click.option("--starvla", multiple=True, metavar="KEY=VALUE", help="StarVLA: what its files leave open; repeatable")
def main(
    ckpt: str,
    out: Path,
    engine: str,
    device: str,
    precision: str,
    sm: int | None,
    calibrate: Path | None,
    samples: int | None,
    embodiment: str | None,
    starvla: tuple[str, ...],
    **options: Any,
) -> None:
    """Export a checkpoint as a bundle, if its graphs match the PyTorch model."""
    began = time.monotonic()
    # Exporting a 4B touches tens of gigabytes of fresh memory. In huge pages that takes a third less time.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    say(f"Reading {ckpt}")
    from twoam.embodiment import load
    from twoam.embodiment.vectors import in_words
    from twoam_export.destination import check_destination
    from twoam_export.export import export
    from twoam_export.target import candidates
    from twoam_model.sources import open_checkpoint

    check_destination(out)
    options["starvla"] = dict(map(parse_change, starvla)) or None
    checkpoint = open_checkpoint(ckpt, embodiment=None if embodiment is None else load(embodiment), **options)
    contract = checkpoint.spec.contract
    say(f"It takes {', '.join(contract.cameras)}. Its {contract.horizon} actions are {in_words(contract.action)}.")
    if not contract.drives_robots:
        say("Nothing says what those mean, so the bundle serves them and drives no robot. See docs/checkpoints.md.")
    if contract.weights == "random":
        say("These weights are random: the bundle serves for timing, and never drives hardware.")
    targets = candidates(engine, device, precision, sm, checkpoint.parameters)
    target, report = export(checkpoint, out, targets, calibrate, samples)
    say(report.summary())
    say(f"Wrote {out} for {target}, in {time.monotonic() - began:.0f} s")
    if target.engine == "tensorrt":
        if gpu.can_build(sm):
            from twoam_runtime.engines.trt_build import build

            del checkpoint
            gc.collect()  # The builder needs the model's memory.
            build(Bundle.open(out, verify=False), sm)
        else:
            say(f"TensorRT cannot build for the target here. Copy the bundle there, and run: twoam-build {out}")


if __name__ == "__main__":
    sys.exit(main())
