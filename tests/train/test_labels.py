import numpy as np
import pytest

from support.demos import CLOSE, OVERHEAD, RELEASE, demonstration, path_through
from twoam import Command
from twoam.spec import Contract
from twoam_train.data.episode import Episode, Stage
from twoam_train.data.settings import DataSettings, RecordingSet, Wording
from twoam_train.demonstrations import Demonstration, Demonstrations
from twoam_train.labels import label

CONTRACT = Contract(image_size=(8, 8))


def blank_views(step):
    return (np.zeros((8, 8, 3), np.uint8),) * 2


def episode(path, goals=None, **fields):
    return Episode("test", 20, "tidy up", path, path if goals is None else goals, blank_views, **fields)


def source(episode, **settings):
    settings = DataSettings(source="unused", **settings)
    return Demonstrations([Demonstration.of(episode, RecordingSet(path=""), settings, CONTRACT)], settings, CONTRACT)


def box_at(x, y, steps, size=0.1):
    return np.tile([x - size / 2, y - size / 2, size, size], (steps, 1))


def test_gripper_events_and_a_calibration_give_points_on_the_object_and_its_destination():
    demo = demonstration(0)
    labels = label(episode(demo["state"], demo["action"], camera=OVERHEAD), Wording(), [("red cup", "tray")])
    ((transfer, _),) = labels.transfers
    assert (transfer.grasp, transfer.release) == (CLOSE, RELEASE)
    assert labels.grasp[: CLOSE + 1] == pytest.approx(np.tile([300, 300], (CLOSE + 1, 1)), abs=0.01)
    assert labels.place == pytest.approx(np.tile([700, 600], (40, 1)), abs=0.01)
    assert demo["state"][transfer.lift, 2] > 0.079 and demo["state"][transfer.lift, 0] < 0.31
    assert np.isnan(labels.grasp[transfer.lift :]).all()
    pick, place = "pick up the red cup", "place the red cup on the tray"
    assert labels.subtasks == [pick] * transfer.lift + [place] * (40 - transfer.lift)


def test_an_object_let_go_in_the_air_lands_below_unless_the_scene_has_shelves():
    path = path_through((0, 0.3, 0, 0, 0), (1, 0.3, 0, 0, 1), (9, 0.7, 0, 0.2, 1), (5, 0.7, 0, 0.2, 0))
    for level, x in ((True, 700), (False, 750)):
        assert label(episode(path, camera=OVERHEAD), Wording(), level=level).place[0] == pytest.approx(
            [x, 500], abs=0.01
        )


def test_a_missed_grasp_is_part_of_the_pick():
    path = path_through(
        (0, 0.5, 0, 0.1, 0),
        (5, 0.4, 0, 0, 0),
        (5, 0.4, 0, 0.01, 1),
        (5, 0.3, 0, 0, 0),
        (1, 0.3, 0, 0, 1),
        (9, 0.6, 0, 0, 1),
    )
    labels = label(episode(path, camera=OVERHEAD), Wording())
    assert [transfer.grasp for transfer, _ in labels.transfers] == [16]
    assert labels.grasp[8] == pytest.approx([300, 500], abs=0.01)
    assert labels.subtasks[-1] == "place the object on the target"


def test_an_episode_that_picks_nothing_up_has_its_instruction_and_move_hints_in_view():
    labels = label(episode(path_through((0, 0.5, 0, 0, 0), (10, 1.3, 0, 0, 0)), camera=OVERHEAD), Wording())
    assert set(labels.subtasks) == {"tidy up"}
    assert np.isnan([labels.grasp, labels.place]).all()
    assert np.isnan(labels.hand[:, 0]).tolist() == [False] * 7 + [True] * 4


def test_boxes_give_the_item_that_moves_and_not_one_that_the_arm_hides():
    path = demonstration(0)["action"]
    bowl = box_at(0.3, 0.3, 40, size=0.06)
    bowl[12:32, :2] += np.linspace([0, 0], [0.1, 0], 20)
    bowl[32:, 0] += 0.1
    bowl[3] = np.nan
    basket = box_at(0.7, 0.7, 40, size=0.4)
    basket[15:25] = [0.85, 0.5, 0.05, 0.4]  # Its centre shifts further than the bowl's.
    boxes = {"basket 1": basket, "plate 1": box_at(0.3, 0.3, 40), "plate 2": box_at(0.41, 0.31, 40), "bowl 2": bowl}
    labels = label(episode(path, boxes=boxes), Wording())
    assert labels.transfers[0][1] == ("bowl 2", "plate 2")
    assert (labels.subtasks[0], labels.subtasks[-1]) == ("pick up the bowl", "place the bowl on the plate")
    assert (*labels.grasp[0], *labels.place[0]) == pytest.approx((300, 300, 410, 310))
    assert np.isnan(labels.grasp[3]).all()


