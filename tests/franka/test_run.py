"""`twoam-run --robot franka` as a user starts it, with a USB camera and a video, against the simulator."""

import itertools
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from support.cameras import V4l2Device, marker_image, quarters, wait_until, write_video
from support.franka import STOP_LIMIT_S
from support.runs import Run, audit, broken_joint_limits, module, only_recording
from support.shared import STARVLA
from twoam import wire
from twoam.messages import Command
from twoam.steering import AgentView, Decision
from twoam_runtime.control.limiters.joints import RANGE_MARGIN_RAD
from twoam_runtime.control.limits import Limits
from twoam_runtime.recording.reader import Recording
from twoam_runtime.robots.franka.kinematics import FRANKA_HAND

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
FAR_LEFT = {"pose": "0.465 0.48 0.29 0", "joints": "1.1 -0.2 0 -2.4 0 2.2 0.785 0"}
"""Two seconds away at the speed limit."""
BOX_M = np.array([[0.35, -0.25, 0.15], [0.6, 0.25, 0.5]])
"""Random weights wander, so a small box keeps the hand off the floor and within reach."""
RAISED_BOX_M, RAISED_RAD = BOX_M + np.array([0, 0, 0.17]), (0, -0.2, 0, -2.1, 0, 1.9, 0.785)
"""Random joints also turn the hand upwards, and the guard does not know that the wrist is then the lowest part."""
PI05_DROID = STARVLA.with_name("families") / "openpi-pi05_droid"
in_both_spaces = pytest.mark.parametrize("rig", ["pose", "joints"], indirect=True)


class Rig:
    def __init__(self, folder, simulator, stack, space):
        self.folder, self.simulator, self.stack, self.space = folder, simulator, stack, space
        self.camera = V4l2Device(folder)
        write_video(folder / "wrist.mp4", [marker_image()] * 30)
        (folder / "twoam.toml").write_text(CONFIG)

    def start(self, *arguments):
        """Without `--bundle`, the policy is the scripted one."""
        if "--bundle" not in arguments:
            arguments += ("--policy", "tcp://127.0.0.1:5555")
            script = Path(__file__).with_name("scripted_policy.py")
            self.policy = self.stack.enter_context(Run([sys.executable, script, arguments[-1], self.space]))
            self.policy.expect("ready")
        command = module("twoam_runtime.cli.run", "--robot", "franka", *arguments)
        self.run = self.stack.enter_context(Run(command, self.folder, env=self.camera.environment))
        self.process, self.press = self.run.process, self.run.press
        self.stack.callback(lambda: print(*self.run.lines, sep="\n"))
        self.run.expect("shadow run" if "--shadow" in arguments else "the arm is held", timeout_s=30)

    def expect(self, pattern):
        self.run.expect(pattern, timeout_s=8)

    def start_moving(self, *arguments):
        self.start("--say", FAR_LEFT[self.space], *arguments)
        self.press("resume")
        self.simulator.wait_for_speed(0.24)
        time.sleep(0.1)

    def expect_stop(self, since_s, cause):
        stop_s = self.simulator.seconds_to_stop(since_s, watch_s=1.0)
        print(f"measured: stopped {stop_s:.2f} s after: {cause} ({self.space})")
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
        records, rules = [entry.record for entry in self.recording.entries("none")], self.recording.header.rules
        if self.space == "pose":
            assert audit(self.recording.path) == []
            return records
        for stopped, targets in itertools.groupby((r.outputs.target for r in records), lambda target: target is None):
            assert stopped or broken_joint_limits([*targets], rules.limits, FRANKA_HAND, rules.period_s) == []
        return records


@pytest.fixture
def rig(tmp_path, simulator, request):
    with ExitStack() as stack:
        yield Rig(tmp_path, simulator, stack, getattr(request, "param", "pose"))
    wait_until(lambda: not simulator.path(time.monotonic() - 0.5)[2].any())


def within(box_m):
    return [f"--set=limits.workspace_{end}_m={box_m[index].tolist()}" for index, end in enumerate(("min", "max"))]


