"""franky-sim, with a cube, a log of what physically happened, and faults on request. It runs in its own environment.

Each line on standard input is a JSON list of a method of `Rig` and its arguments, and is answered by a line of JSON.
franky-sim has no reflexes and never notices a silent client, so both are emulated here.
"""

import bisect
import contextlib
import json
import os
import select
import struct
import sys
import time
import xml.etree.ElementTree as ET
from pathlib import Path

import franky_sim
import mujoco
import numpy as np
import pinocchio
from franky_sim import SimulationServer
from franky_sim.franka_gripper_server import _MotionState
from franky_sim.franka_robot_protocol import AutomaticErrorRecoveryCommand, MoveStatus, RobotCommand, RobotMode
from franky_sim.franka_server import BaseCommand, ConnectCommand
from franky_sim.mujoco_simulator import MujocoSimulator

START_RAD = (0.0, -0.2, 0.0, -2.4, 0.0, 2.2, np.pi / 4)
STEP_S = 0.001
LOG_EVERY = 10
LOST_PACKETS = 100
"""A real arm stops after 20. More leaves room for a busy machine, and only makes the stop later."""
MAX_BACKLOG_S = 0.05
GRIPPER_CALL_S = 1.05
"""No gripper command returns sooner."""
CARTESIAN_REFLEX, COMMUNICATION_VIOLATION = 7, 25
"""Positions in libfranka's list of errors."""


