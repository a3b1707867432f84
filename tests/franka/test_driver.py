"""The driver by itself, against the simulator."""

import os
import signal
import subprocess
import time
import xml.etree.ElementTree as ET
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from support.cameras import wait_until
from support.franka import ROBOT, STOP_LIMIT_S
from twoam import embodiment, pose
from twoam.embodiment import Embodiment, Gripper, Joints, Pose
from twoam.errors import InputError, TwoamError
from twoam.spec import Contract
from twoam_runtime.robots.fit import fit
from twoam_runtime.robots.franka import kinematics, open_robot

pytestmark = pytest.mark.franka

DROID = embodiment.load("droid")
in_both_spaces = pytest.mark.parametrize("robot", [Embodiment(), DROID], ids=["pose", "joints"], indirect=True)
with_joints = pytest.mark.parametrize("robot", [DROID], ids=["joints"], indirect=True)


@pytest.fixture
def robot(simulator, request):
    robot = open_robot(ROBOT, time.monotonic)
    robot.adapt(getattr(request, "param", Embodiment()))
    yield robot
    robot.close()


def driver_process():
    (driver,) = [child for child in psutil.Process().children() if "franka.driver" in " ".join(child.cmdline())]
    return driver


def play(robot, targets):
    """Send one target a tick, and return the state one tick after each, and the longest that a tick's calls took."""
    states, longest_s, due_s = [], 0.0, time.monotonic()
    for target in targets:
        started_s = time.monotonic()
        robot.send(target)
        robot.read()
        longest_s = max(longest_s, time.monotonic() - started_s)
        due_s += 1 / robot.info.rate_hz
        time.sleep(max(0.0, due_s - time.monotonic()))
        states.append(robot.read().state)
    return np.array(states), longest_s


def here(robot):
    """The target that would keep it where it is."""
    return robot.info.body.measured(robot.read().state)


def space_of(robot):
    return "joints" if isinstance(robot.info.body.target[0], Joints) else "pose"


def sweep(robot, seconds=0.6):
    """Targets that speed up sideways to the guard's default limits."""
    period_s = 1 / robot.info.rate_hz
    times_s = period_s * np.arange(1, round(seconds / period_s) + 1)
    targets, way_m = np.tile(here(robot), (len(times_s), 1)), np.cumsum(np.minimum(1.5 * times_s, 0.25)) * period_s
    if space_of(robot) == "pose":
        targets[:, 1] += way_m
    else:
        targets[:, 0] += way_m / np.hypot(*robot.read().state[:2])
    return targets


def assert_latched(simulator, robot, cause):
    assert cause in wait_until(lambda: robot.read().fault)
    starts = simulator("status")["starts"]
    states, _ = play(robot, sweep(robot, 0.4))
    assert simulator("status")["starts"] == starts and np.ptp(states[:, :3], axis=0).max() < 1e-3
    with pytest.raises(TwoamError, match="did not home"):
        robot.home()
    robot.recover()
    states, _ = play(robot, sweep(robot, 0.4))
    assert robot.read().fault is None and states[-1, 1] - states[0, 1] > 0.03


def test_connecting_moves_nothing_and_reports_the_true_pose(simulator, robot):
    time.sleep(0.3)
    reading = robot.read()
    assert simulator("status")["starts"] == 0 and robot.mode == "Idle" and reading.fault is None
    assert reading.state[:3] == pytest.approx(simulator.path()[1][-1], abs=1e-4)
    assert pose.angle(reading.state[3:7], np.array([1.0, 0, 0, 0])) < 0.01  # The hand points straight down.
    assert reading.state[7] == pytest.approx(0, abs=0.01)
    assert 0 <= time.monotonic() - reading.time_s < 0.15


def test_follows_a_turning_circle(robot):
    start = robot.read().state
    phase = np.pi * (1 - np.cos(np.linspace(0, np.pi, 60)))
    targets = np.tile(start, (len(phase), 1))
    targets[:, 0] += 0.07 * (np.cos(phase) - 1)
    targets[:, 1] += 0.07 * np.sin(phase)
    targets[:, 3:7] = pose.turn(start[3:7], np.sin(phase)[:, None] * [0.1, 0.1, 0.25])
    targets[::2, 3:7] *= -1
    states, _ = play(robot, targets)
    error_m = np.linalg.norm(states[:, :3] - targets[:, :3], axis=1)
    print(f"measured: a circle, {1000 * np.sqrt(np.mean(error_m**2)):.1f} mm RMS")
    assert np.sqrt(np.mean(error_m**2)) < 0.005
    assert pose.angle(states[:, 3:7], targets[:, 3:7]).max() < 0.06


