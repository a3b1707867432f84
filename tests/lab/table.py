"""Where things are on the lab's table, in the robot's base frame. The simulator's environment imports this too."""

import numpy as np

CUBES = ("cube", "other cube")
CUBE_HALF_M = 0.02
CUBES_FROM_M, CUBES_TO_M = (0.4, -0.18), (0.6, 0.06)
CUBES_APART_M = 0.1
"""Room for the open fingers between the two."""
PAD_M, PAD_HALF_M = np.array([0.5, 0.19, 0.0]), 0.06

EYE_M, LOOKS_AT_M = np.array([1.0, 0.03, 0.55]), np.array([0.5, 0.01, 0.08])
SENSOR_PX, CROP_PX, FOVY_DEG = (480, 360), (60, 0, 360, 360), 45
WRIST_PX = (96, 96)

SCENE_FILE, POSITIONS_FILE = "scene.xml", "positions.f64"
"""How the simulator tells the cameras what to draw: its model, and the time followed by MuJoCo's qpos."""


def camera_axes():
    """The agent camera's right, down and forward, as columns."""
    forward = (LOOKS_AT_M - EYE_M) / np.linalg.norm(LOOKS_AT_M - EYE_M)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    return np.column_stack([right, np.cross(forward, right), forward])


def point_at(xyz):
    """The true point of a position in the agent view. It owes nothing to twoam's calibration or camera model."""
    *across, depth = (xyz - EYE_M) @ camera_axes()
    return 500 + 500 * np.array(across) / depth / np.tan(np.radians(FOVY_DEG / 2))


def random_cubes(rng):
    """[2, 3]. They look the same, and the first is the one to move."""
    while True:
        places = rng.uniform(CUBES_FROM_M, CUBES_TO_M, (2, 2))
        if np.linalg.norm(places[0] - places[1]) >= CUBES_APART_M:
            return np.column_stack([places, [CUBE_HALF_M] * 2])


def is_on_pad(cube_m):
    return bool(np.abs(cube_m - PAD_M)[:2].max() < PAD_HALF_M and cube_m[2] < CUBE_HALF_M + 0.002)
