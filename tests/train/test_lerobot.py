import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.demos import POSES, demonstration, read_frame, write_lerobot, write_video
from twoam import pose
from twoam.errors import InputError

VERSIONS = ["v2.1", "v3.0"]


def assert_intact(demonstrations):
    assert len(demonstrations) == 3
    for index, found in enumerate(demonstrations):
        written = demonstration(index)
        assert set(found.labels.instructions) == {written["task"]}
        assert (found.state == written["state"]).all() and (found.actions == written["action"]).all()
        for step in np.random.default_rng(0).permutation(len(found.state)):
            assert [read_frame(view) for view in found.read(step)] == [(index, step, 0), (index, step, 1)]


def second_episode(**changes):
    return [demonstration(0), demonstration(1) | changes]


@pytest.mark.parametrize("storage", ["video", "image"])
@pytest.mark.parametrize("version", VERSIONS)
def test_every_frame_is_read_upright_from_its_own_episode_and_camera(read, tmp_path, version, storage):
    assert_intact(read(write_lerobot(tmp_path, version, storage), **POSES))


@pytest.mark.slow
@pytest.mark.parametrize(("release", "version"), [("0.3.3", "v2.1"), ("0.4.4", "v3.0")])
def test_data_sets_written_by_the_real_lerobot_package(read, tmp_path, release, version):
    python = Path(os.environ.get("LEROBOT_VENVS", ".cache"), f"lerobot-{release}", "bin/python")
    if not python.exists():
        pytest.skip(f"{python} is missing: run make test-lerobot")
    for index in range(3):
        np.savez(tmp_path / f"{index}.npz", **demonstration(index))
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    subprocess.run([python, Path(__file__).with_name("write_lerobot.py"), tmp_path, tmp_path], env=offline, check=True)
    for storage in ("video", "image"):
        assert json.loads((tmp_path / storage / "meta/info.json").read_text())["codebase_version"] == version
        assert_intact(read(tmp_path / storage, **POSES))


@pytest.mark.parametrize("layout", ["wxyz", "rotvec", "rpy"])
def test_rotation_layouts_and_gripper_ranges(read, tmp_path, layout):
    demo, turns = demonstration(0), Rotation.random(40, rng=np.random.default_rng(0))
    rotation = {"wxyz": turns.as_quat(scalar_first=True), "rotvec": turns.as_rotvec(), "rpy": turns.as_euler("xyz")}[
        layout
    ]
    state = np.column_stack([demo["state"][:, :3], rotation, 0.08 * (1 - demo["state"][:, 7])])
    action = np.column_stack([demo["action"][:, :3], rotation, 2 * demo["action"][:, 7] - 1])
    write_lerobot(tmp_path, episodes=[demo | {"state": state, "action": action}])
    (found,) = read(tmp_path, format="lerobot", layout=layout, gripper=[-1, 1], state_gripper=[0.08, 0])
    for rows, written in ((found.state, demo["state"]), (found.actions, demo["action"])):
        assert pose.angle(rows[:, 3:7], turns.as_quat()).max() < 1e-5
        assert rows[:, [0, 1, 2, 7]] == pytest.approx(written[:, [0, 1, 2, 7]], abs=1e-6)


def test_libero_conversions_are_unmirrored_and_their_deltas_become_goals(read, tmp_path):
    demo = demonstration(0)
    fingers = 0.04 * (1 - demo["state"][:, 7:]) * [1, -1]
    state = np.column_stack([demo["state"][:, :3] + [-0.66, 0, 0.912], np.tile([np.pi, 0, 0], (40, 1)), fingers])
    action = np.column_stack([np.tile([0.5, 0, -2, 0, 0, 0], (40, 1)), 2 * demo["action"][:, 7] - 1])
    mirrored = {name: demo[name][:, :, ::-1] for name in ("agent_view", "wrist_view")}
    write_lerobot(tmp_path, "v2.1", "image", [demo | mirrored | {"state": state, "action": action}], fps=10)
    (found,) = read(tmp_path, format="lerobot", layout="libero", gripper=[-1, 1])
    assert found.state == pytest.approx(demo["state"], abs=1e-6)
    assert found.actions[:, :3] == pytest.approx(demo["state"][:, :3] + [0.025, 0, -0.05], abs=1e-6)
    assert (found.actions[:, 7] == demo["action"][:, 7]).all()
    assert read_frame(found.read(7)[0]) == (0, 7, 0)
    with pytest.raises(InputError, match="opens when it is told to close"):
        read(tmp_path, format="lerobot", layout="libero", gripper=[1, -1])