@in_both_spaces
def test_a_command_expires_in_cpp_while_all_python_is_stuck(simulator, robot):
    from twoam_runtime.robots.franka.arm import Arm
    from twoam_runtime.robots.franka.settings import FrankaSettings

    targets, space, period_s = sweep(robot)[:, :7], space_of(robot), 1 / robot.info.rate_hz
    robot.close()
    arm = Arm(FrankaSettings(**ROBOT))
    for target in targets:
        arm.track(space, target, period_s)
        last_s = time.monotonic()
        while time.monotonic() < last_s + period_s:
            arm.update()
            time.sleep(0.005)
    stop_s = simulator.seconds_to_stop(last_s + period_s)
    print(f"measured: stopped {stop_s:.2f} s after Python got stuck ({space})")
    assert stop_s < STOP_LIMIT_S and not simulator.path()[2][-1] and simulator("status")["aborts"] == 0
    with pytest.raises(TwoamError, match="expired"):
        arm.track(space, targets[-1], period_s)
    assert simulator("status")["starts"] == 1


@pytest.mark.parametrize("robot", [Embodiment(), replace(DROID, rate_hz=5)], ids=["pose", "5 Hz"], indirect=True)
def test_silence_latches_until_recovery(simulator, robot):
    play(robot, sweep(robot))
    assert simulator.seconds_to_stop(time.monotonic(), watch_s=0.8) < STOP_LIMIT_S
    assert_latched(simulator, robot, "expired")


def test_a_killed_driver_is_named_and_recovery_starts_another(simulator, robot):
    play(robot, sweep(robot))
    driver_process().send_signal(signal.SIGKILL)
    time.sleep(STOP_LIMIT_S)
    assert_latched(simulator, robot, "driver process ended")


@pytest.mark.parametrize(("index", "value", "cause"), [(1, 0.3, "jumped"), (0, np.nan, "finite"), (3, 0.0, "unit")])
def test_an_unguarded_target_is_refused(simulator, robot, index, value, cause):
    target = robot.read().state
    target[index] = value
    robot.send(target)
    assert cause in wait_until(lambda: robot.read().fault)
    assert simulator("status")["starts"] == 0


@with_joints
@pytest.mark.parametrize(("index", "value", "cause"), [(6, 0.0, "jumped"), (7, np.nan, "finite")])
def test_an_unguarded_joint_target_is_refused(simulator, robot, index, value, cause):
    target = here(robot)
    target[index] = value
    robot.send(target)
    assert cause in wait_until(lambda: robot.read().fault)
    assert simulator("status")["starts"] == 0


def test_stop_is_no_fault_and_send_resumes(simulator, robot):
    play(robot, sweep(robot))
    stopped_s = time.monotonic()
    robot.stop()
    assert simulator.seconds_to_stop(stopped_s, watch_s=0.8) < STOP_LIMIT_S and not simulator.path()[2][-1]
    play(robot, sweep(robot, 0.2))
    assert robot.read().fault is None and simulator("status")["starts"] == 2


def test_homes_slowly(simulator, robot):
    robot.home()
    assert robot.read().state[:3] == pytest.approx([0.307, 0, 0.487], abs=0.003)  # Franka's ready pose.
    assert 0.02 < simulator.speeds()[1].max() < 0.25


def test_homing_follows_the_path_that_was_planned(simulator):
    simulator("reset", (2, 2), (0.5, -0.6, 0.1, -1.9, 0.3, 1.6, 0.2))
    with closing(open_robot(ROBOT, time.monotonic)) as robot:
        planned = robot.home_path()
        robot.home()
    strayed_m = np.linalg.norm(simulator.path()[1][:, None] - planned, axis=-1).min(axis=1).max()
    print(f"measured: homing strays {1e3 * strayed_m:.1f} mm from its planned path")
    assert strayed_m < 0.002 and np.linalg.norm(planned[0] - planned[-1]) > 0.2


