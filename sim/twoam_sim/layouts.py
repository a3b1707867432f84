"""Start states: drawn from a seed within the official regions, or read from a LIBERO-Mem checkout."""

import codecs
import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from twoam.errors import InputError
from twoam.messages import Array
from twoam_sim.controller import HOME_RAD, JOINTS
from twoam_sim.physics import SETTLING_STEPS, Simulation
from twoam_sim.tasks import Move, Region, Scene, Task, kind_of

FIRST_UNSEEN_ROW = 100
MAX_STATE_FILE_BYTES = 16 << 20

# As in the 2AM authors' evaluator.
PAPER_SEED, PAPER_SEED_STEP = 7, 1009
OUT_OF_THE_WAY_M, LOWERING_STEP_M, MOST_LOWERING_M = 1.0, 0.002, 0.5

# All as in the official start states. Objects are dropped into place.
PLATE_SPACING_M = 0.137
JOINT_NOISE_RAD = 0.02
FINGERS_M = (0.020833, -0.020833)
DROP_Z = {"plate": 0.97, "basket": 0.97, "cream cheese": 0.935, "bowl": 1.08, "bottle": 1.08}
YAW_RAD = {"plate": np.pi / 2, "basket": np.pi / 2, "bowl": np.pi / 2, "cream cheese": np.pi, "bottle": np.pi}


def start_at_random(simulation: Simulation, rng: np.random.Generator) -> Array:
    """Start `simulation` in a layout in which everything lands upright where it should, and return that layout."""
    while True:
        simulation.start(layout := _draw(simulation, rng))
        if simulation.worst_tilt_rad < math.radians(3) and all(map(simulation.holds, simulation.scene.stacked)):
            return layout


def _draw(simulation: Simulation, rng: np.random.Generator) -> Array:
    scene, model = simulation.scene, simulation.model
    regions = {name: at for name, at in scene.starts.items() if isinstance(at, Region)}
    while True:
        spots = np.array([rng.uniform(region[:2], region[2:]) for region in regions.values()])
        gaps = np.linalg.norm(spots[:, None] - spots, axis=-1)[np.triu_indices(len(spots), 1)]
        if gaps.min() >= PLATE_SPACING_M:
            break
    positions = np.zeros(model.nq)
    positions[: JOINTS + 2] = *rng.normal(HOME_RAD, JOINT_NOISE_RAD), *FINGERS_M
    for name, at in scene.starts.items():
        spot, kind = spots[list(regions).index(at if isinstance(at, str) else name)], kind_of(name)
        first, half = model.joint(f"{name}_joint0").qposadr[0], YAW_RAD[kind] / 2
        positions[first : first + 7] = *spot, DROP_Z[kind], math.cos(half), 0, 0, math.sin(half)
    return np.concatenate([[0], positions, np.zeros(model.nv)])


def unseen_layout(checkout: Path, task: Task, episode: int) -> Array:
    unseen = official_layouts(checkout, task.scene)[FIRST_UNSEEN_ROW:]
    if episode >= len(unseen):
        raise InputError(f"{checkout} has {len(unseen)} unseen layouts for task {task.number}. Ask for fewer episodes")
    return unseen[episode]


def paper_layout(checkout: Path, task: Task, episode: int) -> Array:
    """From all the official start states, in the order in which the 2AM authors' evaluator draws them."""
    rows = official_layouts(checkout, task.scene)
    if episode >= len(rows):
        raise InputError(f"{checkout} has {len(rows)} layouts for task {task.number}. Ask for fewer episodes")
    return rows[np.random.RandomState(PAPER_SEED + PAPER_SEED_STEP * task.number).permutation(len(rows))[episode]]


def start_steadied(simulation: Simulation, layout: Array) -> None:
    """As the 2AM authors start: supports settle alone, and what stands on them is then lowered into place."""
    stacked = simulation.scene.stacked
    if not stacked:
        simulation.start(layout)
        return
    simulation.restore(layout)
    poses = {name: simulation.object_pose(name) for move in stacked for name in move}
    for step in range(SETTLING_STEPS):
        for item, _ in stacked:
            simulation.put(item, poses[item], [0, 0, OUT_OF_THE_WAY_M])
        simulation.idle(first=not step)
    for item, support in stacked:
        moved_m = (simulation.object_pose(support) - poses[support])[:3]
        for lowered_m in np.arange(0, MOST_LOWERING_M, LOWERING_STEP_M):
            simulation.put(item, poses[item], moved_m - [0, 0, lowered_m])
            if simulation.holds(Move(item, support)):
                break
        else:
            raise InputError(f"this start state has no place for {item} on {support}")
    for _ in range(SETTLING_STEPS):
        simulation.idle()


def official_layouts(checkout: Path, scene: Scene) -> Array:
    """[rows, state]: the scene's start states. Those from `FIRST_UNSEEN_ROW` on have no demonstration."""
    pattern = f"scripts/__init_data/KITCHEN_SCENE1_{scene.official_task}_*.pruned_init"
    path = next(checkout.expanduser().glob(pattern), None)
    if path is None:
        raise InputError(f"{checkout} has no {pattern}. Name the top folder of a LIBERO-Mem checkout")
    try:
        with zipfile.ZipFile(path) as archive:
            [member] = (member for member in archive.infolist() if member.filename.endswith("/data.pkl"))
            if member.file_size > MAX_STATE_FILE_BYTES:
                raise ValueError(f"it unpacks to more than {MAX_STATE_FILE_BYTES >> 20} MB")
            rows = np.array(_ArraysOnly(io.BytesIO(archive.read(member))).load(), dtype=float, ndmin=2)
    except Exception as error:  # A damaged pickle can raise anything.
        raise InputError(f"{path} is not a LIBERO-Mem file of start states: {error}") from None
    return rows


class _ArraysOnly(pickle.Unpickler):
    """The official files are pickles. This builds numpy arrays from them, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": _float_dtype,
            "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
        }
        found = allowed.get(f"{module}.{name}".replace("._core.", ".core."))
        if found is None:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return found


def _float_dtype(code: str, *_: bool) -> Any:
    if code not in ("f4", "f8"):
        raise pickle.UnpicklingError(f"it holds values of type {code}")
    return np.dtype(code, copy=True)
