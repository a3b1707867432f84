"""`twoam-run --robot franka` as a user starts it, with a USB camera and a video, against the simulator."""

import signal
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from support.cameras import V4l2Device, marker_image, quarters, wait_until, write_video
from support.franka import STOP_LIMIT_S
from support.runs import Run, audit, module, only_recording
from twoam import wire
from twoam.messages import Command
from twoam.steering import AgentView, Decision
from twoam_runtime.control.limits import Limits
from twoam_runtime.recording.reader import Recording

pytestmark = pytest.mark.franka

CONFIG = """
[robot]
address = "127.0.0.1"
simulator = true

[cameras.agent_view]
kind = "usb"
device = "video0"
width = 64
height = 48

[cameras.wrist_view]
kind = "video"
path = "wrist.mp4"
rotate_deg = 180

[console]
enabled = false
"""
FAR_LEFT = "0.465 0.48 0.29 0"
"""Two seconds away at the speed limit."""


class Rig:
    def __init__(self, folder, simulator, stack):
        self.folder, self.simulator, self.stack = folder, simulator, stack
        self.camera = V4l2Device(folder)
        write_video(folder / "wrist.mp4", [marker_image()] * 30)
        (folder / "twoam.toml").write_text(CONFIG)

    def start(self, *arguments):
        """Without `--bundle`, the policy is the scripted one."""
        if "--bundle" not in arguments:
            arguments += ("--policy", "tcp://127.0.0.1:5555")
            script = Path(__file__).with_name("scripted_policy.py")
            self.policy = self.stack.enter_context(Run([sys.executable, script, arguments[-1]]))
            self.policy.expect("ready")
        command = module("twoam_runtime.cli.run", "--robot", "franka", *arguments)
        self.run = self.stack.enter_context(Run(command, self.folder, env=self.camera.environment))
        self.process, self.press = self.run.process, self.run.press
        self.stack.callback(lambda: print(*self.run.lines, sep="\n"))
        self.run.expect("shadow run" if "--shadow" in arguments else "the arm is held", timeout_s=30)

    def expect(self, pattern):
        self.run.expect(pattern, timeout_s=8)

    def start_moving(self):
        self.start("--say", FAR_LEFT)
        self.press("resume")
        self.simulator.wait_for_speed(0.24)
        time.sleep(0.1)

    def expect_stop(self, since_s, cause):
        stop_s = self.simulator.seconds_to_stop(since_s, watch_s=1.0)
        print(f"measured: stopped {stop_s:.2f} s after: {cause}")
        assert stop_s < STOP_LIMIT_S
        self.expect(cause)

    def expect_latch(self):
        """Neither time nor `resume` moves the arm. `reset` clears the fault, and `resume` is needed after it."""
        since_s, starts = time.monotonic(), self.simulator("status")["starts"]
        self.press("resume")
        self.expect("resume is refused")
        self.press("reset")
        self.expect("operator: reset")
        time.sleep(1.0)
        assert self.simulator("status")["starts"] == starts and self.simulator.speeds(since_s)[1].max() < 0.01
        self.press("resume")
        self.simulator.wait_for_speed(0.1)

    def finish(self):
        self.press("quit")
        assert self.run.finish() == 0
        self.recording = Recording(only_recording(self.folder))
        assert audit(self.recording.path) == []
        return [entry.record for entry in self.recording.entries("none")]


@pytest.fixture
def rig(tmp_path, simulator):
    with ExitStack() as stack:
        yield Rig(tmp_path, simulator, stack)
    wait_until(lambda: not simulator.path(time.monotonic() - 0.5)[2].any())


def tracking_errors_m(simulator, records):
    """Each target against where the simulator says that the hand was when the next was due."""
    sent = [record for record in records if record.outputs.target is not None][:-1]
    times_s, positions, _ = simulator.path()
    due_s = [record.inputs.now_s + 0.05 for record in sent]
    reached = np.stack([np.interp(due_s, times_s, axis) for axis in positions.T], axis=1)
    return np.linalg.norm(reached - [record.outputs.target[:3] for record in sent], axis=1)


