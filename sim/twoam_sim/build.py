"""Has LIBERO assemble the scenes, once, and keeps them as compiled MuJoCo models.

Importing LIBERO takes seconds, prints, and may prompt, so it happens in a child process with no terminal.
"""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from twoam.cli import command, say
from twoam.errors import TwoamError
from twoam.files import atomic
from twoam_sim.assets import cache_folder, find_assets, named_assets
from twoam_sim.mujoco_gl import mujoco
from twoam_sim.simplify import simplified
from twoam_sim.tasks import CATEGORIES, CENTER, CENTER_REGION, SCENES, Region, Scene, kind_of

RECIPE = 1
"""Raise it when a change here or in simplify.py alters the models."""

CABINET, TABLE = "wooden_cabinet_1", "kitchen_table"
CABINET_REGION = Region(-1e-6, -0.285001, 1e-6, -0.284999)  # LIBERO jitters it by 1 cm, which no state records.


def load_model(scene: Scene, stock_look: bool = False) -> Any:
    """The scene with the official masses. Without `stock_look`, its meshes and textures are lighter to draw."""
    recipe = (RECIPE, mujoco.__version__, version("hf-libero"), version("robosuite"), named_assets())
    folder = cache_folder() / f"scenes-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    path = folder / f"{scene.name}{'-stock' * stock_look}.mjb"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Evaluation starts a worker on every core.
            if not path.exists():
                _build_in_child(scene, path, stock_look)
    try:
        return mujoco.MjModel.from_binary_path(str(path))
    except ValueError:
        raise TwoamError(f"the cached scene {path} is damaged. Delete it, and it will be built again") from None


def problem_text(scene: Scene) -> str:
    """The scene in BDDL, LIBERO's task language. Layouts and goals are ours, so these are only what it needs."""
    regions = {CENTER: CENTER_REGION} | {name: at for name, at in scene.starts.items() if isinstance(at, Region)}
    regions |= {CABINET: CABINET_REGION} if scene.cabinet else {}
    facing = "(:yaw_rotation ((3.141592653589793 3.141592653589793)))"  # LIBERO turns only fixtures by this.
    zones = [
        f"({name} (:target {TABLE}) (:ranges (({' '.join(map(str, at))}))) {facing})" for name, at in regions.items()
    ]
    zones += [f"(contain_region (:target {name}))" for name in scene.objects if kind_of(name) == "basket"]
    kinds = dict.fromkeys(map(kind_of, scene.objects))
    objects = [f"{' '.join(n for n in scene.objects if kind_of(n) == kind)} - {CATEGORIES[kind]}" for kind in kinds]
    starts = [f"(On {name} {TABLE}_{name})" for name in regions if name != CENTER]
    starts += [f"(On {name} {at})" for name, at in scene.stacked]
    return f"""(define (problem LIBERO_Kitchen_Tabletop_Manipulation) (:domain robosuite) (:language {scene.name})
        (:regions {" ".join(zones)})
        (:fixtures {TABLE} - {TABLE} {f"{CABINET} - wooden_cabinet" * scene.cabinet})
        (:objects {" ".join(objects)}) (:init {" ".join(starts)}) (:goal (And {starts[-1]})))"""


def import_libero(settings: Path, assets: Path) -> None:
    """`settings` is a folder for the file that LIBERO would otherwise write in the user's home."""
    os.environ["LIBERO_CONFIG_PATH"] = str(settings)
    import libero.libero

    libero.libero._assets_path_cache = str(assets)  # It has no setting for this.


def open_libero(problem: Path, assets: Path) -> Any:
    """LIBERO's own environment for a BDDL file."""
    import_libero(problem.parent, assets)
    from libero.libero.envs.env_wrapper import ControlEnv

    return ControlEnv(str(problem), use_camera_obs=False, has_offscreen_renderer=False, hard_reset=False).env


def _build_in_child(scene: Scene, path: Path, stock_look: bool) -> None:
    assets = find_assets()
    say(f"Building LIBERO's {scene.name} scene (once, about 10 s)")
    with atomic(path) as draft:
        child = [sys.executable, "-m", __name__, scene.name, str(assets), str(draft), "stock" * stock_look]
        result = subprocess.run(child, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode:
            cause = " ".join(result.stderr.splitlines()[-2:]) or f"exit status {result.returncode}"
            raise TwoamError(f"LIBERO could not build its scene from {assets}: {cause}. See docs/simulation.md")


@command("python -m twoam_sim.build")
@click.argument("name")
@click.argument("assets", type=Path)
@click.argument("target")
@click.argument("stock_look")
def _build(name: str, assets: Path, target: str, stock_look: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        problem = Path(scratch, "scene.bddl")
        problem.write_text(problem_text(SCENES[name]))
        env = open_libero(problem, assets)
    # The official evaluation reloads MuJoCo's saved XML. That loses `inertiagrouprange`, which makes objects 2 to 8
    # times heavier. The bottle stands, and the human demonstrations replay, only so.
    xml = env.sim.model.get_xml()
    mujoco.mj_saveModel(mujoco.MjModel.from_xml_string(xml) if stock_look else simplified(xml), target)


if __name__ == "__main__":
    sys.exit(_build())
