"""Runs LIBERO's own environment, controller, predicates and renderer: `python libero_oracle.py FOLDER`.

It is a script because importing LIBERO changes the process that does it.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from twoam_sim.assets import find_assets
from twoam_sim.build import open_libero, problem_text
from twoam_sim.tasks import CENTER, TASKS

CAMERAS = ("agentview", "robot0_eye_in_hand")


def region(place):
    return f"kitchen_table_{place}" if place == CENTER else f"{place}_contain_region" if "basket" in place else place


def run(folder):
    given = np.load(folder / "given.npz")
    task = TASKS[int(given["task"])]
    (folder / "scene.bddl").write_text(problem_text(task.scene))
    env = open_libero(folder / "scene.bddl", find_assets())
    env.has_offscreen_renderer = True
    env.reset_from_xml_string(env.sim.model.get_xml())
    if task.scene.cabinet:
        cabinet = env.sim.model.body_name2id("wooden_cabinet_1_main")
        env.sim.model.body_pos[cabinet], env.sim.model.body_quat[cabinet] = given["cabinet"][:3], given["cabinet"][3:]
    env.robots[0].controller.update_initial_joints(given["home"])
    env.sim.set_state_from_flattened(given["layout"])
    env.sim.forward()
    for _ in range(20):
        env.step([0, 0, 0, 0, 0, 0, -1])
    views = [env.sim.render(128, 128, camera_name=name) for name in CAMERAS]

    readings = []
    for action in given["actions"]:
        env.step(action)
        env.sim.forward()
        seen = env._get_observations(force_update=True)
        readings.append(np.concatenate([seen[f"robot0_{key}"] for key in ("eef_pos", "eef_quat", "gripper_qpos")]))

    holds = []
    for state in given["states"]:
        env.sim.set_state_from_flattened(state)
        env.sim.forward()
        moves = (move for branch in task.branches for move in branch)
        holds.append([env._eval_predicate(["in" if "basket" in at else "on", item, region(at)]) for item, at in moves])
    probed = probe(env, given["probe_states"], given["probe_actions"], given["probe_views"])
    np.savez(
        folder / "answer.npz", readings=readings, holds=holds, views=views, masses=env.sim.model.body_mass, **probed
    )


def probe(env, states, actions, drawn):
    """From each state: what robosuite observes, and what its controller and gripper make of an action."""
    from robosuite.utils.transform_utils import quat2axisangle, quat2mat

    robot, found = env.robots[0], defaultdict(list)
    for step, (state, action) in enumerate(zip(states, actions, strict=True)):
        env.sim.set_state_from_flattened(state)
        env.sim.forward()
        seen = env._get_observations(force_update=True)
        position, quat, fingers = (seen[f"robot0_{key}"] for key in ("eef_pos", "eef_quat", "gripper_qpos"))
        found["sensors"].append(np.concatenate([position, quat, fingers]))
        found["policy_states"].append(np.concatenate([position, quat2axisangle(quat.copy()), fingers]))
        if step in drawn:
            found["frames"].append([env.sim.render(256, 256, camera_name=name) for name in CAMERAS])
        site_to_hand = env.sim.data.get_site_xmat("gripper0_grip_site").T @ quat2mat(quat)
        robot.gripper.current_action, env.timestep = np.zeros(2), 0
        env.step(action)
        found["goal_positions"].append(robot.controller.goal_pos)
        found["goal_rotations"].append(robot.controller.goal_ori @ site_to_hand)
        found["closing"].append(robot.gripper.current_action[1] > 0)
    return found


if __name__ == "__main__":
    run(Path(sys.argv[1]))
