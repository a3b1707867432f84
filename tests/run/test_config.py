from pathlib import Path

import pytest

from twoam.config import parse_change
from twoam.errors import InputError
from twoam_runtime.control.limits import Limits
from twoam_runtime.run import config

FILE = """
[robot]
name = "Franka"
address = "172.16.0.2"

[limits]
speed_m_s = 0.1

[agent]
instruction = "put the crème brûlée down"
options = { url = "http://127.0.0.1:8000/v1" }
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("twoam.toml").write_text(FILE, encoding="utf-8")
    return Path("twoam.toml")


def test_a_file_saved_on_windows_reads_the_same(file):
    plain = config.load()
    file.write_text(FILE, encoding="utf-8-sig", newline="\r\n")
    assert config.load() == plain
    assert (plain.robot_name, plain.robot_options) == ("franka", {"address": "172.16.0.2"})
    assert plain.limits_over(Limits(rotation_rad_s=3)) == Limits(rotation_rad_s=3, speed_m_s=0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limit]", "Did you mean `limits`"),
        ("[limits]\nspeed_ms = 1", "Did you mean `speed_m_s`"),
        ("[limits]\nspeed_m_s = nan", "finite number above 0"),
        ("[limits]\nspeed_m_s = '0,1'", "Expected `float`"),
        ("[limits]\nworkspace_min_m = [0, 0, 1]\nworkspace_max_m = [1, 1, 0]", "below workspace_max_m"),
        ("[pacing]\nblend = 2", "Did you mean `blend_ticks`"),
        ("[policy]\nbundle = 'a'\naddress = 'b'", "not both"),
        ("[cameras.agent_view]\n[cameras.wrist_view]", "needs a kind"),
        ("[robot", "not valid UTF-8 TOML"),
    ],
)
def test_a_mistake_in_the_file_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(InputError, match=f"twoam.toml.*{message}"):
        config.load()


def test_the_command_line_changes_single_keys(file):
    changes = dict(map(parse_change, ["robot.address=10.0.0.1", "robot.gripper=false", "limits.frame_age_s=1"]))
    changed = config.for_run(None, changes, print)
    assert changed.robot_options == {"address": "10.0.0.1", "gripper": False}
    assert changed.limits == {"speed_m_s": 0.1, "frame_age_s": 1}


def test_one_robots_file_is_never_applied_to_another(file):
    told = []
    assert config.for_run(None, {"robot.name": "libero"}, told.append) == config.Config(robot={"name": "libero"})
    assert "does not use it" in told[0]
    with pytest.raises(InputError, match="is for the robot `franka`"):
        config.for_run(file, {"robot.name": "libero"}, print)


def test_one_agents_options_are_not_given_to_another(file):
    assert config.for_run(None, {"agent.name": "scripted"}, print).agent.options == {}
    assert "url" in config.for_run(None, {"agent.name": "vlm"}, print).agent.options
