"""Our labels for the 40 human demonstrations of LIBERO-Mem's task 10, against its authors' boxes and subgoal labels.

`pytest -s -m "" tests/train/test_human_labels.py` prints the figures in docs/training.md.
"""

import gzip
import json
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import pytest

from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam.libero import BASE_IN_WORLD
from twoam_sim.frames import AGENT_CAMERA
from twoam_sim.layouts import official_layouts
from twoam_sim.physics import Simulation
from twoam_sim.tasks import BASKETS
from twoam_train.data.episode import Episode
from twoam_train.data.libero import libero_goals
from twoam_train.data.libero_mem import annotations
from twoam_train.data.readers import read_episodes
from twoam_train.data.settings import LiberoMemSet, Wording
from twoam_train.labels import label

CHECKOUT = Path(__file__).parents[3] / "shared/data/libero-mem"
CHEESE, BASKET_NAMES = "cream cheese 1", {"basket 1", "basket 2"}
CLOSING_STEPS = 20

pytestmark = pytest.mark.skipif(not CHECKOUT.exists(), reason="needs ../shared/data/libero-mem")


class Agreement(NamedTuple):
    median_distance: float
    inside: float


class Human(NamedTuple):
    name: str
    actions: np.ndarray
    hand: np.ndarray
    frames: list

    @property
    def subgoal_steps(self):
        texts = [frame["robot"][2] for frame in self.frames]
        return [step for step in range(1, len(texts)) if texts[step] != texts[step - 1]]

    @property
    def bindings(self):
        """The official label of the second subgoal marks the empty basket, so the cheese went into the other."""
        (moved,) = (name for name in BASKET_NAMES if self.frames[-1][name][2] != "0")
        return [(CHEESE, *(BASKET_NAMES - {moved})), (moved, "center")]

    def episode(self, **fields):
        down = np.tile([1.0, 0, 0, 0], (len(self.hand), 1))
        state = np.column_stack([self.hand - BASE_IN_WORLD, down, self.actions[:, 6] > 0])
        return Episode(self.name, 20, "", state, state, None, camera=AGENT_CAMERA, **fields)

    def official_boxes(self, labels, min_visible):
        """[2, T, 4]: the official box that each step's grasp point and place point should mark."""
        boxes, first_subgoal = np.full((2, len(self.frames), 4), np.nan), self.subgoal_steps[0]
        for transfer, _ in labels.transfers:
            item, destination = self.bindings[transfer.grasp > first_subgoal]
            for step in range(transfer.start, transfer.end):
                goal = self.frames[step].get(destination) if destination != "center" else self.frames[-1][item]
                boxes[:, step] = [seen[1] if seen else [np.nan] * 4 for seen in (self.frames[step].get(item), goal)]
            span = boxes[:, transfer.start : transfer.end]
            areas = span[..., 2:].prod(axis=-1)
            span[areas < min_visible * np.nanmax(areas, axis=1, keepdims=True)] = np.nan
        return 1000 * boxes


@pytest.fixture(scope="module")
def humans():
    frames = json.loads(gzip.decompress((CHECKOUT / "t10_human_boxes.json.gz").read_bytes()))
    with np.load(CHECKOUT / "t10_human_demos.npz") as demos:
        return [Human(name, demos[f"{name}/actions"], demos[f"{name}/eef_pos"], frames[name]) for name in frames]


def agreement(title, pairs, min_visible=0):
    """Each hint's median distance from the official centre, and the share of its points inside the official box."""
    boxes = np.hstack([human.official_boxes(labels, min_visible) for human, labels in pairs])
    points = np.hstack([[labels.grasp, labels.place] for _, labels in pairs])
    figures = []
    for hint, offsets, sizes in zip(
        ("grasp", "place"), points - boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., 2:], strict=True
    ):
        known = ~np.isnan(offsets[:, 0])
        distances, inside = np.linalg.norm(offsets[known], axis=-1), (np.abs(offsets) <= sizes / 2)[known].all(axis=-1)
        figures.append(Agreement(np.median(distances), inside.mean()))
        spread = f"median {np.median(distances):.1f}, 95th percentile {np.percentile(distances, 95):.1f}"
        print(f"\n{title}, {hint}: {len(inside)} points, {inside.mean():.1%} inside, {spread}")
        assert known.mean() > 0.4
    return figures


def final_attempts(human, labels):
    """The last transfer of each official subgoal. One demonstrator set the basket down and took it up again."""
    return [[row for row in labels.transfers if row[0].grasp < step][-1] for step in human.subgoal_steps]


@pytest.mark.parametrize("items_withheld", [False, True])
def test_labels_from_boxes_bind_the_official_objects(humans, items_withheld):
    pairs = []
    for human in humans:
        boxes, stages = annotations(human.frames)
        assert [stage.done_step for stage in stages] == human.subgoal_steps
        stages = [stage._replace(item=None) if items_withheld else stage for stage in stages]
        labels = label(human.episode(boxes=boxes, stages=stages), Wording())
        assert [binding for _, binding in final_attempts(human, labels)] == human.bindings, human.name
        pairs.append((human, labels))
    assert len(pairs) == 40
    assert agreement("boxes", pairs) == [pytest.approx((0, 1), abs=1e-6)] * 2


