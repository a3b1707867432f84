"""`twoam-bench`: how fast a bundle runs on this machine, beside its peers."""

import argparse
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

import msgspec

from twoam.bundle import LARGE_MODEL_PARAMETERS, Bundle, EngineName
from twoam.cli import command, positive, say
from twoam.files import atomic


def _frame_size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    return positive(height), positive(width)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="twoam-bench", description="Time a bundle through twoam-serve, stage by stage."
    )
    add = parser.add_argument
    add("--bundle", default="model.twoam", metavar="DIR", help="default: %(default)s")
    add("--json", type=Path, metavar="FILE", help="also write the report there")
    add("--check", action="store_true", help="exit with status 1 unless the chunk rate holds")
    add("--calls", type=positive, metavar="N", help="default: 200, or 10 for a 4B on the CPU")
    add("--frames", type=_frame_size, metavar="WxH", help="the cameras' size, such as 640x480 (default: the model's)")
    add("--long", action="store_true", help="commands with all three points, instead of one")
    add("--no-peers", action="store_true", help="leave out stock transformers and openpi's websocket")
    add(
        "--loop", type=positive, metavar="SECONDS", help="also run the real-time loop, with the recorder, for that long"
    )
    add("--engine", choices=["auto", *get_args(EngineName)], default="auto", help="default: the bundle's")
    add("--threads", type=positive, metavar="N", help="CPU threads for twoam's engine")
    return parser


@command
def main(argv: Sequence[str] | None) -> int:
    args = _parser().parse_args(argv)
    from twoam_bench import latency, report, transport
    from twoam_bench.workload import Workload
    from twoam_runtime.run.timing import measure_loop

    bundle = Bundle.open(args.bundle, verify=False)  # The server verifies it, inside the time that its start takes.
    manifest = bundle.manifest
    baselines = [] if args.no_peers else [latency.STOCK, *[latency.COMPILED] * (manifest.device == "cuda")]
    if baselines and not (find_spec("torch") and find_spec("transformers")):
        baselines = []
        say('Stock transformers is not timed. To compare with it, run: pip install ".[export]"')
    calls = args.calls or (10 if manifest.device == "cpu" and manifest.parameters > LARGE_MODEL_PARAMETERS else 200)
    workload = Workload(manifest.spec.contract, args.frames, args.long)
    serve = [f"--engine={args.engine}", *([f"--threads={args.threads}"] if args.threads else [])]
    found = latency.measure(bundle, workload, calls, serve, baselines)
    wire_us = {} if args.no_peers else transport.measure(args.frames or (256, 256))
    if wire_us and "openpi" not in wire_us:
        say(transport.INSTALL_PEER)
    loop = measure_loop(bundle.folder, args.loop, engine=args.engine, threads=args.threads) if args.loop else None

    result = report.make_report(bundle, workload.frame_size, found, wire_us, loop)
    report.show(result)
    if args.json:
        with atomic(args.json) as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(result)))
    return int(args.check and not result.holds)


if __name__ == "__main__":
    sys.exit(main())
