"""LeRobot's own LIBERO processing of robosuite's observations: `python lerobot_oracle.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
from lerobot.envs.utils import preprocess_observation
from lerobot.processor.env_processor import LiberoProcessorStep

folder = Path(sys.argv[1])
given = np.load(folder / "given.npz")
position, quat, fingers = np.split(given["sensors"], [3, 7], axis=1)
raw = {
    "pixels": {"image": given["frames"][:, 0], "image2": given["frames"][:, 1]},
    "robot_state": {"eef": {"pos": position, "quat": quat}, "gripper": {"qpos": fingers}},
}
seen = LiberoProcessorStep().observation(preprocess_observation(raw))
views = {name: seen[f"observation.images.{name}"].permute(0, 2, 3, 1) for name in raw["pixels"]}
np.savez(folder / "answer.npz", states=seen["observation.state"], **views)
