"""twoam's server, with a policy whose every action is the `x y z gripper` in its subtask, however far that is.

After SIGUSR1 its next chunk is NaN, and it prints the time of that chunk.
"""

import signal
import sys
import time

import numpy as np

from twoam.messages import Chunk
from twoam.spec import Contract
from twoam_runtime import Policy, serve

POINTING_DOWN = (1, 0, 0, 0)


class GoTo(Policy):
    contract = Contract(image_size=(64, 64), weights="starter")
    description = bundle_hash = "scripted"
    poisoned = False

    def predict(self, observation, command, noise=None, pinned=None):
        *position, gripper = map(float, command.subtask.split())
        actions = np.tile(np.float32([*position, *POINTING_DOWN, gripper]), (self.contract.horizon, 1))
        if self.poisoned:
            self.poisoned, actions[-1, 0] = False, np.nan
            print(time.monotonic(), flush=True)
        return Chunk(actions, 0.0)

    def see(self, observation):
        pass

    def close(self):
        pass


if __name__ == "__main__":
    policy = GoTo()
    signal.signal(signal.SIGUSR1, lambda *_: setattr(policy, "poisoned", True))
    serve.bind("twoam", sys.argv[1], None).serve(policy, lambda: print("ready", flush=True))