def test_closing_interrupts_homing(simulator, robot):
    with ThreadPoolExecutor() as pool:
        homing = pool.submit(robot.home)
        simulator.wait_for_speed(0.08)
        closed_s = time.monotonic()
        robot.close()
    assert simulator.seconds_to_stop(closed_s, watch_s=0.8) < STOP_LIMIT_S and simulator("status")["aborts"] == 0
    assert isinstance(homing.exception(), TwoamError)


def contract(kind, **changes):
    return Contract.of(replace(kind, **changes), image_size=(64, 64), weights="starter")


def test_it_takes_on_the_policys_rate_targets_and_state(simulator, robot):
    fit(robot, contract(DROID))
    state = robot.read().state
    assert robot.info.rate_hz == 15 and robot.info.body.target == (Joints(count=7), Gripper())
    assert state[8:] == pytest.approx(simulator.joints_rad()[-1], abs=1e-4)
    fit(robot, contract(Embodiment(), state=DROID.state, action=(Pose(),), rate_hz=50))
    assert robot.info.body.target == (Pose(),) and robot.read().state == pytest.approx(state, abs=1e-4)
    fit(robot, contract(Embodiment()))
    assert robot.read().state == pytest.approx(state[:8], abs=1e-4)
    for unfit, message in [
        (contract(DROID, rate_hz=4), "4 Hz, but franka runs at 5 Hz"),
        (contract(DROID, rate_hz=60), "60 Hz, but franka runs at 50 Hz"),
        (contract(embodiment.load("so101")), "5 joints, a gripper, but franka takes 7 joints"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(robot, unfit)
    assert simulator("status")["starts"] == 0


@pytest.mark.parametrize("tool_m", [(0, 0, 0), (0.03, -0.02, 0.1)])
def test_its_kinematics_are_the_simulators_and_libfrankas_with_whatever_tool_desk_defines(simulator, tool_m):
    import franky

    simulator("mount_tool", tool_m)
    with closing(open_robot(ROBOT, time.monotonic)) as robot:
        robot.adapt(DROID)
    angles = np.random.default_rng(0).uniform(-np.pi, np.pi, (200, 7))
    arm = franky.Robot(ROBOT["address"], realtime_config=franky.RealtimeConfig.Ignore)
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # libfranka has raised this thread.
    model, state = arm.model, arm.state

    def by_libfranka(frame):
        poses = (model.pose(frame, row, state.F_T_EE, state.EE_T_K) for row in angles)
        return np.array([[*found.translation, *found.quaternion] for found in poses])

    chain = robot.info.body.kinematics[""]
    pairs = [(chain, by_libfranka(franky.Frame.EndEffector)), (kinematics.FLANGE, by_libfranka(franky.Frame.Flange))]
    pairs.append((chain, np.array(simulator("hand_poses", angles.tolist()))))
    if not any(tool_m):
        pairs.append((kinematics.FRANKA_HAND, pairs[-1][1]))
    for ours, expected in pairs:
        errors = Pose().errors(ours.pose(angles), expected)
        assert errors["position_mm"].max() < 0.01 and errors["rotation_deg"].max() < 0.01


def test_a_tool_that_changed_while_the_link_was_down_is_refused(simulator, robot):
    driver_process().kill()
    wait_until(lambda: robot.read().fault)
    simulator("mount_tool", (0, 0, 0.1))
    for _ in range(2):
        with pytest.raises(TwoamError, match="end effector was changed"):
            robot.recover()


def test_at_either_end_of_the_default_ranges_an_fr3_allows_the_guards_full_speed(simulator, robot):
    limits = robot.info.limits
    joints = [j for j in ET.fromstring(simulator("urdf")).iter("joint") if j.get("type") == "revolute"]
    for joint, low, high in zip(joints, limits.joint_min_rad, limits.joint_max_rad, strict=True):
        ends, braking = joint.find("limit"), joint.find("position_based_velocity_limits")
        room_rad = min(low - float(ends.get("lower")), float(ends.get("upper")) - high)
        allowed_rad_s = np.sqrt(2 * float(braking.get("deceleration_limit")) * room_rad)
        assert allowed_rad_s - float(braking.get("velocity_offset")) >= limits.joint_speed_rad_s


@pytest.mark.parametrize("rate_hz", [5, 15, 50])
def test_follows_every_joint_at_any_rate(simulator, robot, rate_hz):
    robot.adapt(replace(DROID, rate_hz=rate_hz))
    targets = np.tile(here(robot), (2 * rate_hz, 1))
    wave = 1 - np.cos(np.linspace(0, 2 * np.pi, len(targets)))
    targets[:, :7] += np.outer(wave, [0.1, -0.1, 0.1, 0.1, -0.25, 0.25, 0.3])
    states, _ = play(robot, targets)
    error_deg = np.degrees(np.abs(states[:, 8:] - targets[:, :7]).max())
    print(f"measured: at {rate_hz} Hz, no joint is over {error_deg:.1f}° from its target")
    assert error_deg < 2 and robot.read().fault is None and simulator("status")["starts"] == 1


def test_joint_springs_press_on_the_floor_no_harder_than_push_force(simulator):
    simulator("reset", (2, 2), (0, 0.45, 0, -2.35, 0, 2.8, np.pi / 4))
    with closing(open_robot(ROBOT | {"push_force_n": 20}, time.monotonic)) as robot:
        robot.adapt(DROID)
        targets = np.tile(here(robot), (25, 1))
        targets[:, 1] += np.linspace(0, 0.3, 25).clip(max=0.2)
        play(robot, targets)
        depth_m, push_n = -kinematics.FRANKA_HAND.pose(targets[-1, :7])[2], simulator("push_n")
    print(
        f"measured: {push_n:.0f} N on the floor at push_force_n = 20, with the target {1e3 * depth_m:.0f} mm below it"
    )
    assert depth_m > 0.04 and 10 < push_n < 25


def test_a_width_grasps_and_a_restart_neither_drops_the_object_nor_grasps_it_again(simulator, robot):
    def send(robot, closure, ticks):
        play(robot, [np.r_[here(robot)[:7], closure]] * ticks)

    simulator("object_in_hand", 0.06)
    send(robot, 0.25, 26)
    robot.close()
    with closing(open_robot(ROBOT, time.monotonic)) as restarted:
        held = here(restarted)[7]
        assert held == pytest.approx(0.25, abs=0.01)
        send(restarted, held, 2)
        simulator("object_in_hand", 0.057)
        send(restarted, held, 8)
        send(restarted, 1.0, 4)
        status = simulator("status")
        assert len(status["gripper_calls_s"]) == 1 and status["width_m"] == pytest.approx(0.057, abs=0.001)
        send(restarted, 0.0, 10)
        assert simulator("status")["width_m"] > 0.075


def test_a_gripper_call_that_hangs_stops_the_arm_until_recovery(simulator, robot):
    simulator("jam_gripper", True)
    play(robot, [np.r_[here(robot)[:7], 1.0]] * 85)
    simulator("jam_gripper", False)
    assert_latched(simulator, robot, "the gripper did not grasp in 4 s")


def test_only_the_control_thread_is_real_time(robot):
    def real_time(process):
        return [task for task in Path(f"/proc/{process.pid}/task").iterdir() if os.sched_getscheduler(int(task.name))]

    allowed = subprocess.run(["chrt", "--fifo", "99", "true"]).returncode == 0
    driver = driver_process()
    assert not real_time(driver)
    play(robot, [robot.read().state] * 4)
    wait_until(lambda: len(real_time(driver)) == allowed, 0.1)  # The main thread is raised for a moment on each tick.
    assert not real_time(psutil.Process())


def test_a_real_arm_is_refused_without_a_real_time_kernel(simulator):
    realtime = Path("/sys/kernel/realtime")
    if realtime.exists():
        open_robot({"address": "127.0.0.1"}, time.monotonic).close()
    else:
        with pytest.raises(TwoamError, match="PREEMPT_RT"):
            open_robot({"address": "127.0.0.1"}, time.monotonic)


def test_other_firmware_names_the_wheel_for_it(simulator):
    simulator("old_firmware")
    with pytest.raises(TwoamError, match=r"robot server 5.*pip install.*by-robot-server-version/5/"):
        open_robot(ROBOT, time.monotonic)


def test_no_arm_at_the_address(simulator):
    with pytest.raises(TwoamError, match=r"127\.0\.0\.2.*activate FCI"):
        open_robot(ROBOT | {"address": "127.0.0.2"}, time.monotonic)
