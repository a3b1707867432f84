"""twoam-calibrate from the rig or a recording to a file, and from that file into a run's recording."""

import json
import time
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
from PIL import Image

from support import marker_scene as scene
from support.browser import console_page
from support.rig import Rig
from twoam import plugins
from twoam.calibration import Calibration, Lens
from twoam.config import convert
from twoam.errors import InputError
from twoam_runtime.calibration import capture, sources
from twoam_runtime.calibration.poses import Index, Poses
from twoam_runtime.cameras.optics import Optics, Sensor, configured_calibration
from twoam_runtime.cameras.stream import SensorSettings, StreamCamera
from twoam_runtime.cli.calibrate import main
from twoam_runtime.control.limits import Limits
from twoam_runtime.recording import Entry, Header, Recording
from twoam_runtime.recording.format import Step
from twoam_runtime.recording.writer import RecordingWriter
from twoam_runtime.robots import Reading, RobotInfo
from twoam_runtime.run import config
from twoam_runtime.run.runner import Options, Runner

TERMS = (scene.K1, scene.K2, scene.P1, scene.P2)
LENS = Lens(size_px=(640, 480), focal_px=(560, 561), centre_px=(329, 233), distortion=TERMS)
OPTICS = Optics(sensor=Sensor(fingerprint="abcd", size_px=(640, 480), fps=30), lens=LENS)
TABLE = {"calibration": "calibration/camera.json"}
CONFIG = """
robot.name = "guided"
cameras.agent_view = { kind = "traced", rotate_deg = 90, crop = [10, 6, 466, 630] }
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class GuidedArm:
    """Someone moves it on as each pose is taken. It has no `send`, `home` or `recover` to call."""

    info = RobotInfo("guided", simulated=False, limits=Limits())

    def __init__(self, shots):
        self.shots = shots

    def shot(self):
        return self.shots[len(list(Path("calibration").glob("pose-*.png"))) % len(self.shots)]

    def read(self):
        return Reading(np.append(self.shot()[0], 0), time.monotonic())

    def close(self):
        pass

    def open_camera(self, options, now):
        def frames():
            while True:
                time.sleep(0.02)
                captured_s = time.monotonic()
                yield self.shot()[1], captured_s

        return StreamCamera("traced", frames, convert(options, SensorSettings, "traced"), now)


@pytest.fixture
def rig(shots, monkeypatch):
    arm, find = GuidedArm(shots), plugins.find
    ours = {"guided": lambda *_: arm, "traced": arm.open_camera}
    monkeypatch.setattr(plugins, "find", lambda kind, name: ours.get(name) or find(kind, name))
    monkeypatch.setattr(capture, "STILL_S", 0.01)
    monkeypatch.setattr(capture, "RETRY_S", 0)
    Path("twoam.toml").write_text(CONFIG)


def record(path, shots, optics=OPTICS):
    """Each pose is passed through once, and then rested in."""
    rig = Rig()
    rig.run()
    (template,) = rig.records
    with closing(RecordingWriter(Path(path), Header(rules=rig.rules, started_ns=0, optics=optics))) as writer:
        for number, (hand, picture) in enumerate(shots):
            for now_s, shift_m in [(number, 0.05), (number + 0.1, 0), (number + 0.7, 0)]:
                state = np.append(hand, 0) + shift_m * np.eye(8)[0]
                changes = {"now_s": now_s, "state": state, "state_s": now_s, "frames_s": (now_s, now_s)}
                inputs = msgspec.structs.replace(template.inputs, **changes)
                outputs = msgspec.structs.replace(template.outputs, ask_policy=None)
                step = Step(msgspec.structs.replace(template, inputs=inputs, outputs=outputs))
                writer.write(Entry(step, (picture, picture[:8, :8])))


def assert_near_truth(camera):
    assert np.less(scene.misplacement(camera), (0.01, 1)).all()


def test_a_guided_arm_calibrates_a_turned_and_cropped_camera_and_runs_record_it(rig, shots, tiny_bundle, capsys):
    assert main(["--poses", "5"]) == 1
    assert "Add 3 more. The poses are kept" in capsys.readouterr().err and not Path(TABLE["calibration"]).exists()
    assert main([]) == 1 and "already holds poses" in capsys.readouterr().err
    assert main(["--add", "--poses", "7"]) == 0
    out, err = capsys.readouterr()
    assert "12 poses, with the lens fitted" in err and "px on poses left out" in err

    xyz = np.array([hand[:3] for hand, _ in shots])
    x, y = scene.pixels_of(xyz).T
    printed = convert(msgspec.toml.decode(out)["data"]["sets"]["camera"], Calibration, "")
    assert printed.pixels(xyz) == pytest.approx(np.column_stack([480 - y - 10, x - 6]), abs=1.5)
    with Image.open("calibration/check.jpg") as sheet:
        for place, pixel in enumerate(printed.pixels(xyz) * 480 / 466):
            column, row = np.add(pixel, [place % 4 * 480, place // 4 * sheet.height // 3]).astype(int)
            assert np.ptp(np.asarray(sheet)[row - 2 : row + 3, column - 2 : column + 3], axis=-1).max() > 60

    cameras = {"wrist_view": {"kind": "traced"}, "agent_view": {"kind": "traced", "crop": [80, 0, 480, 480]} | TABLE}
    changes = {"robot.name": "ideal", "cameras": cameras, "policy.bundle": str(tiny_bundle), "console.enabled": False}
    Runner(config.changed(config.Config(), changes), Options(["--say=go"], seconds=0.1, keys=False)).run()
    (path,) = Path("recordings").iterdir()
    recorded = Recording(path).header.calibration
    assert_near_truth(recorded)
    assert recorded.project(xyz) == pytest.approx(np.column_stack([x - 80, y]) / 0.48, abs=3)
    assert "camera.json" not in str(Recording(path).header)

    cameras["agent_view"]["fps"] = 15
    with pytest.raises(InputError, match="is for 640 × 480 at 30 fps"):
        Runner(config.changed(config.Config(), changes), Options(["--say=go"], keys=False)).run()


def test_a_recording_calibrates_and_only_its_own_camera_and_mode_may_use_the_file(shots, capsys):
    record("run.mcap", shots)
    assert main(["--recording", "run.mcap"]) == 0 and "12 poses, with the lens given" in capsys.readouterr().err
    assert_near_truth(configured_calibration("top", TABLE, OPTICS))
    others = {
        "another camera": {"fingerprint": "0000"},
        "is for 640 × 480 at 30 fps, and the camera is set to 320 × 240": {"size_px": (320, 240)},
        "set to 640 × 480 at 60 fps. Run twoam-calibrate": {"fps": 60},
    }
    for message, change in others.items():
        with pytest.raises(InputError, match=message):
            configured_calibration("top", TABLE, Optics(sensor=msgspec.structs.replace(OPTICS.sensor, **change)))
    record("other.mcap", shots[:1], msgspec.structs.replace(OPTICS, rotate_deg=180))
    assert main(["--recording", "other.mcap", "--add"]) == 1 and "another camera" in capsys.readouterr().err

    lens = {"width": 320, "height": 240, "K": [280, 0, 164, 0, 280, 116, 0, 0, 1], "D": TERMS}
    Path("lens.yaml").write_text(json.dumps(lens))
    assert main(["--fit", "--lens", "lens.yaml"]) == 1 and "is for 320 × 240" in capsys.readouterr().err
    stored = Path(TABLE["calibration"])
    stored.write_text(stored.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match="Upgrade twoam"):
        configured_calibration("top", TABLE, OPTICS)


def test_fingertips_are_clicked_in_a_browser(shots, capsys):
    record("run.mcap", shots)
    assert main(["--recording", "run.mcap", "--fingertips"]) == 0
    rng = np.random.default_rng(0)
    clicks = rng.normal(scene.pixels_of(np.array([hand[:3] for hand, _ in shots])), 1)
    clicks[4] += (30, 20)
    with console_page(Path("calibration/click.html").absolute().as_uri()) as page:
        for image, (x, y) in zip(page.locator("img").all(), clicks, strict=True):
            image.click(position={"x": 2 * x, "y": 2 * y})
        image.click(button="right")
        with page.expect_download() as download:
            page.click("button")
        download.value.save_as("clicks.csv")
    assert main(["--fit"]) == 0 and not Path(TABLE["calibration"]).exists()
    assert main(["--clicks", "clicks.csv"]) == 0
    err = capsys.readouterr().err
    assert "pose 5 is" in err and "10 poses" in err
    assert_near_truth(configured_calibration("top", TABLE, OPTICS))
    kept = [sample.pixels[0] for sample in Poses.load(Path("calibration")).index.samples[:11]]
    assert kept == pytest.approx(clicks[:11], abs=0.6)

    mistakes = {"1,2": "three numbers", "13,5,5": "from 1 to 12", "1,5,5\r\n1,6,6": "no other", "1,5,nan": "outside"}
    for rows, message in mistakes.items():
        Path("clicks.csv").write_text(f"Pose, X_px, Y_px\r\n\r\n{rows}", "utf-8-sig")
        assert main(["--clicks", "clicks.csv"]) == 1 and message in capsys.readouterr().err


def test_a_pose_is_taken_once_and_only_when_its_picture_is_known_to_show_it():
    def taken(moment_at):
        poses = Poses(Path("poses"), Index(target="fingertips", optics=OPTICS))
        rows = (moment_at(time_s) for time_s in np.arange(0, 3, 0.05))
        picture = np.zeros((4, 4, 3), np.uint8).copy
        moments = (sources.Moment(np.r_[x, 0, 0, 1, 0, 0, 0], hand_s, picture, seen_s) for x, hand_s, seen_s in rows)
        capture.capture(moments, poses, 12, print)
        return [sample.hand[0] for sample in poses.index.samples]

    assert taken(lambda t: (0.5 if 1 < t < 2 else 0.4, t, t)) == [0.4, 0.5]
    assert taken(lambda t: (0.002 * t, t, t)) == []  # The arm creeps.
    assert taken(lambda t: (0.4, 0, t)) == []  # The robot's readings have stopped.
    assert taken(lambda t: (0.4, t, 0)) == []  # The camera has.
