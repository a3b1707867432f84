"""The scripted teacher as a Policy, for tests that need a robot that succeeds and no weights."""

import math

import numpy as np

from twoam import Chunk
from twoam.spec import Contract
from twoam_runtime import Policy
from twoam_sim.tasks import BASKETS, CENTER, kind_of
from twoam_train.starter import teacher


class TeacherPolicy(Policy):
    """Reads the truth of `world`, and takes each point to mean the object nearest to it."""

    contract = Contract(image_size=(64, 64), max_pinned=6)
    description, bundle_hash = "the scripted teacher", "teacher"

    def __init__(self, world):
        self.world = world

    def predict(self, observation, command, noise=None, pinned=None):
        truth = self.world.truth()

        def nearest(point, names):
            return point and min(names, key=lambda name: math.dist(truth.point(name), point))

        items = [name for name in truth.names if kind_of(name) != "plate"]
        places = [name for name in truth.names if kind_of(name) in ("plate", "basket") and name != truth.held]
        places += [CENTER] * (truth.scene is BASKETS)
        goal = teacher.Goal(nearest(command.grasp, items), nearest(command.place, places))
        return Chunk(teacher.plan(truth, goal, pinned).astype(np.float32), 0.0)

    def see(self, observation):
        pass

    def close(self):
        pass
