"""Real runs in processes of their own, and an audit of what they did that shares no code with the control step."""

import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import psutil
from scipy.spatial.transform import Rotation

from support.kinematics import hand_poses
from twoam_runtime.recording import Recording

SLACK = 1e-9


def broken_limits(targets, limits, period_s=0.05):
    """The names of the limits that a series of consecutive targets breaks."""
    targets = np.asarray(targets)
    if not np.isfinite(targets).all():
        return ["finite"]
    velocity = np.diff(targets[:, :3], axis=0) / period_s
    rotations = Rotation.from_quat(targets[:, 3:7])
    spin = (rotations[1:] * rotations[:-1].inv()).as_rotvec() / period_s
    excess = {
        "workspace": np.maximum(limits.workspace_min_m - targets[:, :3], targets[:, :3] - limits.workspace_max_m),
        "speed": np.linalg.norm(velocity, axis=1) - limits.speed_m_s,
        "acceleration": np.linalg.norm(np.diff(velocity, axis=0), axis=1) / period_s - limits.acceleration_m_s2,
        "rotation": np.linalg.norm(spin, axis=1) - limits.rotation_rad_s,
        "angular acceleration": np.linalg.norm(np.diff(spin, axis=0), axis=1) / period_s - limits.rotation_rad_s2,
        "unit quaternion": np.abs(np.linalg.norm(targets[:, 3:7], axis=1) - 1),
        "gripper": np.abs(targets[:, 7] - 0.5) - 0.5,
    }
    return [name for name, values in excess.items() if (values > SLACK).any()]


def broken_joint_limits(targets, limits, chain, period_s):
    """The same for targets of joints and a gripper. The hand's accelerations then have no limit of their own."""
    targets = np.asarray(targets)
    angles = targets[:, :-1]
    speeds = np.diff(angles, axis=0) / period_s
    excess = {
        "joint range": np.maximum(limits.joint_min_rad - angles, angles - limits.joint_max_rad),
        "joint speed": np.abs(speeds) - limits.joint_speed_rad_s,
        "joint acceleration": np.abs(np.diff(speeds, axis=0)) / period_s - limits.joint_acceleration_rad_s2,
    }
    of_hand = broken_limits(np.column_stack([hand_poses(chain, angles), targets[:, -1]]), limits, period_s)
    of_joints = [name for name, values in excess.items() if (values > SLACK).any()]
    return of_joints + [name for name in of_hand if not name.endswith("acceleration")]


def audit(path):
    """What a recording shows to have gone wrong: a broken limit, or an action that should never have played."""
    recording, problems = Recording(path), []
    limits, period_s = recording.header.rules.limits, recording.header.rules.period_s
    targets, asked_s, chunk, observed_s, played = [], None, None, None, 0
    last_wanted = None
    for entry in recording.entries("none"):
        inputs, outputs = entry.record.inputs, entry.record.outputs
        where = f"tick {outputs.tick}"
        if entry.step.lost:
            problems.append(f"{where}: the steps before it were not recorded")
        if inputs.chunk is not None and asked_s is not None:
            chunk, observed_s, played = inputs.chunk.actions, asked_s, 0
        if inputs.outages or "policy" in inputs.failures or outputs.mode in ("held", "fault"):
            chunk = asked_s = None
        if outputs.ask_policy is not None:
            asked_s = inputs.now_s
        if outputs.wanted is not None:
            played += not np.array_equal(outputs.wanted, last_wanted)  # An action may wait for the arm.
            last_wanted = outputs.wanted
            if chunk is None or inputs.now_s - observed_s > limits.chunk_age_s:
                problems.append(f"{where}: a stale chunk played")
            elif played > recording.header.rules.pacing.blend_ticks and not (chunk == outputs.wanted).all(1).any():
                problems.append(f"{where}: the action is not from the newest chunk")
        if outputs.target is not None:
            if not targets:  # It starts at rest, at a pose that may have been measured in float32.
                targets = [np.r_[inputs.state[:3], Rotation.from_quat(inputs.state[3:7]).as_quat(), 0]] * 2
            targets.append(outputs.target)
        if targets and (outputs.target is None or len(targets) > 10_000):
            problems += [f"{where}: the {name} limit broke" for name in broken_limits(targets, limits, period_s)]
            targets = [] if outputs.target is None else targets[-2:]
    return problems + [f"the {name} limit broke" for name in (targets and broken_limits(targets, limits, period_s))]


class Run:
    """A command in a process of its own, whose output can be waited for."""

    def __init__(self, command, cwd=None, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(list(map(str, command)), cwd=cwd, text=True, **pipes | options)
        self.lines, self._read, self._seen, self._news = [], 0, set(), threading.Condition()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self):
        for line in chain(self.process.stdout, [None]):
            with self._news:
                self.lines.append("(end of output)" if line is None else line.rstrip())
                self._news.notify_all()

    def expect(self, pattern, timeout_s=90):
        """The next line that matches."""
        with self._news:
            while self._news.wait_for(lambda: self._read < len(self.lines), timeout_s):
                self._read += 1
                if match := re.search(pattern, self.lines[self._read - 1]):
                    return match
                if self.lines[self._read - 1] == "(end of output)":
                    break
        raise AssertionError(f"no line matches {pattern!r}:\n" + "\n".join(self.lines[-40:]))

    def press(self, *keys):
        print(*keys, sep="\n", file=self.process.stdin, flush=True)

    def children(self):
        """By the link that each serves: policy, agent or console."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            self._seen.add(child)
            with suppress(psutil.Error, IndexError):
                found[child.cmdline()[-1].rpartition("/")[2]] = child
        return found

    def survivors(self):
        """Those of the children ever seen that still run, a moment after their parent has ended."""
        for _ in range(100):
            alive = []
            for child in self._seen:
                with suppress(psutil.NoSuchProcess):
                    alive += [child] * (child.is_running() and child.status() != psutil.STATUS_ZOMBIE)
            if not alive:
                break
            time.sleep(0.05)
        return alive

    def finish(self):
        status = self.process.wait(90)
        self._thread.join(10)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.finish()


def module(name, *arguments):
    return [sys.executable, "-m", name, *arguments]


def ideal_run(*arguments):
    """twoam-run on the ideal arm. A loaded machine may stall it, which these tests are not about."""
    settings = ["robot.image_size=[64, 64]", "policy.threads=1", "limits.tick_gap_s=30", "recording.min_free_gb=0"]
    return module("twoam_runtime.cli.run", "--robot=ideal", *(f"--set={s}" for s in settings), *arguments)


def only_recording(folder):
    (path,) = Path(folder).rglob("*.mcap")
    return path
