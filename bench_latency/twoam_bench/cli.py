"""`twoam-bench`: how fast a bundle runs on this machine, beside its peers."""

import sys
from importlib.util import find_spec
from pathlib import Path

import click
import msgspec

from twoam.bundle import LARGE_MODEL_PARAMETERS, Bundle
from twoam.cli import POSITIVE, command, say
from twoam.files import atomic
from twoam_runtime.cli.options import ENGINE, threads_option


def _frame_size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    return POSITIVE(height), POSITIVE(width)


@command("twoam-bench")
@click.option("--bundle", "folder", default="model.twoam", metavar="DIR")
@click.option("--json", type=Path, metavar="FILE", help="also write the report there")
@click.option("--check", is_flag=True, help="exit with status 1 unless the chunk rate holds")
@click.option("--calls", type=POSITIVE, metavar="N", help="default: 200, or 10 for a 4B on the CPU")
@click.option("--frames", type=_frame_size, metavar="WxH", help="the cameras' size, as 640x480 (default: the model's)")
@click.option("--long", is_flag=True, help="commands with all three points, instead of one")
@click.option("--no-peers", is_flag=True, help="leave out stock transformers and openpi's websocket")
@click.option(
    "--loop", "loop_s", type=POSITIVE, metavar="SECONDS", help="also run the real-time loop, recorder and all"
)
@click.option("--engine", type=ENGINE, default="auto", help="auto: the bundle's")
@threads_option
def main(
    folder: str,
    json: Path | None,
    check: bool,
    calls: int | None,
    frames: tuple[int, int] | None,
    long: bool,
    no_peers: bool,
    loop_s: int | None,
    engine: str,
    threads: int | None,
) -> int:
    """Time a bundle through twoam-serve, stage by stage."""
    from twoam_bench import latency, report, transport
    from twoam_bench.workload import Workload
    from twoam_runtime.run.timing import measure_loop

    bundle = Bundle.open(folder, verify=False)  # The server verifies it, inside the time that its start takes.
    manifest = bundle.manifest
    baselines = [] if no_peers else [latency.STOCK, *[latency.COMPILED] * (manifest.device == "cuda")]
    if baselines and manifest.family != latency.STOCK_FAMILY:
        baselines = []
        say(f"Stock transformers is not timed, as it has no {manifest.family} model.")
    if baselines and not (find_spec("torch") and find_spec("transformers")):
        baselines = []
        say('Stock transformers is not timed. To compare with it, run: pip install ".[export]"')
    calls = calls or (10 if manifest.device == "cpu" and manifest.parameters > LARGE_MODEL_PARAMETERS else 200)
    workload = Workload(manifest.spec.contract, frames, long)
    serve = [f"--engine={engine}", *([f"--threads={threads}"] if threads else [])]
    found = latency.measure(bundle, workload, calls, serve, baselines)
    wire_us = {} if no_peers else transport.measure(frames or (256, 256))
    if wire_us and "openpi" not in wire_us:
        say(transport.INSTALL_PEER)
    loop = measure_loop(bundle.folder, loop_s, engine=engine, threads=threads) if loop_s else None

    result = report.make_report(bundle, workload.frame_size, found, wire_us, loop)
    report.show(result)
    if json:
        with atomic(json) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(result)))
    return int(check and not result.holds)


if __name__ == "__main__":
    sys.exit(main())
