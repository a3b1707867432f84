"""Checks of a machine and its rig. They move nothing, and contact only what the config names."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources
from pathlib import Path

from twoam.cli import EXTRA_OF_MODULE
from twoam.errors import TwoamError
from twoam.messages import STANDARD_VIEWS
from twoam_runtime.doctor.machine import Machine
from twoam_runtime.doctor.rig import Rig
from twoam_runtime.doctor.verdict import Verdict
from twoam_runtime.run.config import Config


def write_starter(path: Path) -> bool:
    """False if something is at `path` already."""
    text = (resources.files(__name__) / "starter.toml").read_text(encoding="utf-8")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    return True


def examine(config: Config, snapshots: Path) -> Iterator[tuple[str, Verdict]]:
    """Each check's name and verdict, as soon as it is known. A failure never hides the checks after it."""
    machine, rig = Machine(config), Rig(config, snapshots)
    checks: dict[str, Callable[[], Verdict]] = {
        "GPU": machine.gpu,
        "driver": machine.driver,
        "JetPack": machine.jetpack,
        "TensorRT": machine.tensorrt,
        "power mode": machine.power_mode,
        "memory": machine.memory,
        "real-time": machine.real_time,
        "robot": rig.robot,
        **{name.replace("_", " "): partial(rig.camera, name) for name in config.cameras or STANDARD_VIEWS},
        "policy": rig.policy,
        "Agent": rig.agent,
    }
    for name, check in checks.items():
        try:
            yield name, check()
        except (TwoamError, OSError) as error:
            yield name, Verdict("FAIL", str(error))
        except ModuleNotFoundError as error:
            extra = EXTRA_OF_MODULE.get((error.name or "").partition(".")[0])
            install = f'".[{extra}]" in the twoam checkout' if extra else error.name
            yield name, Verdict("FAIL", f"{error.name} is not installed. Run pip install {install}")