def test_stages_split_lifts_that_are_repeated_without_letting_go():
    up, down = (10, 0.4, 0, 0.1, 1), (10, 0.4, 0, 0, 1)
    path = path_through((0, 0.4, 0, 0.1, 0), (10, 0.4, 0, 0, 0), *[up, down] * 3, (10, 0.4, 0, 0, 0))
    stages = [Stage(step, "bowl 1", "plate 1") for step in (30, 50, 75)]
    labels = label(episode(path, stages=stages), Wording())
    assert [(t.grasp, t.release) for t, _ in labels.transfers] == [(11, 30), (30, 50), (50, 71)]
    rising = np.diff(path[:, 2]) > 0
    picking = np.array([text.startswith("pick") for text in labels.subtasks[:-1]])
    assert picking[rising & (path[:-1, 2] < 0.075)].all()
    assert not picking[11:][np.diff(path[11:, 2]) < 0].any()


def test_a_dropped_object_is_still_bound_for_where_its_stage_ends():
    path = path_through(
        (0, 0.3, 0, 0, 0), (10, 0.5, 0, 0, 1), (15, 0.5, 0, 0, 0), (10, 0.8, 0, 0, 1), (5, 0.8, 0, 0, 0)
    )
    labels = label(episode(path, stages=[Stage(38)], camera=OVERHEAD), Wording())
    assert len(labels.transfers) == 2
    assert labels.place[:, 0] == pytest.approx(800, abs=0.01)


def test_recorded_commands_are_the_labels():
    commands = [Command("pick", grasp=(1, 2)), None, Command(place=(3, 4))]
    labels = label(episode(path_through((0, 0.3, 0, 0, 0), (2, 0.4, 0, 0, 0)), commands=commands), Wording())
    assert labels.subtasks == ["pick", None, None]
    assert np.nan_to_num(np.hstack([labels.grasp, labels.place])).tolist() == [[1, 2, 0, 0], [0] * 4, [0, 0, 3, 4]]


def test_move_hints_come_from_the_future_window_and_stop_at_the_end():
    path = path_through((0, 0.2, 0, 0, 0), (50, 0.7, 0, 0, 0))  # The hand's x is 200 + 10 · step.
    samples = source(episode(path, camera=OVERHEAD)).draw(np.random.default_rng(0), 2000)
    steps = np.round((samples.state[:, 0] - 0.2) * 100)
    later = np.round((samples.points[:, 2, 0] - 200) / 10)
    assert set((later - steps)[steps <= 30]) == set(range(10, 21))
    assert set(later[steps >= 40]) == {50}


@pytest.mark.parametrize("action_label", ["goal", "next_pose"])
def test_action_windows_cross_subtasks_and_hold_the_last_action(action_label):
    demo = demonstration(0)
    (labelled,) = source(episode(demo["state"], demo["action"]), action_label=action_label).episodes
    assert len(set(labelled.labels.subtasks[8:24])) == 2
    poses = demo["action"][8:24] if action_label == "goal" else demo["state"][9:25]
    assert labelled.window(8, 16) == pytest.approx(np.column_stack([poses[:, :7], demo["action"][8:24, 7]]))
    assert (labelled.window(38, 16)[1:] == labelled.actions[-1]).all()


@pytest.mark.parametrize(
    ("camera", "chosen", "share"), [(OVERHEAD, None, 0.1), (None, None, 0.5), (None, 0.2, 0.2), (None, 0.0, 0.0)]
)
def test_a_pick_with_no_name_and_no_point_leans_on_the_instruction(camera, chosen, share):
    demo = demonstration(0)
    drawn = source(episode(demo["state"], demo["action"], camera=camera), instruction_probability=chosen)
    assert drawn.draw(np.random.default_rng(0), 1000).subtasks.count("tidy up") / 1000 == pytest.approx(share, abs=0.04)
