import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from msgspec.structs import replace

from support.browser import click_point, console_page
from twoam import Command, TwoamError
from twoam.operator import ConsoleAccess, Jog, LogLine, OperatorInput, Poll, Status
from twoam.steering import Count
from twoam.trials import Mark
from twoam.wire import Client, WireError
from twoam_runtime.operator.console.relay import Relay
from twoam_runtime.operator.console.web import PageServer

VIEW = np.zeros((60, 100, 3), np.uint8)
STATUS = Status("e", 0, "tidy up", {"agent_view": VIEW, "wrist_view": VIEW}, "held")
GO = Command("go")
RESUME = {"type": "press", "button": "resume"}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def relay(clock):
    relay = Relay(clock)
    relay.exchange(STATUS)
    return relay


@pytest.fixture
def web(relay):
    with PageServer(relay, ConsoleAccess(0, "secret")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        assert server.server_address[0] == "127.0.0.1"
        options = {"headers": {"Authorization": "Bearer secret"}, "trust_env": False, "verify": False}
        with httpx.Client(base_url=f"http://127.0.0.1:{server.server_port}", **options) as client:
            yield client
        server.shutdown()


def test_presses_arrive_once_and_in_order(relay):
    relay.press("reset")
    relay.press("resume")
    assert [relay.exchange(STATUS).buttons for _ in range(2)] == [("reset", "resume"), ()]


def test_a_reading_has_its_true_age_and_a_late_mark_is_kept_where_a_late_opening_is_not(relay, web, clock):
    jog = {"type": "jog", "device": "pad", "enabled": True, "twist": [1, 0, 0, 0, 0, 0], "age_s": -9}
    for body in (jog, {"type": "press", "button": "open"}, {"type": "mark", "outcome": "success"}):
        assert web.post("/input", json=body).status_code == 200
    for change in ({"twist": [2, 0, 0, 0, 0, 0]}, {"twist": [0]}, {"device": ""}):
        assert web.post("/input", json=jog | change).status_code == 400
    clock.now = 2
    heard = relay.exchange(Poll())
    assert (heard.jogs, heard.buttons) == ((Jog("pad", True, (1, 0, 0, 0, 0, 0), 2),), (Mark("success"),))


def test_only_a_hold_waits_for_a_runtime_that_is_gone(relay, clock):
    relay.press("resume")
    clock.now = 2
    assert not json.loads(relay.snapshot(0, 0))["live"]
    relay.press("hold")
    for attempt in (lambda: relay.press("home"), lambda: relay.overrule("e", GO)):
        with pytest.raises(TwoamError, match="not answering"):
            attempt()
    clock.now = 60
    assert relay.exchange(STATUS) == OperatorInput(("hold",))


def test_an_override_lasts_while_the_page_is_open_and_then_holds_the_arm(relay, clock):
    relay.overrule("e", GO)
    for clock.now in range(10):
        relay.snapshot(0, 0)
        assert relay.exchange(STATUS) == OperatorInput((), GO, watching=True)
    clock.now += 4
    assert relay.exchange(STATUS) == OperatorInput(lost="the console's tab closed while it was commanding the arm")


def test_an_override_ends_with_its_episode(relay):
    relay.overrule("e", GO)
    assert relay.exchange(replace(STATUS, episode="next")).override is None
    with pytest.raises(TwoamError, match="new episode"):
        relay.overrule("e", GO)


def test_a_restarted_console_does_not_hand_back_to_the_agent():
    assert "the console restarted" in Relay().exchange(replace(STATUS, overruled=True)).lost


@pytest.fixture
def after(relay):
    """The override once the hand has spent `ticks` at this height and closure."""
    frames = itertools.count()

    def after(height_m, closure, ticks=1, mode="moving"):
        status = replace(STATUS, mode=mode, state=np.array([0, 0, height_m, 1, 0, 0, 0, closure]))
        return [relay.exchange(replace(status, frame=next(frames))) for _ in range(ticks)][-1].override

    return after


@pytest.mark.parametrize("mode", ["held", "waiting", "still", "moving"])
def test_a_grip_that_lasts_and_lifts_nothing_stays_a_pick(relay, after, mode):
    relay.overrule("e", Command(grasp=(1, 2), place=(3, 4)))
    assert {after(0.02, 0), after(0.02, 0.5), after(0.02, 0.9, 300, mode), after(0.03, 0.9)} == {Command(grasp=(1, 2))}
    missed = after(0.07, 0.95, 9), after(0.03, 0.1, 9), after(0.07, 0.95, 9)
    assert set(missed) == {Command(grasp=(1, 2))}
    assert after(0.06, 0.9, 20) == Command(place=(3, 4))


def test_a_count_that_cannot_be_is_refused_and_one_that_had_to_wait_is_dropped(relay, clock):
    with pytest.raises(TwoamError, match="keeps no count"):
        relay.correct_count("e", 1)
    relay.exchange(counted := replace(STATUS, count=Count(1, 5)))
    for episode, done, message in (("e", 6, "only 5"), ("old", 2, "new episode")):
        with pytest.raises(TwoamError, match=message):
            relay.correct_count(episode, done)
    relay.correct_count("e", 0)
    assert [relay.exchange(counted).corrected_count for _ in range(2)] == [0, None]
    relay.correct_count("e", 2)
    clock.now = 2
    assert relay.exchange(counted).corrected_count is None


def test_two_clicked_points_become_a_pick_and_a_place_and_then_end(relay, after):
    relay.overrule("e", Command(grasp=(1, 2), place=(3, 4)))
    assert {after(0.3, 0), after(0.02, 0), after(0.2, 0), after(0.02, 0.9)} == {Command(grasp=(1, 2))}
    assert {after(0.12, 0.9), after(0.02, 0.9, 100), after(0.02, 0, 15)} == {Command(place=(3, 4))}
    assert after(0.02, 0, 10) == "wait"
    relay.overrule("e", worded := Command("slide it", (1, 2), (3, 4)))
    assert {after(0.02, 0.9), after(0.2, 0.9)} == {worded}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer secreT"}, 401),
        ({"Authorization": "Bearer sécret".encode()}, 401),
        ({"Origin": "http://example.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "127.0.0.1.example.test", "Origin": "http://127.0.0.1.example.test"}, 403),
    ],
)
def test_a_stranger_can_neither_watch_nor_move_the_arm(relay, web, headers, status):
    assert web.get("/state?after=0", headers=headers).status_code == status
    assert web.post("/input", json=RESUME, headers=headers).status_code == status
    assert relay.exchange(STATUS).buttons == ()
    assert web.post("/input", json=RESUME, headers={"Origin": str(web.base_url)}).status_code == 200
    assert relay.exchange(STATUS).buttons == ("resume",)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"\xff", 400),
        (b'{"type": "press", "button": "fly"}', 400),
        (b'{"type": "overrule", "episode": "e", "command": {"grasp": [5, 1001]}}', 400),
        (b'{"type": "overrule", "episode": "e", "command": {}}', 400),
        pytest.param(b" " * 20_000, 413, id="long"),
    ],
)
def test_bad_input_is_refused_and_serving_goes_on(relay, web, body, status):
    assert web.post("/input", content=body).status_code == status
    assert relay.exchange(STATUS) == OperatorInput()
    assert "frame-ancestors 'none'" in web.get("/").headers["Content-Security-Policy"]
    assert web.get("/relay.py").status_code == 404


