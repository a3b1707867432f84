"""Servers on threads of the test's own process, and a policy that shows what reached it."""

import threading
import time
from contextlib import closing, contextmanager

import numpy as np

from twoam import Chunk, Observation
from twoam.spec import Contract
from twoam_runtime import Policy, serve

PATIENCE_S = 30
DOWN = [0.4, -0.1, 0.3, 1, 0, 0, 0, 0.25]


class Witness(Policy):
    """Keeps its calls. Its chunk holds a target 1 cm along x and 2 cm down, with the gripper closed from step 2 on."""

    description = "a witness"

    def __init__(self, bundle_hash="first", **contract):
        self.contract = Contract(image_size=(8, 8), **contract)
        self.bundle_hash, self.calls, self.seen = bundle_hash, [], []

    def predict(self, observation, command, noise=None, pinned=None):
        self.calls.append((observation, command, noise, pinned))
        closed = np.arange(self.contract.horizon) >= 2
        if self.contract.action_dim == 8:
            motion, gripper = observation.state[:7] + np.array([0.01, 0, -0.02, 0, 0, 0, 0]), closed
        else:
            motion, gripper = [0.2, 0, -0.4, 0, 0, 0], ~closed
        actions = np.column_stack([np.tile(motion, (len(closed), 1)), gripper]).astype(np.float32)
        return Chunk(actions, 1.5, np.ones((len(closed), 7), np.float32) if noise is None else noise)

    def see(self, observation):
        self.seen.append(observation)

    def close(self):
        pass


def random_observation(seed=0, size=(12, 20)):
    return Observation(*np.random.default_rng(seed).integers(0, 256, (2, *size, 3), dtype=np.uint8), DOWN)


@contextmanager
def running(server, handler):
    """Serve until the block ends, and give the address."""
    with closing(server):
        thread = threading.Thread(target=server.serve, args=(handler,), daemon=True)
        thread.start()
        try:
            yield server.address
        finally:
            server.stop()
            thread.join(PATIENCE_S)
            assert not thread.is_alive()


def serving(policy, protocol="twoam", address="tcp://127.0.0.1:0", keys=None, agent=None):
    return running(serve.bind(protocol, address, keys, agent), policy)


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result