def tracking_errors_m(simulator, records, rules):
    """Each target against where the simulator says that the hand was when the next was due."""
    sent = [record for record in records if record.outputs.target is not None][:-1]
    times_s, positions, _ = simulator.path()
    due_s = [record.inputs.now_s + rules.period_s for record in sent]
    reached = np.stack([np.interp(due_s, times_s, axis) for axis in positions.T], axis=1)
    return np.linalg.norm(
        reached - [rules.body.pose(record.outputs.target, rules.body.target, "")[:3] for record in sent], axis=1
    )


def test_an_exported_bundle_drives_the_arm_for_a_minute_within_5_mm(tiny_bundle, rig, simulator):
    rig.start("--bundle", tiny_bundle, "--set", "policy.threads=1", "--say", "pick up the cube", *within(BOX_M))
    time.sleep(0.5)
    assert simulator("status")["starts"] == 0, "it starts held"
    rig.press("resume")
    time.sleep(61)
    records = rig.finish()
    errors_m = tracking_errors_m(simulator, records, rig.recording.header.rules)
    rms_m, travel_m = np.sqrt(np.mean(errors_m**2)), simulator.speeds()[1].sum() * 0.01
    print(f"measured: {1e3 * rms_m:.1f} mm RMS, {1e3 * errors_m.max():.1f} mm at most, over {travel_m:.1f} m")
    assert sum(record.outputs.mode == "moving" for record in records) >= 60 * 20 and travel_m > 1
    assert rms_m < 0.005
    assert simulator("status")["starts"] == 1
    seen = next(rig.recording.predictions()).observation
    assert (quarters(seen.agent_view), quarters(seen.wrist_view)) == ("rbkk", "kkbr")


def drive_by_joints(rig, simulator, seconds, *arguments):
    """At 15 Hz, with no fault. It gives the limits that got in the way."""
    simulator("reset", (2, 2), RAISED_RAD)
    rig.start(*arguments, *within(RAISED_BOX_M))
    rig.press("resume")
    time.sleep(seconds + 1)
    records, rules = rig.finish(), rig.recording.header.rules
    errors_m, speeds_m_s, hands = (
        tracking_errors_m(simulator, records, rules),
        simulator.speeds()[1],
        simulator.path()[1],
    )
    rms_m, outside_m = np.sqrt(np.mean(errors_m**2)), np.maximum(RAISED_BOX_M[0] - hands, hands - RAISED_BOX_M[1]).max()
    angles = simulator.joints_rad()
    joint_rad_s, travel_m = np.abs(angles[3:] - angles[:-3]).max() / 0.03, speeds_m_s.sum() * 0.01
    print(
        f"measured: by joints, {1e3 * rms_m:.1f} mm RMS, {1e3 * errors_m.max():.1f} mm at most, over {travel_m:.1f} m,"
    )
    print(f"measured:   up to {speeds_m_s.max():.3f} m/s, {joint_rad_s:.2f} rad/s, {1e3 * outside_m:.1f} mm outside")
    assert rules.contract.rate_hz == 15 and sum(record.outputs.mode == "moving" for record in records) >= seconds * 15
    assert not any(record.outputs.mode == "fault" for record in records) and simulator("status")["starts"] == 1
    # The limits bind the targets, which pull the arm by springs.
    assert rms_m < 0.005 and outside_m < 0.005 and travel_m > 0.2
    assert speeds_m_s.max() < 1.25 * rules.limits.speed_m_s and joint_rad_s < 1.25 * rules.limits.joint_speed_rad_s
    beyond_rad = np.maximum(rules.limits.joint_min_rad - angles, angles - rules.limits.joint_max_rad).max()
    print(f"measured:   and {beyond_rad:.3f} rad beyond a joint's range")
    assert beyond_rad < RANGE_MARGIN_RAD
    return {name for record in records for name in record.outputs.limited}


@pytest.mark.parametrize("rig", ["joints"], indirect=True)
def test_a_droid_policy_that_heads_out_of_the_box_and_the_range_is_kept_in_both(rig, simulator):
    assert drive_by_joints(rig, simulator, 5, "--say", "0.6 0.2 0 -2.2 0 2.2 4 0") >= {"workspace", "joint range"}


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not PI05_DROID.is_dir(), reason="openpi's test checkpoint is not in ../shared")
@pytest.mark.parametrize("rig", ["joints"], indirect=True)
def test_the_pi05_droid_bundle_drives_the_arm_for_a_minute_within_every_limit(rig, simulator):
    options = "--openpi-config=pi05_droid", f"--tokenizer={PI05_DROID}/tokenizer", "--embodiment=droid"
    bundle = rig.folder / "droid.twoam"
    subprocess.run(module("twoam_export.cli", "--ckpt", PI05_DROID, "--out", bundle, *options), check=True)
    drive_by_joints(rig, simulator, 60, "--bundle", bundle, "--set=policy.threads=1", "--say", "pick up the cube")