class Runtime(threading.Thread):
    """Sends `status` to a console in another process, as twoam-run does."""

    def __init__(self, address):
        super().__init__(daemon=True)
        self.address, self.access = address, ConsoleAccess()
        self.status, self.buttons, self.override, self.over = STATUS, [], None, threading.Event()

    def run(self):
        with Client(self.address, OperatorInput) as client:
            while not self.over.wait(0.05):
                try:
                    reply = client.call(self.status, 1)
                except WireError:
                    continue
                self.buttons, self.override = [*self.buttons, *reply.buttons], reply.override

    @contextmanager
    def console(self):
        command = [
            sys.executable,
            "-m",
            "twoam_runtime.operator.console",
            f"--bind={self.address}",
            f"--port={self.access.port}",
        ]
        with subprocess.Popen(command, env=os.environ | self.access.environment, stderr=subprocess.PIPE) as process:
            try:
                assert process.stderr.readline().decode() == f"console: ready on {self.address}\n"
                yield process
            finally:
                process.kill()

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_the_page_in_a_browser():
    markup = "<img src=x onerror=alert(1)><b>bold</b>"
    runtime = Runtime(f"tcp://127.0.0.1:{ConsoleAccess().port}")
    texts = {
        "instruction": markup,
        "reason": markup,
        "memory": (markup, f"[>] {markup}"),
        "events": (LogLine(0, "notice", markup),),
    }
    runtime.status = replace(STATUS, command=Command(markup, move=(250, 750)), **texts)
    runtime.start()
    with runtime.console() as first, console_page(runtime.access.url) as page:
        page.wait_for_selector("body[data-mode=held]")
        assert (page.inner_text("body").count(markup), page.locator("img[src=x]").count()) == (6, 0)
        assert runtime.access.token not in page.url
        box, marker = page.locator("#agent_view").bounding_box(), page.locator(".marker.move")
        assert marker.evaluate("node => node.style.cssText") == "left: 25%; top: 75%;"
        assert box == page.locator("#picture").bounding_box()

        click_point(page, (800, 200))
        page.fill("#text", "nudge it")
        assert runtime.override is None
        page.keyboard.press("Enter")
        runtime.wait_for(lambda: runtime.override)
        assert (runtime.override.subtask, runtime.override.grasp) == ("nudge it", pytest.approx((800, 200), abs=3))
        page.click("#release")
        runtime.wait_for(lambda: runtime.override is None)

        first.kill()
        page.wait_for_selector("body[data-mode=gone]")
        with runtime.console():
            page.click("#resume")
            runtime.wait_for(lambda: runtime.buttons == ["resume"])
            page.keyboard.press("Escape")
            runtime.wait_for(lambda: runtime.buttons == ["resume", "hold"])
            runtime.over.set()
            page.wait_for_selector("#reason:has-text('The runtime has stopped answering')")
