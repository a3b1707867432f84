"""A small scripted demonstration whose every label is known, and LeRobot data sets made of it."""

import functools
import io
import json

import av
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.optimize import least_squares

from twoam import pose
from twoam.calibration import Calibration
from twoam_runtime.robots.franka.kinematics import FRANKA_HAND

RATE_HZ = 20
DOWN = [1.0, 0.0, 0.0, 0.0]
CAMERAS = {"observation.images.agent_view": "agent_view", "observation.images.wrist_view": "wrist_view"}
# One metre above (0.5, 0), looking straight down. On the table, x = 500 + 1000 (X − 0.5) and y = 500 − 1000 Y.
OVERHEAD = Calibration(
    size_px=(64, 48),
    focal_px=(64, 48),
    centre_px=(32, 24),
    position_m=(0.5, 0.0, 1.0),
    orientation_xyzw=(1.0, 0.0, 0.0, 0.0),
)
CAMERA = msgspec.to_builtins(OVERHEAD)
POSES = {"format": "lerobot", "layout": "xyzw", "gripper": [0, 1]}
"""What a [[data.sets]] says of `write_lerobot`'s default."""
CLOSE, RELEASE = 10, 34


def path_through(*waypoints):
    """States from (steps, x, y, z, gripper) waypoints. The gripper changes at the start of its stretch."""
    rows = [[*waypoints[0][1:4], *DOWN, waypoints[0][4]]]
    for steps, *xyz, gripper in waypoints[1:]:
        rows += [[*point, *DOWN, gripper] for point in np.linspace(rows[-1][:3], xyz, steps + 1)[1:]]
    return np.array(rows, np.float32)


def frame(episode, step, camera):
    """Three stripes: red at the left, then greys that spell the step, then the episode and camera."""
    image = np.zeros((48, 64, 3), np.uint8)
    image[:, :16, 0] = 255
    image[:24, 16:48], image[24:, 16:48] = 30 * (step // 8), 30 * (step % 8)
    image[:, 48:] = 30 * (2 * episode + camera)
    return image


def read_frame(image):
    """The episode, step and camera that `frame` drew, even after compression."""
    assert image[24, 4, 0] > 200 > 50 > image[24, 4, 2], "the image is mirrored or not RGB"
    high, low, tag = (round(image[row, column].mean() / 30) for row, column in ((8, 32), (40, 32), (24, 58)))
    return tag // 2, 8 * high + low, tag % 2


def demonstration(index):
    """Carry something from (0.3, 0.2) to (0.7, −0.1). The controller's goal is two steps ahead of the hand."""
    goals = path_through(
        (0, 0.5, 0.0, 0.2, 0),
        (7, 0.3, 0.2, 0.0, 0),
        (2, 0.3, 0.2, 0.0, 0),
        (2, 0.3, 0.2, 0.0, 1),
        (5, 0.3, 0.2, 0.1, 1),
        (10, 0.7, -0.1, 0.1, 1),
        (5, 0.7, -0.1, 0.0, 1),
        (2, 0.7, -0.1, 0.0, 1),
        (6 + index, 0.7, -0.1, 0.1, 0),
    )
    state = np.concatenate([goals[:1], goals[:1], goals[:-2]])
    views = {
        name: np.stack([frame(index, step, camera) for step in range(len(goals))])
        for camera, name in enumerate(CAMERAS.values())
    }
    return {"state": state, "action": goals, "task": f"tidy up number {index}", **views}


def joint_demonstration(index, scale=1):
    """The same motion as a Franka's seven joints and its gripper."""
    demo = demonstration(index)
    for key in ("state", "action"):
        demo[key] = np.array([[*scale * _joints(*row[:3]), row[7]] for row in demo[key]], np.float32)
    return demo


@functools.cache
def _joints(*xyz):
    ready = np.array([0, 0.2, 0, -2.2, 0, 2.4, 0.8])

    def misses(angles):
        hand = FRANKA_HAND.pose(angles)
        return [*hand[:3] - xyz, *pose.difference(hand[3:], np.array(DOWN)), angles[2]]

    return least_squares(misses, ready).x


def write_video(path, frames, rate_hz=RATE_HZ):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate_hz, {"preset": "ultrafast", "g": "6", "crf": "12"})
        stream.height, stream.width = frames[0].shape[:2]
        for image in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        file.mux(stream.encode(None))


