import json
import re

import numpy as np
import pytest

from support.cameras import marker_image, write_video
from support.rig import Says, Scripted, World
from twoam.errors import InputError
from twoam.spec import Contract
from twoam_runtime import Policy
from twoam_runtime.cameras.stream import ViewSettings, upright
from twoam_runtime.cli import run
from twoam_runtime.doctor import rig as doctor
from twoam_runtime.run import config
from twoam_runtime.run.aspect import check_picture
from twoam_runtime.run.episode import run_episode


def test_the_crop_that_is_named_fits_and_lies_inside_the_one_that_was_set():
    rng, frame, refused = np.random.default_rng(0), np.zeros((480, 640, 3), np.uint8), 0
    for _ in range(100):
        ratio, (left, top) = rng.uniform(0.5, 2), rng.integers(0, 100, 2).tolist()
        contract = Contract(image_size=(8, 8), aliases={"front": "agent_view"}, aspect_ratios={"agent_view": ratio})
        old = (left, top, *rng.integers(100, 380, 2).tolist())
        try:
            check_picture(contract, "front", upright(frame, ViewSettings(crop=old)), {"crop": old})
            assert old[2] / old[3] == pytest.approx(ratio, rel=0.021)
        except InputError as error:
            refused += 1
            new = json.loads(re.search(r"crop = (\[.*?\]) under \[cameras.front\]", str(error))[1])
            check_picture(contract, "front", upright(frame, ViewSettings(crop=tuple(new))), {"crop": new})
            assert all(old[i] <= new[i] and new[i] + new[i + 2] <= old[i] + old[i + 2] for i in (0, 1))
    assert refused > 80


@pytest.mark.parametrize(
    ("ratios", "crop", "fits"),
    [({"agent_view": 1.0}, "", False), ({"agent_view": 1.0}, "crop = [8, 0, 48, 48]", True), ({}, "", True)],
)
def test_the_run_and_the_doctor_refuse_a_camera_of_another_shape(ratios, crop, fits, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(doctor, "WATCH_S", 0.01)
    monkeypatch.setattr(Policy, "connect", lambda *_, **__: Scripted(aspect_ratios=ratios))
    write_video(tmp_path / "v.mp4", [marker_image(48, 64)] * 3)
    camera = 'kind = "video"\npath = "v.mp4"'
    (tmp_path / "twoam.toml").write_text(
        f'robot.name = "ideal"\npolicy.address = "ipc://unused"\n[cameras.agent_view]\n{camera}\n{crop}\n'
        f"[cameras.wrist_view]\n{camera}\n"
    )
    status = run.main(["--seconds=0.05", "--no-record", "--no-console", f"--agent=ipc://{tmp_path.parent}/none"])
    rig = doctor.Rig(config.load(), tmp_path)
    rig.camera("agent_view")
    if fits:
        assert status == 0 and "scripted" in rig.policy().text
    else:
        advice = r"gives 64 × 48 .* stretched. Set crop = \[8, 0, 48, 48\] under \[cameras.agent_view\]"
        assert status == 1 and re.search(advice, capfd.readouterr().err)
        with pytest.raises(InputError, match=advice):
            rig.policy()


def test_a_simulator_is_held_to_the_shape_too():
    with pytest.raises(InputError, match="Make the robot give 24 × 24"):
        run_episode(World(), Scripted(aspect_ratios={"wrist_view": 1.0}), Says())
    assert run_episode(World(16), Scripted(aspect_ratios={"wrist_view": 4 / 3}), Says()).ticks == 16
