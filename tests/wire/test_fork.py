"""A connection that a process made before it forked. Each program runs apart from pytest, whose threads are unknown."""

import subprocess
import sys

import numpy as np
import pytest

from support.serving import PATIENCE_S, Witness, serving
from twoam import Chunk

PRELUDE = """
import multiprocessing, sys, threading, numpy as np, twoam, twoam.wire

def in_workers(work, count):
    workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,), daemon=True) for n in range(count)]
    [worker.start() for worker in workers]
    [worker.join(20) for worker in workers]
    assert [worker.exitcode for worker in workers] == [0] * count
"""


def run(program, *arguments):
    subprocess.run([sys.executable, "-c", PRELUDE + program, *arguments], check=True, timeout=PATIENCE_S)


class Numbering(Witness):
    """Fills the chunk with the number that the command is."""

    def predict(self, observation, command, noise=None, pinned=None):
        return Chunk(np.full((self.contract.horizon, self.contract.action_dim), int(command.subtask), np.float32), 0.0)


@pytest.mark.parametrize("protocol", ["twoam", "openpi"])
def test_workers_and_their_parent_each_get_their_own_chunks(protocol):
    program = """
from twoam_runtime import Policy
policy, done = Policy.connect(sys.argv[1]), threading.Event()
observation = twoam.Observation(*np.zeros((2, 8, 8, 3), np.uint8), [0.4, 0, 0.3, 1, 0, 0, 0, 0])

def ask(number):
    assert (policy.predict(observation, twoam.Command(str(number))).actions == number).all()

def work(worker):
    assert not policy.dropped()
    for number in range(1000 * worker, 1000 * worker + 50 * bool(worker)):  # The first worker only closes.
        ask(number)
    policy.close()

def keep_asking():  # So the lock is held at almost every fork.
    while not done.is_set():
        ask(-1)

parent = threading.Thread(target=keep_asking, daemon=True)
parent.start()
done.wait(0.05)
in_workers(work, 5)
assert parent.is_alive()
done.set()
parent.join()
assert not policy.dropped()
ask(-2)
"""
    with serving(Numbering(), protocol) as address:
        run(program, address.replace("ws:", "openpi:"))


def test_a_request_in_flight_at_the_fork_stays_the_parents(address, keys):
    program = """
client = twoam.wire.Client(sys.argv[1], twoam.Command, keys=sys.argv[2] or None)
client.call(twoam.Command("hello"), 30)
client.submit(twoam.Command("parent"), 30)

def work(_):
    try:
        sys.exit(f"the worker got {client.poll(1)}")
    except twoam.wire.WireError as error:
        assert "before this process forked" in str(error)
    assert client.call(twoam.Command("worker"), 30).subtask == "worker"

in_workers(work, 1)
assert client.poll(30).subtask == "parent"
"""
    run(program, address, str(keys or ""))
