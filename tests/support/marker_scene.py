"""A camera that looks at the printed marker on a hand. It is ray-traced, and shares no code with twoam or OpenCV."""

from dataclasses import dataclass

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT = 640, 480
FOCAL, CENTRE = np.array([560.0, 561.0]), np.array([329.0, 233.0])
K1, K2, P1, P2 = -0.18, 0.06, 0.0004, -0.0003
POSITION = np.array([1.25, 0.12, 0.65])
TURN = Rotation.from_euler("ZXZ", [98, -122, 4], degrees=True)
MOUNT, MOUNT_M = Rotation.from_euler("YZ", [-88, 20], degrees=True), np.array([0.05, 0.01, -0.07])
DOWN = Rotation.from_quat([1, 0, 0, 0])
SUPERSAMPLING = 3


def bend(x, y):
    r2 = x * x + y * y
    radial = 1 + K1 * r2 + K2 * r2 * r2
    return x * radial + 2 * P1 * x * y + P2 * (r2 + 2 * x * x), y * radial + P1 * (r2 + 2 * y * y) + 2 * P2 * x * y


def pixels_of(xyz):
    x, y, z = TURN.inv().apply(xyz - POSITION).T
    return np.stack(bend(x / z, y / z), axis=-1) * FOCAL + CENTRE


def hand_poses(rng, count=12):
    """As the manual asks: near and far, all over the picture, and tilted."""
    cells = [(x, y) for y in (-0.25, 0.05) for x in (-0.38, 0, 0.38)]
    rays = np.array([[*cells[index // 2 % 6] + rng.uniform(-0.04, 0.04, 2), 1] for index in range(count)])
    depths_m = np.resize([0.55, 0.9], count) + rng.uniform(-0.08, 0.08, count)
    turns = Rotation.from_rotvec(rng.uniform(-0.45, 0.45, (count, 3))) * DOWN
    return np.column_stack([POSITION + TURN.apply(rays * depths_m[:, None]) + [0, 0, -0.05], turns.as_quat()])


def misplacement(camera):
    """Metres and degrees from the truth."""
    turn = Rotation.from_quat(camera.orientation_xyzw) * TURN.inv()
    return np.linalg.norm(camera.position_m - POSITION), np.degrees(turn.magnitude())


@dataclass
class Card:
    ink: np.ndarray
    side_m: float

    @classmethod
    def printed(cls, path):
        with Image.open(path) as image:
            return cls(np.asarray(image.convert("L")), 0.0254 * image.width / image.info["dpi"][0])

    def photograph(self, hand, rng):
        """With blur and sensor noise. The card's x is to its right, y down and z into it."""
        turn = Rotation.from_quat(hand[3:7])
        middle, axes = hand[:3] + turn.apply(MOUNT_M), (turn * MOUNT).as_matrix()
        outline = pixels_of(middle + self.side_m / 2 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]]) @ axes.T[:2])
        (left, top), (right, bottom) = np.clip([outline.min(0) - 4, outline.max(0) + 4], 0, (WIDTH, HEIGHT)).astype(int)
        spans = (left, right), (top, bottom)
        u, v = np.meshgrid(*((np.arange(a * SUPERSAMPLING, b * SUPERSAMPLING) + 0.5) / SUPERSAMPLING for a, b in spans))
        x, y = seen_x, seen_y = (u - CENTRE[0]) / FOCAL[0], (v - CENTRE[1]) / FOCAL[1]
        for _ in range(6):
            bent_x, bent_y = bend(x, y)
            x, y = x + seen_x - bent_x, y + seen_y - bent_y
        rays, eye = np.stack([x, y, np.ones_like(x)], -1) @ TURN.as_matrix().T @ axes, (POSITION - middle) @ axes
        hits = (eye[:2] - eye[2] / rays[..., 2:] * rays[..., :2]) / self.side_m + 0.5
        column, row = np.moveaxis((hits.clip(0, 0.9999) * len(self.ink)).astype(int), -1, 0)
        fine = np.where((abs(hits - 0.5) < 0.5).all(-1) & (eye[2] < 0), 30 + 0.75 * self.ink[row, column], 120)
        patch = gaussian_filter(fine.reshape(bottom - top, SUPERSAMPLING, right - left, -1).mean((1, 3)), 0.6)
        grey = np.full((HEIGHT, WIDTH), 120, np.uint8)
        grey[top:bottom, left:right] = (patch + rng.normal(0, 3, patch.shape)).round()
        return np.stack([grey] * 3, axis=-1)
