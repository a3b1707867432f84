"""How well this machine keeps the control rate, measured on the loop that drives robots."""

import tempfile
from pathlib import Path

from twoam.errors import TwoamError
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.run import config
from twoam_runtime.run.runner import Options, Runner


def measure_loop(
    bundle: str | Path,
    seconds: float = 30.0,
    image_size: tuple[int, int] = (480, 640),
    engine: str = "auto",
    threads: int | None = None,
) -> Metrics:
    """Run the ideal arm in real time with the real server, Agent and console, recording frames of noise.

    `metrics.ms["tick lateness"].percentile(99)` and `metrics.starved` are the verdict.
    """
    with tempfile.TemporaryDirectory(prefix="twoam-") as folder:
        settings = {
            "robot": {"name": "ideal", "image_size": image_size},
            "policy": {"bundle": str(bundle), "engine": engine, "threads": threads},
            "recording": {"folder": folder},
        }
        options = Options(["--say=pick up the bowl"], seconds, armed=True, keys=False)
        runner = Runner(config.changed(config.Config(), settings), options)
        runner.run()
    if runner.fault is not None or not runner.metrics.modes["moving"]:
        raise TwoamError(f"the loop did not keep the arm moving: {runner.fault or runner.metrics.events[-1].text}")
    return runner.metrics
