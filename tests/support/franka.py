"""The test's side of tests/franka/simulator.py."""

import json
import os
import socket
import subprocess
import time
from pathlib import Path

import numpy as np

from support.cameras import wait_until

ROBOT = {"address": "127.0.0.1", "simulator": True}
STOP_LIMIT_S = 0.5
AT_REST_M_S = 0.01
STALL_S = 0.03


class Simulator:
    def __init__(self, module="franka.simulator", *arguments):
        # It and libfranka listen on every interface.
        assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], "run `make test-franka`"
        command, tests = [os.environ["FRANKY_SIM_PYTHON"], "-m", module, *arguments], Path(__file__).parents[1]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=tests)
        assert self.process.stdout.readline(), "the simulator did not start"

    def __call__(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.stdin.close()
        self.process.wait(10)

    def path(self, since_s=0.0):
        """Times, the hand's true positions, and whether a client was in control, every 10 ms."""
        rows = np.array(self("log", since_s)).reshape(-1, 12)
        return rows[:, 0], rows[:, 1:4], rows[:, 4] > 0

    def joints_rad(self):
        """At the times of `path`."""
        return np.array(self("log", 0.0))[:, 5:]

    def speeds(self, since_s=0.0):
        """Times, and the hand's true speed over the 30 ms that end at each."""
        times_s, positions, _ = self.path(since_s)
        return times_s[3:], np.linalg.norm(positions[3:] - positions[:-3], axis=1) / 0.03

    def wait_for_speed(self, speed_m_s):
        wait_until(lambda: any(self.speeds(time.monotonic() - 0.06)[1][-1:] > speed_m_s))

    def seconds_to_stop(self, since_s, watch_s=1.2):
        """How long after `since_s` the hand, which was moving then, last moved."""
        time.sleep(max(0.0, since_s + watch_s - time.monotonic()))
        times_s, speeds = self.speeds(since_s - 0.1)
        assert speeds[times_s <= since_s][-1] > 0.05, "the arm was not moving, so this shows nothing"
        return times_s[speeds > AT_REST_M_S][-1] - since_s

    def stalled(self, since_s=0.0):
        """Whether the whole machine paused, which even the simulator, at real-time priority, could not avoid."""
        return np.diff(self.path(since_s)[0]).max(initial=0) > STALL_S


def _is_up(interface):
    return "UP" in subprocess.run(["ip", "-brief", "link", "show", interface], capture_output=True, text=True).stdout
