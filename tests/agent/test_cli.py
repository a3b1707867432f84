import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image, ImageColor

from support.table import Table
from support.vlm import Oracle
from twoam import Command
from twoam.steering import Decision
from twoam.video import HINT_COLOURS
from twoam.wire import Client, RemoteError
from twoam_agent.cli import main

FIVE_KEYS = {"subtask": "pick up the bowl", "grasp": [250, 800], "place": None, "move": None, "done": False}


class Remote:
    def __init__(self, address):
        self.client = Client(address, Decision)

    def decide(self, view):
        return self.client.call(view, 60)


@contextmanager
def twoam_agent(*arguments):
    command = [sys.executable, "-m", "twoam_agent.cli", "--bind=tcp://127.0.0.1:0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            remote = Remote(process.stderr.readline().partition("ready on ")[2])
            with remote.client:
                yield process, remote
        finally:
            process.kill()


@pytest.fixture
def picture(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGBA", (200, 100), "white").save("table.png")
    return "table.png"


def test_a_killed_agent_resumes_from_its_default_folder_and_finishes_the_count(server):
    table, arguments = Table(times=3), [f"--vlm={server.url}", "--image-side=64"]
    server.answer = oracle = Oracle(table.look)
    with twoam_agent(*arguments) as (process, agent):
        table.run(agent, rounds=7)
        process.send_signal(signal.SIGKILL)
    assert table.returns == 1
    with twoam_agent(*arguments) as (process, agent):
        server.replies("no")
        with pytest.raises(RemoteError, match="no valid reply"):
            agent.decide(table.view())
        server.answer = oracle
        assert table.run(agent).done
    assert table.returns == 3


def test_the_relay_repeats_its_command():
    with twoam_agent("--say=push it", "--move=10,20.5") as (process, agent):
        assert agent.decide(Table().view()) == Decision("e", 0, Command("push it", move=(10, 20.5)))
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (128 + signal.SIGTERM, "")


@pytest.mark.parametrize(("dialect", "grasp"), [("qwen", [250, 800]), ("Gemini", [800, 250])])
def test_probe_prints_a_five_key_reply_and_draws_it(server, picture, capsys, tmp_path, dialect, grasp):
    server.replies(FIVE_KEYS)
    assert main(["--vlm", server.url, "--dialect", dialect, "--instruction", "tidy up", "--probe", picture]) == 0
    assert json.loads(capsys.readouterr().out) == {"subtask": "pick up the bowl", "grasp": grasp, "done": False}
    assert Image.open("table.probe.png").getpixel((grasp[0] / 5, grasp[1] / 10)) == ImageColor.getrgb(
        HINT_COLOURS["grasp"]
    )
    [request] = server.requests
    assert "Task: tidy up" in request.text
    assert not (tmp_path / "state").exists()


def test_probe_turns_a_phone_picture_upright(server, picture, capsys):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.zeros((50, 100), np.uint8)).save("phone.JPG", exif=exif)
    server.replies({"done": True})
    assert main(["--vlm", server.url, "--probe", "phone.JPG"]) == 0
    assert json.loads(capsys.readouterr().out) == {"done": True}
    assert server.requests[0].pictures[0].shape == (1472, 736, 3)


def test_probe_fails_without_a_valid_reply(server, picture, capsys, tmp_path):
    server.replies('{"subtask": "pick')
    assert main(["--vlm", server.url, "--probe", picture]) == 1
    printed = capsys.readouterr()
    assert (printed.out, list(tmp_path.glob("*.probe.png"))) == ("", [])
    assert "cut short" in printed.err


def test_a_plugin_takes_options_and_loses_its_points_without_hints(server, picture, capsys):
    server.replies(FIVE_KEYS)
    assert main(["--plugin=vlm", "--options", json.dumps({"url": server.url}), "--no-hints", "--probe", picture]) == 0
    assert json.loads(capsys.readouterr().out) == {"subtask": "pick up the bowl", "done": False}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--vlm=URL --probe=absent.png", "absent.png cannot be read"),
        ("--vlm=URL --probe=table.png --out=table.png", "other than the picture"),
        ("--vlm=URL --probe=table.png --dialect=quen", "Choose from: qwen, gemini, pixels"),
        ("--vlm=URL --probe=table.png --context-tokens=1024", "lower --image-side"),
        ("--vlm=URL --ttl=nan", "--ttl"),
        ("--vlm=localhost:8000", "must be a URL"),
        ("--vlm=URL --say=go", "choose one Agent"),
        ("--grasp=5,1001", "out of range"),
        ("--grasp=5,5 --no-hints", "Add --say"),
        ("--vlm=URL --plan=absent.toml", "no plan at absent.toml"),
        ("--agent=instruction --plan=p.toml", "--plan is for --agent vlm or local"),
        ("--eyes=absent.onnx", "no eyes at absent.onnx"),
        ("--plugin=vml", "Did you mean `vlm`"),
        ("--plugin=vlm --options=[]", "JSON object"),
    ],
)
def test_a_mistake_ends_in_one_message(server, picture, capsys, arguments, message):
    assert main(arguments.replace("URL", server.url).split()) == 1
    assert message in capsys.readouterr().err
    assert not server.requests