def test_labels_from_the_gripper_and_the_camera_alone(humans):
    pairs = [(human, label(human.episode(), Wording())) for human in humans]
    assert sorted(len(labels.transfers) for _, labels in pairs) == [2] * 39 + [3]
    for human, labels in pairs:
        releases = [transfer.release for transfer, _ in final_attempts(human, labels)]
        assert np.abs(np.subtract(human.subgoal_steps, releases)).max() <= 15  # The cheese has to fall and settle.
    grasp, place = agreement("gripper", pairs)
    assert grasp.inside > 0.95 and place.inside > 0.85


def write_raw(folder, humans):
    """Replay each demonstration's goals, and store it as LIBERO-Mem's collector does: a wait first, and no ending."""
    simulation, layouts = Simulation(BASKETS), official_layouts(CHECKOUT, BASKETS)
    with h5py.File(path := folder / "KITCHEN_SCENE1_10_put_the_cream_cheese_demo.hdf5", "w") as file:
        for human in humans:
            simulation.start(layouts[int(human.name.removeprefix("demo_")) - 1])
            actions, flats = human.actions[:-CLOSING_STEPS], []
            state = human.episode().state[: len(actions)]
            state[:, 3:7] = simulation.home[3:7]
            for step, goal in enumerate(libero_goals(state, actions[:, :6], actions[:, 6] > 0)):
                flats.append(np.concatenate([[step / 20], simulation.data.qpos, simulation.data.qvel]))
                simulation.step(goal)
            file[f"data/{human.name}/states"] = flats[:1] * 3 + flats
            file[f"data/{human.name}/actions"] = np.concatenate([np.zeros((3, 7)), actions])
    return path


@pytest.fixture(scope="module")
def one_raw(humans, tmp_path_factory):
    return write_raw(tmp_path_factory.mktemp("raw"), humans[:1])


@pytest.mark.parametrize("count", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_labels_from_simulator_states_alone(humans, one_raw, tmp_path, count):
    path = one_raw if count == 1 else write_raw(tmp_path, humans)
    pairs, lags, drifts = [], [], []
    for human, episode in zip(humans[:count], read_episodes(LiberoMemSet(path=str(path)), Embodiment()), strict=True):
        assert episode.name.endswith(human.name) and episode.rate_hz == 20
        labels = label(episode, Wording())
        assert [binding for _, binding in final_attempts(human, labels)] == human.bindings, human.name
        drifts.append(np.linalg.norm(episode.state[:, :3] + BASE_IN_WORLD - human.hand, axis=-1).mean())
        lags += np.subtract([stage.done_step for stage in episode.stages], human.subgoal_steps).tolist()
        pairs.append((human, labels))
    print(f"\nsubgoals are late by {dict(sorted(Counter(lags).items()))} steps; median drift {np.median(drifts):.4f} m")
    # Our boxes go round the whole object, and the official ones round what the arm leaves visible.
    agreement("simulator", pairs)
    grasp, place = agreement("simulator, at least half visible", pairs, min_visible=0.5)
    assert np.abs(lags).max() <= 3 and np.median(drifts) < 0.001
    assert grasp.inside > 0.95 and place.inside > 0.95 and max(grasp.median_distance, place.median_distance) < 15

    # The cheese is the one blue thing, so this holds only if the view is upright and of the right step.
    x, y = (labels.grasp[0] * 0.256).astype(int)
    for step, is_there in ((0, True), (len(episode.state) - 1, False)):
        patch = episode.views(step)[0][y - 6 : y + 6, x - 4 : x + 4].mean(axis=(0, 1))
        assert (patch[2] > patch[0]) == is_there


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda states: states * ([0] + [1] * (states.shape[1] - 1)), "its rate is unknown"),
        (lambda states: states[:-1], "it is truncated"),
        (lambda states: states[:, :-1], "a state of the baskets scene is"),
    ],
)
def test_damaged_states_name_the_episode(read, one_raw, tmp_path, damage, message):
    with h5py.File(shutil.copy(one_raw, tmp_path), "a") as file:
        file["data/demo_1/states"] = damage(file.pop("data/demo_1/states")[()])
    with pytest.raises(InputError, match=f"/demo_1: {message}"):
        read(tmp_path, format="libero-mem")


def test_a_demonstration_that_fails_its_task_is_left_out(one_raw, tmp_path, capsys):
    with h5py.File(shutil.copy(one_raw, tmp_path), "a") as file:
        for key in ("data/demo_1/states", "data/demo_1/actions"):
            file[key] = file.pop(key)[:60]
    assert not list(read_episodes(LiberoMemSet(path=str(tmp_path)), Embodiment()))
    assert "demo_1: not solved, 0 of 2 subgoals" in capsys.readouterr().err
