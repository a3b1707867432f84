"""Eyes for a user's own task: from a LeRobot data set with no boxes, through the command, to the Agent's reader."""

import numpy as np
import onnx
import pytest
from PIL import Image, ImageDraw

from support.demos import CAMERA, OVERHEAD, POSES, path_through, write_lerobot
from support.toml import inline
from twoam.errors import InputError
from twoam.eyes import METADATA_KEY
from twoam_agent.eyes import Eyes
from twoam_train.eyes import trainer

PICK, PLACE = "pick up the cup", "place the cup on the tray"
SMALL = "eyes={image_size=[32, 32], width=8, steps=300, batch=16, lr=0.01}"


def picture(cups, tray):
    image = Image.new("RGB", (64, 48), (150, 130, 100))
    for xyz, radius_px, colour in [(tray, 6, "blue"), *((cup, 3, "red") for cup in cups)]:
        x, y = OVERHEAD.project(np.array(xyz)) / 1000 * (64, 48) - 0.5
        ImageDraw.Draw(image).ellipse([x - radius_px, y - radius_px, x + radius_px, y + radius_px], colour)
    return np.asarray(image)


def episode(rng):
    cup, tray = rng.permutation(rng.uniform([[0.2, -0.3], [0.65, -0.3]], [[0.35, 0.3], [0.8, 0.3]]))
    reach = (0, 0.5, 0, 0.2, 0), (6, *cup, 0, 0), (2, *cup, 0, 1), (3, *cup, 0.1, 1)
    state = path_through(*reach, (6, *tray, 0.1, 1), (3, *tray, 0, 1), (10, *tray, 0.1, 0))
    cups = [[*cup, 0]] * 8 + state[8:21, :3].tolist() + [[*tray, 0]] * 10
    views = np.stack([picture([at], [*tray, 0]) for at in cups])
    return {"state": state, "action": state, "task": "tidy", "agent_view": views, "wrist_view": views}


def data(path, **more):
    data_set = {"path": str(path), **POSES, "camera": CAMERA, "objects": [["cup", "tray"]], **more}
    return f"data={inline({'sets': [data_set], 'holdout': 0.1})}"


@pytest.fixture(scope="module")
def cups(tmp_path_factory):
    rng = np.random.default_rng(0)
    episodes = [episode(rng) for _ in range(24)]
    return write_lerobot(tmp_path_factory.mktemp("eyes") / "cups", storage="image", episodes=episodes)


@pytest.fixture(scope="module")
def trained(train, cups):
    path = cups.with_name("eyes.onnx")
    assert train(path, data(cups), SMALL, job="--eyes") == 0
    return path


def test_they_find_each_object_and_tell_a_full_destination_from_an_empty_one(trained):
    eyes, tray = Eyes(trained), [0.72, -0.1, 0]
    cups = [[0.3, 0.2, 0], [0.25, -0.2, 0]]
    open_hand, shut_hand = np.array([[0.5, 0, 0.1, 1, 0, 0, 0, closure] for closure in (0, 1)])

    objects, destinations = eyes.look(picture(cups, tray), open_hand, [PICK, PLACE])
    found = sorted(candidate.point for candidate in objects.candidates[:2])
    assert found == pytest.approx(np.array([[250, 700], [300, 300]]), abs=35)
    assert destinations.candidates[0].point == pytest.approx((720, 600), abs=35)
    assert not destinations.candidates[0].reached and not objects.holding

    [full] = eyes.look(picture([tray], tray), open_hand, [PLACE])
    assert full.candidates[0].reached
    assert eyes.look(picture([[0.5, 0, 0.1]], tray), shut_hand, [PICK])[0].holding
    assert eyes.unknown_words("Pick up the KNIFE") == ["knife"]


def test_their_file_holds_no_path_and_a_later_format_is_refused(trained, tmp_path):
    assert b".py" not in trained.read_bytes()
    model = onnx.load(trained)
    onnx.helper.set_model_props(model, {METADATA_KEY: '{"format": 2}'})
    onnx.save(model, later := tmp_path / "later.onnx")
    with pytest.raises(InputError, match="format 2"):
        Eyes(later)
    (cut := tmp_path / "cut.onnx").write_bytes(trained.read_bytes()[:999])
    with pytest.raises(InputError, match="does not hold eyes"):
        Eyes(cut)


def test_an_interrupted_run_ends_with_the_weights_of_an_unbroken_one(train, cups, tmp_path, monkeypatch, capsys):
    settings, results, losses = (data(cups), SMALL, "eyes.steps=40", "eyes.batch=2"), [], trainer._losses
    monkeypatch.setattr(trainer, "SURVEY_SIZE", 64)
    monkeypatch.setattr(trainer, "_export", lambda network, *_: results.append(network.state_dict()))
    assert train(tmp_path / "a.onnx", *settings, job="--eyes") == 0
    assert "held out" in capsys.readouterr().err

    steps = iter([1, 1, 1, np.nan])
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "SAVE_PERIOD_S", 0)
        patch.setattr(trainer, "_losses", lambda *arguments: losses(*arguments) * next(steps))
        assert train(tmp_path / "b.onnx", *settings, job="--eyes") == 1
    assert train(tmp_path / "b.onnx", *settings, "eyes.lr=0.1", job="--eyes") == 1
    assert "other settings" in capsys.readouterr().err
    assert train(tmp_path / "b.onnx", *settings, job="--eyes") == 0
    assert all(results[0][name].equal(tensor) for name, tensor in results[1].items())
    assert not list(tmp_path.glob("*.resume"))


def test_data_that_they_cannot_learn_from_is_refused(train, tmp_path, capsys):
    assert train(tmp_path / "eyes.onnx", job="--eyes") == 1
    assert "has no `draw_sightings`" in capsys.readouterr().err
    still = episode(np.random.default_rng(0))
    still["state"][:, 7] = 0
    path = write_lerobot(tmp_path / "still", storage="image", episodes=[still, still])
    assert train(tmp_path / "eyes.onnx", data(path), job="--eyes") == 1
    assert "the data shows none" in capsys.readouterr().err
