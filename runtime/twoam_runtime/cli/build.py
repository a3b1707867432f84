"""`twoam-build`: a bundle's graphs to TensorRT engines, on the machine that will run them."""

import sys

import click

from twoam.bundle import Bundle
from twoam.cli import command
from twoam_runtime.cli.options import parse_sm


@command("twoam-build")
@click.argument("bundle")
@click.option("--gpu", "sm", type=parse_sm, metavar="NAME", help="TensorRT for RTX only: another GPU, e.g. sm89")
def main(bundle: str, sm: int | None) -> None:
    """Compile BUNDLE to TensorRT engines for this machine's GPU.

    BUNDLE is a folder from twoam-export, or a Hugging Face repository.
    """
    from twoam_runtime.engines.trt_build import build

    build(Bundle.open(bundle), sm)


if __name__ == "__main__":
    sys.exit(main())
