"""LIBERO as peers' clients meet it: robosuite's observations and delta actions, over twoam's simulation of its scenes.

The conversions are written with scipy from robosuite's definitions, and share no code with the adapters.
"""

import time
from types import SimpleNamespace

import numpy as np
from scipy.spatial.transform import Rotation

from twoam import Command
from twoam.steering import AgentView
from twoam_sim import scripted
from twoam_sim.robot import open_robot

BASE = np.array([-0.66, 0, 0.912])
HAND_TO_SITE = Rotation.from_euler("z", -90, degrees=True)
VIEWS = ("agentview_image", "robot0_eye_in_hand_image")


class RobosuiteEnv:
    def __init__(self, **options):
        self.world = open_robot(options, time.monotonic)
        self.robots = [SimpleNamespace(controller=SimpleNamespace(ee_pos=np.zeros(3), ee_ori_mat=np.eye(3)))]
        self._agent = scripted.open_agent(self.world.agent_options)
        self.close = self.world.close

    def observe(self):
        state = self.world.read().state.astype(float)
        agent_view, wrist_view = (camera.latest().image[::-1] for camera in self.world.cameras)  # OpenGL's rows.
        return {
            "agentview_image": agent_view,
            "robot0_eye_in_hand_image": wrist_view,
            "robot0_eef_pos": state[:3] + BASE,
            "robot0_eef_quat": state[3:7],
            "robot0_gripper_qpos": np.array([0.04, -0.04]) * (1 - state[7]),
        }

    def move(self, action):
        state, action = self.world.read().state, np.clip(action, -1, 1)
        rotation = Rotation.from_rotvec(0.5 * action[3:6]) * Rotation.from_quat(state[3:7])
        self.world.send(np.array([*state[:3] + 0.05 * action[:3], *rotation.as_quat(), action[6] > 0]))
        self.world.advance()

    def move_to(self, goal):
        """With the controller in absolute mode."""
        hand = Rotation.from_rotvec(goal[3:6]) * HAND_TO_SITE.inv()
        self.world.send(np.array([*goal[:3] - BASE, *hand.as_quat(), goal[6] > 0]))
        self.world.advance()

    def step(self, action):
        self.move(action)
        return self.observe(), 0.0, self.over, {}

    @property
    def over(self):
        return bool(self.world.score.relaxed or self.world.finished)

    def steer(self):
        """The scripted Agent's subtask, and its points in the mirror image that these clients send."""
        view = AgentView("episode", 0, "", np.zeros((4, 4, 3), np.uint8), self.world.read().state)
        command = self._agent.decide(view).command or Command("wait")
        return command.subtask, {name: [1000 - x, y] for name, (x, y) in command.points.items()}


def openpi_episode(env, address, replan_steps=5):
    """What openpi's LIBERO example does, with its client and its image tools, and with hints."""
    from openpi_client import image_tools
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    client = WebsocketClientPolicy(address)
    while not env.over:
        request, (prompt, hints) = openpi_request(env.observe()), env.steer()
        for key in ("observation/image", "observation/wrist_image"):
            request[key] = image_tools.resize_with_pad(request[key], 224, 224)
        for action in client.infer(request | hints | {"prompt": prompt})["actions"][:replan_steps]:
            env.move(action)
    return env.world.score.relaxed


def vla_eval_episode(env, address):
    """vla-eval's own connection, runner and LIBERO benchmark, given `env` and hints."""
    import anyio
    from vla_eval.benchmarks.libero.benchmark import LIBEROBenchmark
    from vla_eval.connection import Connection
    from vla_eval.runners import SyncEpisodeRunner
    from vla_eval.specs import DimSpec, check_specs

    class Steered(LIBEROBenchmark):
        def reset(self, task):
            self._env = env
            return env.observe()

        def make_obs(self, raw_obs, task):
            if env.world.steps % 16 == 0:
                self.prompt, self.hints = env.steer()
            return super().make_obs(raw_obs, {"name": self.prompt}) | self.hints

    async def run():
        async with Connection(address, max_retries=1) as connection:
            info = connection.server_info
            benchmark = Steered(**info["observation_params"])
            action, observation = (
                {name: DimSpec.from_dict(spec) for name, spec in info[key].items()}
                for key in ("action_spec", "observation_spec")
            )
            assert not check_specs(action, benchmark.get_action_spec(), observation, benchmark.get_observation_spec())
            await SyncEpisodeRunner().run_episode(benchmark, {"name": "task"}, connection)

    anyio.run(run)
    return env.world.score.relaxed


def openpi_request(raw):
    views = [np.ascontiguousarray(raw[key][::-1, ::-1]) for key in VIEWS]
    rotation = Rotation.from_quat(raw["robot0_eef_quat"]).as_rotvec()
    state = np.concatenate([raw["robot0_eef_pos"], rotation, raw["robot0_gripper_qpos"]])
    return {"observation/image": views[0], "observation/wrist_image": views[1], "observation/state": state}


def paper_request(raw):
    """As the 2AM authors' evaluator sends it: upright, with the grip site in the base frame and two keys for each."""
    image, wrist = (np.ascontiguousarray(raw[key][::-1]) for key in VIEWS)
    site = (Rotation.from_quat(raw["robot0_eef_quat"]) * HAND_TO_SITE).as_matrix()
    state = np.concatenate([raw["robot0_eef_pos"] - BASE, site[:, 0], site[:, 1], raw["robot0_gripper_qpos"]])
    slashed = {"observation/image": image, "observation/wrist_image": wrist, "observation/state": state}
    dotted = {"observation.images.image": image, "observation.images.wrist_image": wrist, "observation.state": state}
    return slashed | dotted


def paper_goal(action):
    """That evaluator's ten numbers as the input of robosuite's controller in absolute mode."""
    site = Rotation.from_matrix(np.column_stack([action[3:6], action[6:9], np.cross(action[3:6], action[6:9])]))
    return np.array([*action[:3] + BASE, *site.as_rotvec(), action[9]])
