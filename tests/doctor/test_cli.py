import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import asdict
from PIL import Image

from support.cameras import marker_image, quarters, write_video
from support.vlm import MockVlm, Raw
from twoam.config import convert
from twoam_agent.options import VlmOptions
from twoam_runtime.cameras import CALIBRATION_KEY
from twoam_runtime.cameras.usb import UsbSettings
from twoam_runtime.cli.doctor import main
from twoam_runtime.control.limits import Limits
from twoam_runtime.doctor import rig, write_starter
from twoam_runtime.robots.franka.settings import FrankaSettings
from twoam_runtime.run import config

CAMERAS = """
[limits]
frame_age_s = 30
[cameras]
agent_view = {kind = "video", path = "marker.mp4", crop = [0, 0, 64, 32]}
wrist_view = {kind = "video", path = "black.mp4"}
"""


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rig, "WATCH_S", 0.1)
    write_video(tmp_path / "marker.mp4", [marker_image()])
    write_video(tmp_path / "black.mp4", [marker_image() * 0], rate_hz=5)

    def run(text=None, *arguments):
        if text is not None:
            Path("twoam.toml").write_text(text)
        status = main(list(map(str, arguments)))
        lines = capsys.readouterr().out.splitlines()
        found = {line[6:18].strip(): f"{line[:6].strip()}: {line[18:]}" for line in lines}
        assert status == any(verdict.startswith("FAIL") for verdict in found.values())
        return found

    return run


def test_the_first_run_writes_a_config_that_contacts_nothing_and_the_next_keeps_it(doctor, monkeypatch):
    for name in ("socket.socket.connect", "twoam_runtime.robots.franka._DriverProcess", "twoam.wire.Client"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("it reached out"))
    found = doctor()
    assert len(found) == 12
    assert re.match("FAIL.*`address` is not set", found["robot"])
    assert re.match("FAIL.*Connected cameras", found["agent view"])
    assert re.match("FAIL.*twoam-export", found["policy"])
    assert found["Agent"].startswith("skip")
    doctor("# mine")
    assert Path("twoam.toml").read_text() == "# mine"


def test_every_commented_key_of_the_starter_is_real_and_the_limits_are_the_defaults(tmp_path):
    write_starter(path := tmp_path / "twoam.toml")
    text = re.sub(r"^# (\w+ = )", r"\1", path.read_text(), flags=re.MULTILINE)
    path.write_text(text.replace('address = ""', 'address = "127.0.0.1"').replace("\nbundle =", "\n# bundle ="))
    loaded = config.load(path)
    assert convert(loaded.robot_options, FrankaSettings, "").simulator
    assert loaded.cameras["agent_view"].pop(CALIBRATION_KEY)
    assert convert({k: v for k, v in loaded.cameras["agent_view"].items() if k != "kind"}, UsbSettings, "").crop
    assert convert(loaded.agent.options, VlmOptions, "") == VlmOptions() and loaded.agent.options
    assert asdict(loaded.limits_over(Limits())) == asdict(Limits()) and loaded.limits


def test_a_working_rig_gets_snapshots_and_its_vlm_is_shown_the_agent_view(doctor, tiny_bundle):
    with MockVlm() as vlm:
        vlm.replies({"subtask": "pick up the block", "grasp": [250, 250], "place": None, "move": None, "done": False})
        agent = f'[agent]\nname = "vlm"\ninstruction = "tidy up"\noptions = {{url = "{vlm.url}"}}'
        found = doctor(f'{CAMERAS}[robot]\nname = "ideal"\n[policy]\nbundle = "{tiny_bundle}"\nthreads = 1\n{agent}')
    assert not [verdict for verdict in found.values() if verdict.startswith("FAIL")]
    assert re.match("warn.*black", found["wrist view"]) and "ms a chunk" in found["policy"]
    snapshot = np.asarray(Image.open("snapshots/agent_view.png"))
    assert snapshot.shape == (32, 64, 3) and quarters(snapshot)[:2] == "rb"
    assert "pick up the block" in found["Agent"] and Path("snapshots/agent_probe.png").exists()
    assert "tidy up" in vlm.requests[0].text and quarters(vlm.requests[0].pictures[0])[:2] == "rb"


def test_failures_carry_their_remedies_and_hide_no_other(doctor, tiny_bundle):
    shutil.copytree(tiny_bundle, "model.twoam")
    Path("model.twoam/tokenizer.json").write_text("{}")
    with MockVlm() as vlm:
        vlm.replies(Raw(401, "no key"))
        cameras = CAMERAS.replace("30", "0.01").replace("marker", "absent")
        found = doctor(f'{cameras}[policy]\nbundle = "model.twoam"\n[agent.options]\nurl = "{vlm.url}"')
    assert re.match(r"FAIL: \[cameras.agent_view\].*absent.mp4", found["agent view"])
    assert re.match("FAIL.*frame_age_s", found["wrist view"])
    assert re.match("FAIL.*tokenizer.json.*again", found["policy"])
    assert re.match("FAIL.*TWOAM_VLM_KEY", found["Agent"])


def test_an_agent_at_an_address(doctor):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        text = f'[agent]\nname = "tcp://127.0.0.1:{server.getsockname()[1]}"'
        assert re.match("FAIL.*Start twoam-agent", doctor(text)["Agent"])
        server.listen()
        assert doctor(text)["Agent"].startswith("ok")


def test_a_machine_that_only_serves_needs_no_config(doctor, tiny_bundle):
    assert "ms a chunk" in doctor(None, "--bundle", tiny_bundle)["policy"]
    assert not Path("twoam.toml").exists()
