"""twoam's server at ADDRESS, with a policy that does what its subtask's numbers say, however far that leads.

With `pose`, every action is that `x y z gripper`, and with `so101` those six numbers. With `joints` it is a DROID
policy, whose velocities head for those seven angles. After SIGUSR1 its next chunk is NaN, and it prints its time.
"""

import signal
import sys
import time

import numpy as np

from twoam import embodiment
from twoam.messages import Chunk
from twoam.spec import Contract
from twoam_runtime import Policy, serve
from twoam_runtime.policy.backend import Backend

POINTING_DOWN = (1, 0, 0, 0)


class GoTo(Backend):
    description = bundle_hash = "scripted"
    poisoned = False

    def __init__(self, space):
        self.space = space
        kind = embodiment.Embodiment() if space == "pose" else embodiment.load(space.replace("joints", "droid"))
        self.contract = Contract.of(kind, image_size=(64, 64), weights="trained")

    def predict(self, observation, command, noise, pinned):
        *place, gripper = map(float, command.subtask.split())
        if self.space == "pose":
            place += POINTING_DOWN
        elif self.space == "joints":
            place = (place - observation.state[:7]) * self.contract.rate_hz / self.contract.horizon
        actions = np.tile(np.float32([*place, gripper]), (self.contract.horizon, 1))
        if self.poisoned:
            self.poisoned, actions[-1, 0] = False, np.nan
            print(time.monotonic(), flush=True)
        return Chunk(actions, 0.0)

    def see(self, observation):
        pass

    def close(self):
        pass


if __name__ == "__main__":
    address, space = sys.argv[1:]
    script = GoTo(space)
    signal.signal(signal.SIGUSR1, lambda *_: setattr(script, "poisoned", True))
    serve.bind("twoam", address, None).serve(Policy(script), lambda: print("ready", flush=True))