class Rig:
    def __init__(self):
        self.sim = MujocoSimulator()
        self.sim.init()
        self.robot = self.sim.add_robot(START_RAD, initial_hand_width=0.08)
        self.furnish()
        self.server = SimulationServer(self.sim, hostname_candidates=["127.0.0.1"])
        self.server.init()
        self.arm = self.robot.server
        self.start_qpos = self.sim.data.qpos.copy()
        self.arm_qpos = [
            joint.qposadr[0]
            for joint in map(self.sim.model.joint, range(self.sim.model.njnt))
            if joint.type[0] == mujoco.mjtJoint.mjJNT_HINGE
        ]
        self.steps = self.silent_steps = 0
        self.intercept()
        self.reset()

    def furnish(self):
        self.add_cube("cube", "2 2 0.02")

    def add_cube(self, name, position):
        cube = ET.SubElement(self.sim.worldbody, "body", name=name, pos=position)
        ET.SubElement(cube, "freejoint", name=name)
        return ET.SubElement(cube, "geom", type="box", size="0.02 0.02 0.02", mass="0.05")

    def intercept(self):
        arm, handle, start = self.arm, self.arm._handle_udp_command, self.arm.start_motion
        gripper, answer = arm.gripper_server, arm.gripper_server._check_motion_state

        set_hand_goal = self.robot.set_hand_goal
        self.robot.set_hand_goal = lambda width_m, *rest: set_hand_goal(max(width_m, self.object_m), *rest)

        def heard(packet):
            self.silent_steps = 0
            handle(packet)

        def start_motion(*arguments):
            self.silent_steps, self.error = 0, None
            self.starts += 1
            start(*arguments)

        def answer_late():
            call_s = self.gripper_calls_s.setdefault(
                (gripper._pending_tcp_socket, gripper._pending_command_id), [time.monotonic()] * 2
            )
            call_s[1] = time.monotonic()
            if call_s[1] - call_s[0] > GRIPPER_CALL_S and not self.jammed:
                answer()

        def recover(command, _):
            self.error = None
            command.reply(0)

        def state_bytes():
            state = arm.robot_state
            if self.error is not None:
                reason = tuple(index == self.error for index in range(41))
                state = state.replace(robot_mode=RobotMode.kReflex, errors=reason, reflex_reason=reason)
            return state.pack_state()

        arm._handle_udp_command, arm.start_motion, arm._get_state_bytes = heard, start_motion, state_bytes
        gripper._check_motion_state, AutomaticErrorRecoveryCommand.handle = answer_late, recover

    def reset(self, cube_xy=(2, 2), start_rad=START_RAD):
        data, self.object_m, self.jammed = self.sim.data, 0.0, False
        data.qpos[:], data.qvel[:] = self.start_qpos, 0
        data.qpos[self.arm_qpos] = start_rad
        data.joint("cube").qpos[:2] = cube_xy
        mujoco.mj_forward(self.sim.model, data)
        self.robot.set_hand_goal(0.08, 0.1, 70)
        self.arm.reset_state()
        self.arm.gripper_server.reset_state()
        self.arm.gripper_server._motion_state = _MotionState.IDLE
        self.arm.gripper_server._is_grasping = False
        self.robot.set_NE_T_EE(tuple(np.eye(4).ravel()))
        self.rows, self.starts, self.aborts, self.error, self.linked = [], 0, 0, None, True
        self.gripper_calls_s = {}

    def reflex(self, error=CARTESIAN_REFLEX):
        motion = self.arm.current_motion_id
        self.arm.stop_motion(send_preemption_signal=False)
        self.arm.reset_current_motion_id()
        self.error = error
        self.aborts += 1
        BaseCommand.send_response(self.arm._tcp_socket, RobotCommand.kMove, motion, MoveStatus.kReflexAborted)

    def link(self, up):
        self.linked = up

    def object_in_hand(self, width_m):
        """Closing fingers stop at this width, and those that grip something follow it."""
        self.object_m = width_m
        if self.arm.gripper_server._is_grasping:
            self.robot.set_hand_goal(width_m, 0.1, 70)

    def jam_gripper(self, jammed):
        self.jammed = jammed

    def mount_tool(self, xyz):
        self.robot.set_NE_T_EE(tuple(pinocchio.SE3(np.eye(3), np.array(xyz)).homogeneous.ravel(order="F")))

    def hand_poses(self, angles):
        return [pinocchio.SE3ToXYZQUAT(self.robot.kinematics(row)).tolist() for row in angles]

    def urdf(self):
        return (Path(franky_sim.__file__).parent / "assets" / "fr3.urdf").read_text()

    def push_n(self):
        """How hard the arm presses on the floor."""
        model, data, wrench, total_n = self.sim.model, self.sim.data, np.zeros(6), 0.0
        for index, contact in enumerate(data.contact):
            bodies = model.geom_bodyid[contact.geom]
            if 0 in bodies and model.body_dofnum[bodies.max()] < 6 and model.body_weldid[bodies.max()]:
                mujoco.mj_contactForce(model, data, index, wrench)
                total_n += wrench[0]
        return total_n

    def old_firmware(self):
        """Refuse the next client as a Panda would."""

        def refuse(command, *_, **__):
            ConnectCommand.handle = accept
            command.reply(1, struct.pack("<H", 5))

        accept, ConnectCommand.handle = ConnectCommand.handle, refuse

    def log(self, since_s):
        """Rows of time, the hand's xyz, whether a client is in control, and the joints."""
        return self.rows[bisect.bisect(self.rows, [since_s]) :]

    def status(self):
        cube = self.sim.data.body("cube").xpos.tolist()
        calls_s = list(self.gripper_calls_s.values())
        return {
            "starts": self.starts,
            "aborts": self.aborts,
            "cube": cube,
            "gripper_calls_s": calls_s,
            "width_m": self.robot.hand_width,
        }

    def step(self):
        if self.linked:
            self.arm.process_commands()
        else:
            self.arm._post_process_commands()
        self.sim.step()
        if self.linked:
            self.arm.send_state()
        self.steps += 1
        self.silent_steps += 1
        if self.arm.current_motion_id and self.silent_steps > LOST_PACKETS:
            self.reflex(COMMUNICATION_VIOLATION)
        if self.steps % LOG_EVERY == 0:
            hand = self.robot.kinematics(self.robot.inner_state.q).translation
            self.rows.append([time.monotonic(), *hand, bool(self.arm.current_motion_id), *self.robot.inner_state.q])


def serve(rig):
    with contextlib.suppress(PermissionError):  # A real arm's controller does not share its CPU.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(50))
    print("null", flush=True)
    due_s = time.monotonic()
    while True:
        if select.select([sys.stdin], [], [], max(0.0, due_s - time.monotonic()))[0]:
            if not (line := sys.stdin.readline()):
                return
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(rig, method)(*arguments)), flush=True)
        rig.step()
        due_s = max(due_s + STEP_S, time.monotonic() - MAX_BACKLOG_S)


if __name__ == "__main__":
    serve(Rig())