def write_lerobot(root, version="v3.0", storage="video", episodes=None, fps=RATE_HZ, cameras=CAMERAS, names=None):
    """The files that lerobot writes, less the statistics. A slow test reads the real package's.

    An episode's `task` is one sentence or one a step, and its `columns` are any beside the state and the action.
    """
    episodes = episodes or [demonstration(index) for index in range(3)]
    joined = version == "v3.0"
    name = "file-{file_index:03d}" if joined else "episode_{episode_index:06d}"
    chunk = "chunk-{chunk_index:03d}" if joined else "chunk-{episode_chunk:03d}"
    tasks = list(dict.fromkeys(task for episode in episodes for task in np.atleast_1d(episode["task"]).tolist()))
    features = {key: {"dtype": storage} for key in cameras}
    for key, values in _numbers(episodes[0]).items():
        kind = "string" if isinstance(values[0], str) else "float32"
        features[key] = {"dtype": kind, "shape": [np.size(values[0])], "names": (names or {}).get(key)}
    info = {
        "codebase_version": version,
        "fps": fps,
        "total_episodes": len(episodes),
        "chunks_size": 2,
        "features": features,
    }
    info["data_path"] = f"data/{chunk}/{name}.parquet"
    info["video_path"] = (
        f"videos/{{video_key}}/{chunk}/{name}.mp4" if joined else f"videos/{chunk}/{{video_key}}/{name}.mp4"
    )
    (root / "meta").mkdir(parents=True)
    (root / "meta/info.json").write_text(json.dumps(info))

    entries, per_file = [], 2 if joined else 1
    for first in range(0, len(episodes), per_file):
        group = dict(list(enumerate(episodes))[first : first + per_file])
        places = {"chunk_index": 0, "file_index": first // 2, "episode_chunk": first // 2, "episode_index": first}
        table = pa.concat_tables(
            _table(index, episode, cameras if storage == "image" else {}, fps, tasks)
            for index, episode in group.items()
        )
        (path := root / info["data_path"].format(**places)).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, path, row_group_size=16)
        for key, camera in cameras.items() if storage == "video" else ():
            frames = np.concatenate([episode[camera] for episode in group.values()])
            write_video(root / info["video_path"].format(video_key=key, **places), frames, fps)
        start_s = 0.0
        for index, episode in group.items():
            entry = {
                "episode_index": index,
                "tasks": np.unique(episode["task"]).tolist(),
                "length": len(episode["action"]),
            }
            for prefix in ("data", *(f"videos/{key}" for key in cameras)) if joined else ():
                entry |= {
                    f"{prefix}/chunk_index": 0,
                    f"{prefix}/file_index": first // 2,
                    f"{prefix}/from_timestamp": start_s,
                }
            entries.append(entry)
            start_s += entry["length"] / fps
    if joined:
        (root / "meta/episodes/chunk-000").mkdir(parents=True)
        pq.write_table(pa.Table.from_pylist(entries), root / "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.table({"task_index": range(len(tasks)), "task": tasks}), root / "meta/tasks.parquet")
    else:
        lines = (json.dumps({"task_index": index, "task": task}) + "\n" for index, task in enumerate(tasks))
        (root / "meta/tasks.jsonl").write_text("".join(lines))
        (root / "meta/episodes.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return root


def _numbers(episode):
    return {"observation.state": episode["state"], "action": episode["action"]} | episode.get("columns", {})


def _table(index, episode, cameras, fps, tasks):
    steps = len(episode["action"])
    columns = {key: list(values) for key, values in _numbers(episode).items()} | {
        "task_index": [tasks.index(task) for task in np.broadcast_to(episode["task"], steps)],
        "timestamp": np.arange(steps, dtype=np.float32) / episode.get("fps", fps),
        "episode_index": np.full(steps, index),
    }
    for key, camera in cameras.items():
        columns[key] = [{"bytes": _png(image), "path": "frame.png"} for image in episode[camera]]
    return pa.table(columns)


def _png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
