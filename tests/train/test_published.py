"""LeRobot data sets in the shapes that are published, and those that contradict their declaration."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from scipy.interpolate import interp1d
from scipy.spatial.transform import Rotation, Slerp

from support.demos import CAMERA, CLOSE, POSES, RELEASE, demonstration, joint_demonstration, read_frame, write_lerobot
from twoam import pose
from twoam.embodiment import POSE_AND_GRIPPER
from twoam.errors import InputError
from twoam_runtime.robots.franka.kinematics import FRANKA_HAND
from twoam_train.data import libero
from twoam_train.resampling import resampled

EPISODES = "meta/episodes/chunk-000/file-000.parquet"
JOINTS = [{"kind": "joints", "count": 7}, {"kind": "gripper"}]
VELOCITIES = [{"kind": "joints", "count": 7, "mode": "velocity"}, {"kind": "gripper"}]


def rewrite(path, change):
    pq.write_table(pa.Table.from_pylist([change(row) for row in pq.read_table(path).to_pylist()]), path)


def write(root, change=lambda demo: {}, make=demonstration, **options):
    """Three episodes, each with what `change(demo)` replaces."""
    return write_lerobot(root, storage="image", episodes=[d | change(d) for d in map(make, range(3))], **options)


def on_both(change):
    return lambda demo: {key: change(demo[key].astype(float)) for key in ("state", "action")}


def with_gripper(change):
    return on_both(lambda rows: np.column_stack([rows[:, :-1], change(rows[:, -1])]))


def told(found):
    return [set(episode.labels.instructions) for episode in found]


@pytest.mark.parametrize("listed", [None, ["an old wording"], [7]])
@pytest.mark.parametrize("index_name", ["task", "__index_level_0__"])
def test_task_index_is_the_authority(read, tmp_path, listed, index_name):
    rewrite(write(tmp_path) / EPISODES, lambda row: row | {"tasks": listed})
    pq.write_table(pa.table({"task_index": [2, 0, 1], index_name: ["c", "a", "b"]}), tmp_path / "meta/tasks.parquet")
    assert told(read(tmp_path, **POSES)) == [{"a"}, {"b"}, {"c"}]
    pq.write_table(pa.table({"task_index": [0], index_name: ["a"]}), tmp_path / "meta/tasks.parquet")
    with pytest.raises(InputError, match="its task is number 1, and meta/tasks has no sentence"):
        read(tmp_path, **POSES)


def test_instructions_may_change_in_an_episode_or_come_from_another_column(read, tmp_path):
    def change(demo):
        steps = len(demo["state"])
        columns = {"language_instruction_2": ["stow it"] * steps, "annotation": np.ones(steps, int)}
        return {"task": ["reach"] * 20 + ["carry"] * (steps - 20), "columns": columns}

    write(tmp_path, change, version="v2.1")
    assert read(tmp_path, **POSES)[0].labels.instructions == ["reach"] * 20 + ["carry"] * 20
    assert told(read(tmp_path, **POSES, task="language_instruction_2")) == [{"stow it"}] * 3
    assert told(read(tmp_path, **POSES, task="annotation")) == [{"carry"}] * 3


def test_without_a_table_of_tasks_the_episodes_own_list_is_read(read, tmp_path):
    (write(tmp_path) / "meta/tasks.parquet").unlink()
    assert told(read(tmp_path, **POSES)) == [{f"tidy up number {index}"} for index in range(3)]


@pytest.mark.parametrize("stale", [0, 1, 9])
def test_episodes_are_found_when_their_file_numbers_are_stale(read, tmp_path, stale):
    rewrite(write(tmp_path) / EPISODES, lambda row: row | {"data/file_index": stale})
    for index, found in enumerate(read(tmp_path, **POSES)):
        assert (found.state == demonstration(index)["state"]).all() and read_frame(found.read(9)[1]) == (index, 9, 1)
    assert index == 2
    (tmp_path / "data/chunk-000/file-001.parquet").unlink()
    with pytest.raises(InputError, match=r"episode .*/2: a file is missing"):
        read(tmp_path, **POSES)


def test_marked_failures_and_episodes_with_no_command_are_left_out(read, tmp_path, capsys):
    episodes = [
        demo | {"columns": {"is_episode_successful": np.full(len(demo["state"]), index != 1)}}
        for index, demo in enumerate(map(demonstration, range(3)))
    ]
    episodes[2] |= with_gripper(np.zeros_like)(episodes[2]) | {"task": ""}
    assert [e.name for e in read(write_lerobot(tmp_path / "d", episodes=episodes), **POSES)] == ["d/0"]
    said = capsys.readouterr().err
    assert "1 episodes that `is_episode_successful` marks" in said and "such as d/2, with no instruction" in said


# From LIBERO's robots and arenas.
BASES = {"kitchen": [-0.66, 0, 0.912], "study": [-0.75, 0, 0.912], "living": [-0.51, 0, 0.42], "floor": [-0.6, 0, 0]}


@pytest.mark.parametrize("declared", [{"layout": "libero", "gripper": [-1, 1]}, {"embodiment": "libero"}])
def test_each_libero_episode_is_measured_from_its_own_scenes_base(read, tmp_path, declared):
    demo, episodes = demonstration(0), []
    xyz = demo["state"][:, :3] + [-0.04, 0.01, 0.07]
    fingers = 0.04 * (1 - demo["state"][:, 7:]) * [1, -1]
    action = np.column_stack([np.zeros((40, 6)), 2 * demo["action"][:, 7] - 1])
    for base in BASES.values():
        state = np.column_stack([xyz + base, np.tile([np.pi, 0, 0], (40, 1)), fingers])
        episodes.append(demo | {"state": state, "action": action})
    found = read(write_lerobot(tmp_path, episodes=episodes, fps=10), format="lerobot", **declared)
    assert len(found) == 4
    for episode in found:
        assert episode.state[:, :3] == pytest.approx(xyz, abs=1e-6) and episode.stride == 1


@pytest.mark.parametrize("suite", ["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"])
def test_the_base_is_found_for_every_start_that_libero_ships(suite):
    """LIBERO's own start states, through the Franka's kinematics."""
    root = Path(find_spec("libero").submodule_search_locations[0], "libero")
    files = sorted((root / "init_files" / suite).glob("*.pruned_init"))
    assert files
    for file in files:
        problem = re.search(r"problem LIBERO_(\w+?)_", (root / "bddl_files" / suite / f"{file.stem}.bddl").read_text())
        base = BASES[problem[1].lower().replace("tabletop", "kitchen")]
        for hand in FRANKA_HAND.pose(np.array(torch.load(file, weights_only=False))[:, 1:8]):
            assert libero.base_in_world(hand[:3] + base).tolist() == base, file.name


@pytest.mark.parametrize(
    "columns",
    [
        {"state": ["wide[2:9]", "grip"], "action": ["action[:7]", "action[-1]"]},
        {"state": ["wide[2:5]", "wide[ 5 : -2 ]", "wide[0]"]},
        {"state": ["state.eef", "state.gripper"], "action": ["action.all"]},
    ],
)
def test_columns_are_joined_and_sliced(read, tmp_path, columns):
    def change(demo):
        state, nothing = demo["state"], np.full((len(demo["state"]), 1), np.nan)
        wide = np.hstack([state[:, 7:], nothing, state[:, :7], nothing, nothing])
        return {"state": wide, "columns": {"wide": wide, "grip": state[:, 7]}}

    modality = {
        "state": {"eef": {"start": 2, "end": 9}, "gripper": {"start": 0, "end": 1, "original_key": "grip"}},
        "action": {"all": {"start": 0, "end": 8}},
        "video": {},
    }
    (write(tmp_path, change) / "meta/modality.json").write_text(json.dumps(modality))
    found, demo = read(tmp_path, **POSES, **columns)[1], demonstration(1)
    assert (found.state == demo["state"]).all() and (found.actions == demo["action"]).all()


@pytest.mark.parametrize("stride", [0.25, 0.75, 1.5, 2.5])
def test_resampling_agrees_with_scipy(stride):
    rng = np.random.default_rng(0)
    turns, times = Rotation.random(30, rng=rng), np.arange(30) + 1.0  # When each goal is due.
    signs = rng.choice([-1, 1], (30, 1))
    goals = np.column_stack([rng.normal(size=(30, 3)), signs * turns.as_quat(), rng.integers(2, size=30)])
    for step in (0, 7, 28):
        found = resampled(goals, POSE_AND_GRIPPER, step, stride, 16)
        due = (step + stride * np.arange(1, 17)).clip(1, 30)
        assert found[:, :3] == pytest.approx(interp1d(times, goals[:, :3], axis=0)(due))
        assert pose.angle(found[:, 3:7], Slerp(times, turns)(due).as_quat()).max() < 1e-6
        assert (
            found[:, 7] == interp1d(times - 1, goals[:, 7], "previous")((step + stride * np.arange(16)).clip(0, 29))
        ).all()


@pytest.mark.parametrize("fps", [10, 15, 30, 50])
def test_data_at_another_rate_moves_the_hand_at_its_true_speed(read, tmp_path, fps):
    path = np.tile([0.2, 0, 0, 1, 0, 0, 0, 0], (61, 1))
    path[:, 0] += 0.1 * np.arange(61) / fps
    views = dict.fromkeys(["agent_view", "wrist_view"], demonstration(0)["agent_view"][np.arange(60) % 40])
    write_lerobot(tmp_path, episodes=[{"state": path[:-1], "action": path[1:], "task": "go", **views}], fps=fps)
    (found,) = read(tmp_path, **POSES, camera=CAMERA)
    assert found.window(5, 16)[:, 0] - found.state[5, 0] == pytest.approx(0.1 * np.arange(1, 17) / 20, abs=1e-6)
    assert found.points(5, 20)[2, 0] - found.labels.hand[5, 0] == pytest.approx(100, abs=0.01)
    assert read_frame(found.read(5)[0])[1] == 5


def as_rpy(rows, degrees=False):
    return np.column_stack([rows[:, :3], Rotation.from_quat(rows[:, 3:7]).as_euler("xyz", degrees), rows[:, 7]])


def six_joints(start):
    return on_both(lambda rows: np.column_stack([start + 0.1 * rows[:, :6], rows[:, 7]]))


def blocked(demo):
    """Two picks that close on an object, with the gripper stored as 1 for open."""
    command = np.isin(np.arange(len(demo["state"])) // 8, (1, 3))
    grippers = {"state": 1 - 0.4 * np.roll(command, 1), "action": 1.0 - command}
    return {key: np.column_stack([demo[key][:, :-1], values]) for key, values in grippers.items()}


def lifted_and_kept(demo):
    return {key: value[:30] for key, value in (demo | with_gripper(lambda g: 1 - g)(demo)).items() if key != "task"}


RPY, ARM = {"layout": "rpy"}, {"layout": None, "gripper": None, "embodiment": {"state": JOINTS, "action": JOINTS}}
SO101 = {"layout": None, "gripper": None, "embodiment": "so101"}
CONTRADICTIONS = {
    "millimetres": (on_both(lambda rows: rows * [1e3, 1e3, 1e3, 1, 1, 1, 1, 1]), {}, "millimetres"),
    "seven joints": (lambda _: joint_demonstration(0), {}, "not unit quaternions. It may hold joints"),
    "six joints": (six_joints([0, -1.57, 1.57, -1.57, -1.57, 0]), RPY, "likely holds joints"),
    "degrees": (on_both(lambda rows: as_rpy(rows, degrees=True)), RPY, "likely holds degrees"),
    "deltas as a state": (on_both(lambda rows: rows * [0.01, 0.01, 0.01, 1, 1, 1, 1, 1]), {}, "holds deltas"),
    "another width": (on_both(as_rpy), {}, "has 7 numbers, and a pose, a gripper take 8"),
    "no such column": (lambda _: {}, {"state": ["observation.state", "grip[0]"]}, "no column `grip"),
    "a reversed gripper": (with_gripper(lambda g: 1 - g), {}, "likely reversed"),
    "declared reversed": (lambda _: {}, {"gripper": [1, 0]}, "likely reversed"),
    "a reversed width": (with_gripper(lambda g: 0.08 - 0.03 * g), {"gripper": [0, 0.08]}, "likely reversed"),
    "reversed, never let go": (lifted_and_kept, {}, "likely reversed"),
    "reversed, with no pose": (
        lambda _: blocked(d := joint_demonstration(0)) | {k: d[k] for k in ("agent_view", "wrist_view")},
        ARM,
        "likely reversed",
    ),
    "a reversed action": (lambda _: {}, {"gripper": [1, 0], "state_gripper": [0, 1]}, "opens when it is told"),
    "a gripper in metres": (with_gripper(lambda g: 0.08 - 0.03 * g), {}, "width in metres"),
    "a gripper to 255": (with_gripper(lambda g: 255 * g), {}, "gripper at 255"),
    "joints in degrees": (lambda _: joint_demonstration(0, scale=180 / np.pi), ARM, "likely in degrees"),
    "joints in radians": (on_both(lambda rows: rows[:, [0, 1, 2, 3, 4, 7]]), SO101, "likely in radians"),
    "positions as velocities": (
        lambda _: joint_demonstration(0),
        ARM | {"embodiment": {"state": JOINTS, "action": VELOCITIES}},
        "not velocities",
    ),
    "a wrong rate": (lambda _: {"fps": 30}, {}, "its rate is not 20 Hz"),
    "a 16:9 calibration": (lambda _: {}, {"camera": CAMERA | {"size_px": [1280, 720]}}, "is for 1280 × 720 pixels"),
    "height before width": (lambda _: {}, {"camera": CAMERA | {"size_px": [48, 64]}}, r"not \[width, height\]"),
    "a camera for joints": (lambda _: joint_demonstration(0), ARM | {"camera": CAMERA}, "Give it its `kinematics`"),
}


@pytest.mark.parametrize(("change", "declared", "cause"), CONTRADICTIONS.values(), ids=CONTRADICTIONS)
def test_a_contradiction_is_refused_with_its_cause_and_no_advice_to_skip(read, tmp_path, change, declared, cause):
    with pytest.raises(InputError, match=cause) as error:
        read(write(tmp_path / "set", change), **POSES | declared)
    assert "skip =" not in str(error.value)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"motors": [f"joint_{index}" for index in range(8)]}, "names it `joint_0`"),
        (["x", "y", "z", "qw", "qx", "qy", "qz", "gripper"], "names its numbers wxyz"),
    ],
)
def test_the_names_in_info_json_can_contradict_a_layout(read, tmp_path, names, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path, names={"observation.state": names}), **POSES)


def test_one_impossible_episode_is_its_own_fault(read, tmp_path):
    episodes = [demonstration(index) for index in range(3)]
    episodes[1]["state"][20, :3] = [-0.4, 0, 0]
    with pytest.raises(InputError, match=r'(?s)episode d/1: the hand jumps.*skip = \["d/1"\]'):
        read(write_lerobot(tmp_path / "d", episodes=episodes), **POSES)


def test_data_that_does_start_with_a_shut_gripper_can_say_so(read, tmp_path):
    assert len(read(write(tmp_path, with_gripper(lambda g: 1 - g)), **POSES, starts_closed=True)) == 3


@pytest.mark.parametrize(
    ("command", "measured"), [([1.0, 35, 2, 35, 1], [1.0, 35, 14, 35, 1]), ([5.0, 4, 2, 3, 5], [5.0, 4, 3, 3, 5])]
)
def test_an_so101_that_rests_shut_and_grasps_or_pushes_is_read_as_it_is(read, tmp_path, command, measured):
    command, measured = np.repeat([command, measured], 8, axis=1)
    joints = np.linspace([0, -100, 98, 70, 0], [20, 30, -40, 90, 5], 40)
    demo = demonstration(0) | {"state": np.c_[joints, measured], "action": np.c_[joints, command]}
    cameras = {"observation.images.front": "agent_view", "observation.images.wrist": "wrist_view"}
    (found,) = read(
        write_lerobot(tmp_path, episodes=[demo], fps=30, cameras=cameras), format="lerobot", embodiment="so101"
    )
    assert found.actions == pytest.approx(np.c_[np.radians(joints), 1 - command / 100], abs=1e-6)
    assert found.stride == 1


@pytest.mark.parametrize("object_m", [0.07, 0.05, 0.02])
@pytest.mark.parametrize("ramp_steps", [1, 3])
def test_a_gripper_action_that_is_a_width_gives_grasps(read, tmp_path, object_m, ramp_steps):
    def width_m(closed):
        closing = np.convolve(closed, np.ones(ramp_steps) / ramp_steps)[: len(closed)]
        return 0.08 - (0.08 - object_m) * closing + np.random.default_rng(0).uniform(-3e-4, 0, len(closed))

    write(tmp_path, with_gripper(width_m))
    found = read(tmp_path, **POSES | {"gripper": [0.08, 0]}, camera=CAMERA)[0]
    ((transfer, _),) = found.labels.transfers
    assert (transfer.grasp, transfer.release) == (CLOSE, RELEASE)
    assert found.labels.grasp[0] == pytest.approx([300, 300], abs=0.01)
    assert found.actions[:, 7] == pytest.approx(demonstration(0)["action"][:, 7], abs=0.01)
    assert found.state[25, 7] == pytest.approx(1 - object_m / 0.08, abs=0.01)
    kept = read(tmp_path, **POSES | {"gripper": [0.08, 0]}, gripper_is_width=False)[0]
    assert kept.actions[25, 7] == pytest.approx(1 - object_m / 0.08, abs=0.01)
