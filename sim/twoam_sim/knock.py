"""A disturbance: the held object is knocked from a hand that stays shut."""

import numpy as np

from twoam.libero import BASE_IN_WORLD
from twoam.messages import Array
from twoam_sim.physics import Simulation
from twoam_sim.tasks import Kind, Region, kind_of
from twoam_sim.truth import Truth

EXTRA_STEPS = 160
"""Time for one more move, which the horizon gains."""
MAX_DELAY_STEPS = 8
LEAST_SHIFT_M = 0.08
RADIUS_M: dict[Kind, float] = {"bowl": 0.056, "bottle": 0.03, "cream cheese": 0.045, "basket": 0.1, "plate": 0.069}
GAP_M = 0.005
LANDING = Region(-0.25, -0.12, 0.12, 0.3)
"""In view, within reach, and clear of the cabinet."""
SPOTS = 400


class Knock:
    """Strikes once, up to `MAX_DELAY_STEPS` after an object is lifted.

    The object is set aside as it hangs, over the nearest bare table, and falls from there. Nothing spins it: no
    demonstration shows how to right a fallen object.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self._wait = int(rng.integers(MAX_DELAY_STEPS + 1))
        self._spots = rng.uniform(LANDING[:2], LANDING[2:], (SPOTS, 2)) - BASE_IN_WORLD[:2]
        self._lifted = self.struck = False

    def step(self, simulation: Simulation) -> None:
        if self.struck or (item := (truth := simulation.truth()).held) is None:
            return
        self._lifted |= truth.lifted(item)
        self._wait -= self._lifted
        if self._wait < 0:
            aside_m = self._landing(truth, item) - truth.position(item)[:2]
            simulation.put(item, simulation.object_pose(item), [*aside_m, 0])
            self.struck = True

    def _landing(self, truth: Truth, item: str) -> Array:
        distances = np.linalg.norm(self._spots[:, None] - truth.positions[:, :2], axis=-1)
        needed = [
            LEAST_SHIFT_M if name == item else RADIUS_M[kind_of(name)] + RADIUS_M[kind_of(item)] + GAP_M
            for name in truth.names
        ]
        crowding = (needed - distances).max(axis=1).clip(0)
        return self._spots[np.lexsort([distances[:, truth.names.index(item)], crowding])[0]]