def test_an_exported_bundle_drives_the_arm_for_a_minute_within_5_mm(tiny_bundle, rig, simulator):
    # Random weights wander, so a smaller box keeps the hand off the floor and within reach.
    box = ["--set", "limits.workspace_min_m=[0.35,-0.25,0.15]", "--set", "limits.workspace_max_m=[0.6,0.25,0.5]"]
    rig.start("--bundle", tiny_bundle, "--set", "policy.threads=1", "--say", "pick up the cube", *box)
    time.sleep(0.5)
    assert simulator("status")["starts"] == 0, "it starts held"
    rig.press("resume")
    time.sleep(61)
    records = rig.finish()
    errors_m = tracking_errors_m(simulator, records)
    rms_m, travel_m = np.sqrt(np.mean(errors_m**2)), simulator.speeds()[1].sum() * 0.01
    print(f"measured: {1e3 * rms_m:.1f} mm RMS, {1e3 * errors_m.max():.1f} mm at most, over {travel_m:.1f} m")
    assert sum(record.outputs.mode == "moving" for record in records) >= 60 * 20 and travel_m > 1
    assert rms_m < 0.005
    assert simulator("status")["starts"] == 1
    seen = next(rig.recording.predictions()).observation
    assert (quarters(seen.agent_view), quarters(seen.wrist_view)) == ("rbkk", "kkbr")


class PickAndPlace:
    """An Agent that goes on to its next waypoint when the arm and the gripper have reached this one."""

    def __init__(self, cube_xy, goal_xy):
        pick = [(*cube_xy, z, gripper) for z, gripper in [(0.12, 0), (0.02, 0), (0.02, 1), (0.1, 1)]]
        place = [(*goal_xy, z, gripper) for z, gripper in [(0.1, 1), (0.022, 1), (0.022, 0), (0.1, 0)]]
        self.waypoints = pick + place

    def decide(self, view):
        if self.waypoints:
            *position, gripper = self.waypoints[0]
            gripped = view.state[7] > 0.495 if gripper else view.state[7] < 0.02  # The cube is half the hand's width.
            if gripped and np.linalg.norm(view.state[:3] - position) < 0.006:
                self.waypoints.pop(0)
        if not self.waypoints:
            return Decision(view.episode, view.frame, None, done=True)
        return Decision(view.episode, view.frame, Command(" ".join(map(str, self.waypoints[0]))))


def test_pick_and_place_lands_within_1_cm_and_the_slow_gripper_delays_no_tick(rig, simulator):
    cube_xy, goal_xy = (0.5, -0.1), (0.42, 0.15)
    simulator("reset", cube_xy)
    agent, server = PickAndPlace(cube_xy, goal_xy), wire.Server("tcp://127.0.0.1:5556", AgentView)
    thread = threading.Thread(target=server.serve, args=(agent.decide,))
    thread.start()
    for undo in (server.close, thread.join, server.stop):
        rig.stack.callback(undo)
    rig.start("--agent", server.address, "--set", "pacing.agent_period_s=0.1")
    rig.press("resume")
    wait_until(lambda: len(agent.waypoints) == 4, 30)
    rig.press("hold")  # With the cube in the air, which must stay in the hand.
    time.sleep(0.5)
    rig.press("resume")
    wait_until(lambda: not agent.waypoints, 30)
    time.sleep(0.5)
    records, status = rig.finish(), simulator("status")
    miss_m = np.linalg.norm(np.subtract(status["cube"], [*goal_xy, 0.02]))
    *_, grasp_s, release_s = status["gripper_calls_s"]
    during = [r for r in records for begin_s, end_s in (grasp_s, release_s) if begin_s <= r.inputs.now_s <= end_s]
    late_ms = [record.late_ms + record.step_ms for record in during]
    print(f"measured: the cube is {1e3 * miss_m:.1f} mm from its goal")
    print(f"measured: gripper calls of {np.ptp(grasp_s):.1f} and {np.ptp(release_s):.1f} s, with each of")
    print(f"measured:   {len(during)} targets sent at most {max(late_ms):.1f} ms after its tick was due")
    assert miss_m < 0.01
    assert len(status["gripper_calls_s"]) == 3, "open, grasp and open, each sent once"
    assert min(np.ptp(grasp_s), np.ptp(release_s)) > 1 and len(during) >= 40
    assert np.median(late_ms) < 5 and max(late_ms) < 50