def test_a_way_home_that_leaves_the_box_is_refused(rig, simulator):
    simulator("reset", (2, 2), (2.4, -0.785, 0, -2.356, 0, 1.571, 0.785))  # It would swing round the base.
    rig.start(
        "--say", FAR_LEFT["pose"], "--set=limits.workspace_min_m=[-1,-1,0]", "--set=limits.workspace_max_m=[1,0.25,1]"
    )
    rig.press("home")
    rig.expect("fault: .*home failed: the way home goes 57 mm above the workspace's y")
    assert simulator("status")["starts"] == 0


def test_homing_may_enter_the_box_and_a_hold_ends_it(rig, simulator):
    rig.start("--say", FAR_LEFT["pose"], "--set=limits.workspace_min_m=[0.2,-0.5,0.4]")
    rig.press("home")
    simulator.wait_for_speed(0.08)
    since_s = time.monotonic()
    rig.press("hold")
    rig.expect_stop(since_s, "operator: hold")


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
    grasp_s, release_s = status["gripper_calls_s"]  # Each is sent once, and nothing else is.
    during = [r for r in records for begin_s, end_s in (grasp_s, release_s) if begin_s <= r.inputs.now_s <= end_s]
    late_ms = [record.late_ms + record.step_ms for record in during]
    print(f"measured: the cube is {1e3 * miss_m:.1f} mm from its goal")
    print(f"measured: gripper calls of {np.ptp(grasp_s):.1f} and {np.ptp(release_s):.1f} s, with each of")
    print(f"measured:   {len(during)} targets sent at most {max(late_ms):.1f} ms after its tick was due")
    assert miss_m < 0.01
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


@in_both_spaces
def test_a_killed_policy_holds_the_arm(rig):
    rig.start_moving()
    since_s = time.monotonic()
    rig.policy.process.kill()
    rig.expect_stop(since_s, "hold: the connection to the policy broke")


@in_both_spaces
def test_a_frozen_camera_holds_the_arm_until_it_is_back(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    rig.camera.frozen.touch()
    rig.expect_stop(since_s, "hold: the (agent_view|exterior_image_1_left) camera is stale")
    rig.camera.frozen.unlink()
    simulator.wait_for_speed(0.1)


@in_both_spaces
def test_a_nan_chunk_latches(rig):
    rig.start_moving("--set=limits.chunk_age_s=0.6")  # Or the first chunk would last until the arm is there.
    rig.policy.process.send_signal(signal.SIGUSR1)
    rig.expect_stop(float(rig.policy.expect(r"^[\d.]+$", 5)[0]), "fault: .*NaN")
    rig.expect_latch()


@in_both_spaces
def test_a_frozen_loop_latches(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    rig.process.send_signal(signal.SIGSTOP)
    time.sleep(1)
    rig.process.send_signal(signal.SIGCONT)
    rig.expect_stop(since_s, "fault: the control loop stalled")
    assert simulator("status")["aborts"] == 0, "the driver braked, and did not leave it to the arm"
    rig.expect_latch()


@in_both_spaces
def test_a_reflex_latches(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    simulator("reflex")
    rig.expect_stop(since_s, "fault: .*cartesian_reflex")
    rig.expect_latch()


@in_both_spaces
def test_a_lost_link_latches_and_reset_connects_again(rig, simulator):
    rig.start_moving()
    since_s = time.monotonic()
    simulator("link", False)
    rig.expect_stop(since_s, "fault: .*no link to the arm")
    simulator("link", True)
    rig.expect_latch()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@in_both_spaces
def test_a_signal_stops_the_arm_and_leaves_no_process(rig, simulator, number):
    rig.start_moving()
    children, since_s = rig.run.children(), time.monotonic()
    rig.process.send_signal(number)
    stop_s = simulator.seconds_to_stop(since_s, watch_s=0.8)
    print(f"measured: stopped {stop_s:.2f} s after {number.name} ({rig.space})")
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
