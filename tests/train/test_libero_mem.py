import json

import h5py
import numpy as np
import pytest

from support.demos import demonstration, read_frame
from twoam import pose
from twoam.errors import InputError
from twoam.libero import BASE_IN_WORLD
from twoam_sim.robot import needs_stock_look
from twoam_train.config import load_config
from twoam_train.data.libero import libero_goals

STEM = "KITCHEN_SCENE1_7_swap_the_2_bowls_on_their_plates_using_the_empty_plate"


@pytest.fixture
def folder(tmp_path):
    """Two demonstrations in the layout that LIBERO-Mem's conversion script writes."""
    metainfo = {}
    with h5py.File(tmp_path / f"{STEM}_demo.hdf5", "w") as file:
        for index, name in enumerate(["demo_2", "demo_10"]):
            demo, group = demonstration(index), file.create_group(f"data/{name}")
            state, goals = demo["state"], demo["action"]
            fingers = 0.04 * (1 - state[:, 7:]) * [1, -1]
            group["robot_states"] = np.column_stack([fingers, state[:, :3] + BASE_IN_WORLD, state[:, 3:7]])
            group["actions"] = np.column_stack([(goals - state)[:, :3], np.zeros((len(state), 3)), goals[:, 7]])
            group["obs/agentview_rgb"], group["obs/eye_in_hand_rgb"] = demo["agent_view"], demo["wrist_view"]
            frames = []
            for step in range(len(state)):
                subgoal = "one: bowl 1 on plate 1" if step > 35 else "0"
                frame = {"robot": [10, [0.4, 0.2, 0.2, 0.2], subgoal], "plate 3": [30, [0.6, 0.5, 0.2, 0.2], 0]}
                frames.append(frame | {"bowl 2": [20, [0.25 if step < 20 else 0.65, 0.5, 0.1, 0.1], subgoal]})
            metainfo[name] = {"success": True, "exo_boxes": frames, "ego_boxes": []}
    (tmp_path / "metainfo.json").write_text(json.dumps({STEM: metainfo}))
    return tmp_path


def test_full_files_give_states_goals_views_and_labels(read, folder):
    found = read(folder, format="libero-mem")
    assert [episode.name for episode in found] == [f"{STEM}_demo/demo_2", f"{STEM}_demo/demo_10"]
    demo, episode = demonstration(1), found[1]
    assert episode.labels.instructions[0] == "swap the 2 bowls on their plates using the empty plate"
    assert episode.state == pytest.approx(demo["state"], abs=1e-6)
    assert (episode.actions - episode.state)[:, :3] == pytest.approx(
        0.05 * (demo["action"] - demo["state"])[:, :3], abs=1e-6
    )
    assert (episode.actions[:, 7] == demo["action"][:, 7]).all()
    assert [read_frame(view) for view in episode.read(13)] == [(1, 13, 0), (1, 13, 1)]
    assert [binding for _, binding in episode.labels.transfers] == [("bowl 2", "plate 3")]
    assert episode.points(0, 10)[:2] == pytest.approx(np.array([[300, 550], [700, 600]]))


def test_without_metainfo_the_labels_come_from_the_gripper_and_it_says_so(read, folder, capsys):
    (folder / "metainfo.json").unlink()
    episode, _ = read(folder, format="libero-mem")
    assert episode.labels.subtasks[0] == "pick up the object"
    assert capsys.readouterr().err.count("labels come from the gripper") == 1


def test_a_goal_keeps_its_orientation_until_a_rotation_is_asked_for():
    drifting = pose.from_rotvec(np.outer([0, 0.01, 0.02, 0.03], [1, 0, 0]))
    state, deltas = np.column_stack([np.zeros((4, 3)), drifting, np.zeros(4)]), np.zeros((4, 6))
    deltas[2, 3] = 0.2
    goals = libero_goals(state, deltas, np.zeros(4, bool))
    assert pose.to_rotvec(goals[:, 3:7])[:, 0] == pytest.approx([0, 0, 0.12, 0.12])


@pytest.mark.parametrize(
    ("key", "damage", "message"),
    [
        ("obs/eye_in_hand_rgb", None, "the camera `obs/eye_in_hand_rgb` is missing"),
        ("obs/agentview_rgb", lambda frames: frames[:-1], "the camera `obs/agentview_rgb` is truncated"),
        ("obs/agentview_rgb", lambda frames: frames / 255, "the agent view must be a uint8 image"),
        ("actions", lambda actions: actions * np.nan, "`actions` is NaN"),
        ("robot_states", lambda states: states[:, 1:], "`robot_states` has shape"),
        ("robot_states", None, "a file is missing, truncated or damaged.*robot_states"),
    ],
)
def test_damage_names_the_episode(read, folder, key, damage, message):
    with h5py.File(folder / f"{STEM}_demo.hdf5", "a") as file:
        group = file["data/demo_10"]
        values = group.pop(key)[()]
        if damage:
            group[key] = damage(values)
    with pytest.raises(InputError, match=f"episode {STEM}_demo/demo_10: {message}"):
        read(folder, format="libero-mem")
    assert len(read(folder, format="libero-mem", skip=["*/demo_10"])) == 1


@pytest.mark.parametrize("name", [f"{STEM}_demo.hdf5", "metainfo.json"])
def test_a_truncated_file_is_named(read, folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{name.partition('.')[0]}.* truncated"):
        read(folder, format="libero-mem")


def test_a_policy_that_learnt_from_liberos_own_images_is_shown_them_in_the_simulator(folder, tmp_path):
    def needs_them(data_set):
        return needs_stock_look(load_config("paper-4b", [f"data.sets=[{{ {data_set} }}]"]).final_contract())

    with h5py.File(raw := tmp_path / "raw.hdf5", "w") as file:
        file["data/demo_1/states"] = np.zeros(3)
    assert needs_them(f'format = "libero-mem", path = "{folder}"')
    assert needs_them('format = "lerobot", path = "set", layout = "libero", gripper = [-1, 1]')
    assert not needs_them(f'format = "libero-mem", path = "{raw}"')