def test_a_target_30_cm_away_is_approached_within_the_speed_limit(rig, simulator):
    goal = simulator.path()[1][-1] + [0, 0.3, 0]
    rig.start("--say", "{} {} {} 0".format(*goal))
    rig.press("resume")
    wait_until(lambda: np.linalg.norm(simulator.path(time.monotonic() - 0.5)[1][-1] - goal) < 0.005)
    targets = np.array([record.outputs.target[:3] for record in rig.finish() if record.outputs.target is not None])
    times_s, positions, _ = simulator.path()
    travelled_m = np.linalg.norm(positions - positions[0], axis=1)
    took_s = times_s[travelled_m > 0.29][0] - times_s[travelled_m > 0.001][0]
    peak_m_s, limit_m_s = simulator.speeds()[1].max(), Limits().speed_m_s
    print(f"measured: 30 cm took {took_s:.2f} s, at up to {peak_m_s:.3f} m/s")
    assert np.linalg.norm(np.diff(targets, axis=0), axis=1).max() <= limit_m_s * 0.05 + 1e-9
    assert took_s > 0.29 / limit_m_s
    assert peak_m_s < 1.1 * limit_m_s  # The limit binds the target, which pulls the arm by a spring.


def test_a_killed_policy_holds_the_arm(rig):
    rig.start_moving()
    since_s = time.monotonic()
    rig.policy.process.kill()
    rig.expect_stop(since_s, "hold: the connection to the policy broke")


def test_a_frozen_camera_holds_the_arm_until_it_is_back(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    rig.camera.frozen.touch()
    rig.expect_stop(since_s, "hold: the agent_view camera is stale")
    rig.camera.frozen.unlink()
    simulator.wait_for_speed(0.1)


def test_a_nan_chunk_latches(rig):
    rig.start_moving()
    rig.policy.process.send_signal(signal.SIGUSR1)
    rig.expect_stop(float(rig.policy.expect(r"^[\d.]+$", 5)[0]), "fault: .*NaN")
    rig.expect_latch()


def test_a_frozen_loop_latches(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    rig.process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    rig.process.send_signal(signal.SIGCONT)
    rig.expect_stop(since_s, "fault: the control loop stalled")
    assert simulator("status")["aborts"] == 0, "the driver braked, and did not leave it to the arm"
    rig.expect_latch()


def test_a_reflex_latches(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    simulator("reflex")
    rig.expect_stop(since_s, "fault: .*cartesian_reflex")
    rig.expect_latch()


def test_a_lost_link_latches_and_reset_connects_again(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    simulator("link", False)
    rig.expect_stop(since_s, "fault: .*no link to the arm")
    simulator("link", True)
    rig.expect_latch()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_stops_the_arm_and_leaves_no_process(rig, simulator, number):
    rig.start_moving()
    children, since_s = rig.run.children(), time.monotonic()
    rig.process.send_signal(number)
    stop_s = simulator.seconds_to_stop(since_s, watch_s=0.8)
    print(f"measured: stopped {stop_s:.2f} s after {number.name}")
    assert stop_s < STOP_LIMIT_S and simulator("status")["aborts"] == 0
    assert len(children) == 2 and not rig.run.survivors()


def test_the_doctor_passes_this_rig_and_moves_nothing(tiny_bundle, rig, simulator):
    named = CONFIG.replace("[robot]", '[robot]\nname = "franka"')
    (rig.folder / "twoam.toml").write_text(f'{named}\n[policy]\nbundle = "{tiny_bundle}"\nthreads = 1')
    with Run(module("twoam_runtime.cli.doctor"), rig.folder, env=rig.camera.environment) as doctor:
        doctor.expect(r"ok +robot +franka answers, its firmware matches the driver, and its hand is at \(0.465")
        doctor.expect("ok +agent view +64 × 48")
        assert doctor.finish() == 0
    assert simulator("status")["starts"] == 0


def test_shadow_runs_the_policy_and_never_takes_control(rig, simulator):
    rig.start("--say", "0.465 0.3 0.29 1", "--shadow")
    time.sleep(1)
    assert any(record.outputs.wanted is not None for record in rig.finish())
    assert simulator("status")["starts"] == 0 and not simulator("status")["gripper_calls_s"]