def test_actions_that_are_not_poses_are_refused_and_can_give_the_gripper_alone(read, tmp_path):
    demo = demonstration(0)
    deltas = demo["action"] - demo["state"] * [1, 1, 1, 0, 0, 0, 0, 0]
    write_lerobot(tmp_path, episodes=[demo | {"action": deltas}])
    with pytest.raises(InputError, match="not absolute poses"):
        read(tmp_path, **POSES)
    (found,) = read(tmp_path, **POSES, action_holds="gripper")
    assert (found.actions[:-1, :7] == demo["state"][1:, :7]).all() and (found.actions[:, 7] == deltas[:, 7]).all()


@pytest.mark.parametrize("version", VERSIONS)
def test_nan_actions_name_the_episode_which_can_then_be_skipped(read, tmp_path, version):
    action = demonstration(1)["action"]
    action[5, 2] = np.nan
    write_lerobot(tmp_path / "cups", version, episodes=second_episode(action=action))
    with pytest.raises(
        InputError, match=r'(?s)episode cups/1: `action` is NaN or infinite at step 5.*skip = \["cups/1"\]'
    ):
        read(tmp_path / "cups", **POSES)
    assert [found.name for found in read(tmp_path / "cups", **POSES, skip=["cups/1"])] == ["cups/0"]


@pytest.mark.parametrize("version", VERSIONS)
def test_a_missing_camera_names_the_episode(read, tmp_path, version):
    root = write_lerobot(tmp_path / "cups", version)
    with pytest.raises(InputError, match=r"cups has no camera `hand`.*observation.images.wrist_view"):
        read(root, **POSES, wrist_view="hand")
    max(path for path in root.rglob("*.mp4") if "wrist_view" in str(path)).unlink()
    with pytest.raises(InputError, match=r"episode cups/2: the camera `observation.images.wrist_view` is missing"):
        read(root, **POSES)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_wrong_rate_names_the_episode(read, tmp_path, version):
    with pytest.raises(InputError, match=r"episode mixed/1: its rate is not 20 Hz"):
        read(write_lerobot(tmp_path / "mixed", version, episodes=second_episode(fps=15)), **POSES)
    write_video(max(write_lerobot(tmp_path / "video", version).rglob("*.mp4")), demonstration(2)["wrist_view"], 10)
    with pytest.raises(InputError, match=r"episode video/2: the rate of .*mp4 is 10 frames a second"):
        read(tmp_path / "video", **POSES)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("pattern", ["data/*/*.parquet", "videos/*/*/*.mp4", "meta/episodes*"])
def test_a_truncated_file_names_the_episode(read, tmp_path, version, pattern):
    path = max(write_lerobot(tmp_path / "cups", version).glob(pattern))
    path = next(path.rglob("*.parquet")) if path.is_dir() else path
    path.write_bytes(path.read_bytes()[: -path.stat().st_size // 5])
    with pytest.raises(InputError, match=r"episode cups/[02]: .*truncated") as error:
        read(tmp_path / "cups", **POSES)
    assert path.name in str(error.value)


def test_a_video_that_ends_early_names_the_episode(read, tmp_path):
    write_video(max(write_lerobot(tmp_path / "cups").rglob("*.mp4")), demonstration(2)["wrist_view"][:-1])
    with pytest.raises(InputError, match=r"episode cups/2: .*truncated.*no frame at 2.05 s"):
        read(tmp_path / "cups", **POSES)


def test_metadata_saved_on_windows_reads_the_same_and_cannot_point_outside(read, tmp_path):
    root = write_lerobot(tmp_path, "v2.1", "image")
    for path in (root / "meta").iterdir():
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert len(read(root, **POSES)) == 3
    info = root / "meta/info.json"
    info.write_bytes(info.read_bytes().replace(b'"data/', b'"../data/'))
    with pytest.raises(InputError, match="points outside"):
        read(root, **POSES)
