"""A whole run with its console in Chromium. The robot, the policy and the Agent do as the test says."""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from support.browser import chromium, click_point, console_page
from support.cameras import wait_until
from support.rig import Arm, Camera, Says, Scripted, World, along_y
from support.runs import only_recording
from twoam import Command, plugins
from twoam.operator import ConsoleAccess
from twoam.steering import AgentView, Count
from twoam.wire import Server
from twoam_runtime import Policy
from twoam_runtime.recording import Recording
from twoam_runtime.recording.replay import replay
from twoam_runtime.run import config, processes, runner

LONG_FAULT = "motion aborted by reflex! [cartesian_reflex, joint_reflex] " * 3 + "the last words"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class Counter(Says):
    """An Agent that takes a correction, and hangs while `awake` is clear."""

    def __init__(self):
        super().__init__(count=Count(3, 5), memory=("3 of 5 repetitions confirmed", "[x] pick", "[>] place"))
        self.awake = threading.Event()

    def decide(self, view):
        self.awake.wait()
        if view.correction is not None:
            self.fields["count"] = Count(view.correction.done, 5)
        return super().decide(view)


def to_and_fro(state):
    actions = along_y(state, 0)
    actions[:, 1] = -0.4 + 0.02 * np.sin(np.linspace(0, 2 * np.pi, 16))
    return actions


@pytest.fixture
def start(browser, tmp_path, tmp_path_factory, monkeypatch):
    """Starts a run on `robot`, and gives its parts. The Agent answers once the page is open."""
    access, agent, policy = ConsoleAccess(), Counter(), Scripted(to_and_fro)
    stdin, keys = (os.fdopen(fd, mode, buffering=1) for fd, mode in zip(os.pipe(), "rw", strict=True))
    monkeypatch.setattr("sys.stdin", stdin)
    monkeypatch.setattr(processes, "ConsoleAccess", lambda: access)
    monkeypatch.setattr(Policy, "connect", lambda *_, **__: policy)
    monkeypatch.setattr(runner, "Priority", lambda *_: SimpleNamespace(watch=id, close=tuple))

    def start(robot, settings=(), width=1440):
        monkeypatch.setattr(plugins, "find", lambda *_: lambda *_: robot)
        server = stack.enter_context(Server(f"ipc://{tmp_path_factory.mktemp('a')}/a", AgentView))
        serving = pool.submit(server.serve, agent.decide)

        def stop_agent():
            agent.awake.set()
            if not serving.done():
                server.stop()
                serving.result()
            server.close()

        changes = {"robot.name": "toy", "policy.address": "ipc://unused", "agent.name": str(server.address)}
        changes |= {"recording": {"folder": str(tmp_path), "min_free_gb": 0}, **dict(settings)}
        changes["limits"] = {"tick_gap_s": 30, "frame_age_s": 0.5}
        run = runner.Runner(config.changed(config.Config(), changes), runner.Options())
        running = pool.submit(run.run)
        stack.callback(stop_agent)
        stack.callback(running.result, 30)
        stack.callback(print, "quit", file=keys)
        wait_until(lambda: running.done() or sum(run.metrics.modes.values()) or agent.views or policy.seen, 60)
        page = stack.enter_context(console_page(access.url, width, browser=browser))
        page.wait_for_selector("body:not([data-mode=gone])")
        agent.awake.set()
        return SimpleNamespace(
            page=page, run=run, running=running, agent=agent, policy=policy, keys=keys, stop_agent=stop_agent
        )

    with stdin, keys, ThreadPoolExecutor(2) as pool, ExitStack() as stack:
        yield start


def expect(page, mode, reason=""):
    page.wait_for_selector(f"body[data-mode={mode}] #reason:has-text({reason!r})", state="attached")


def send(page, text):
    page.fill("#text", text)
    page.click("#send")


def hardware():
    arm = Arm(time.monotonic)
    arm.cameras = Camera(time.monotonic), Camera(time.monotonic)
    return arm


def test_a_fault_is_readable_at_768_px_and_is_cleared_with_the_count_kept(start):
    arm = hardware()
    run = start(arm, width=768)
    page = run.page
    page.click("#resume")
    expect(page, "moving")
    arm.fault = LONG_FAULT
    expect(page, "fault", "the last words")
    assert "press Clear fault" in page.inner_text("#next")
    for selector in ("html", ".state"):
        assert page.evaluate("s => (n => n.scrollWidth <= n.clientWidth)(document.querySelector(s))", selector)
    assert page.locator(".state").evaluate("node => node.scrollHeight <= node.clientHeight")
    assert re.match(r"\d\d:\d\d:\d\d\s+fault: the robot stopped", page.inner_text("#events li.fault"))

    assert page.locator("nav button").evaluate_all("nodes => nodes.every(n => n.scrollWidth <= n.clientWidth)")
    place = page.locator("#clear-fault").bounding_box()
    page.click("#clear-fault")
    expect(page, "held", "waiting for the operator")
    assert page.locator("#clear-fault").bounding_box() == place, "a second click would land on another button"
    assert page.inner_text("#done") == "3 of 5" and arm.calls == ["stop", "recover"]
    page.click("#more")
    page.click("#correct")
    page.click("#resume")
    wait_until(lambda: run.agent.fields["count"] == Count(4, 5))
    assert len({view.episode for view in run.agent.views}) == 1

    second = page.context.new_page()
    second.goto(page.url)
    assert "#" not in second.url
    expect(second, "moving")
    assert second.inner_text("#done") == "4 of 5"


def test_a_hold_shows_a_dead_camera_and_keeps_the_count_of_a_dead_agent(start):
    arm = hardware()
    run = start(arm)
    page = run.page
    page.click("#resume")
    page.wait_for_selector("#memory li")
    page.keyboard.press("Escape")
    expect(page, "held")
    assert page.locator(".stale").count() == 0
    run.stop_agent()
    arm.cameras[1].frozen_s = time.monotonic()
    page.wait_for_selector("#views .stale .age:text-matches('Not live: [1-9]')")
    assert page.locator(".stale").count() == 1 and page.inner_text("#done") == "3 of 5"
    assert "3 of 5 repetitions confirmed" in page.inner_text("#memory")


def test_in_lockstep_the_state_names_what_hangs_and_a_click_is_obeyed(start):
    world = World(10**9)
    run = start(world, {"recording.enabled": False})
    page = run.page
    expect(page, "moving")
    run.agent.awake.clear()
    expect(page, "waiting", "the Agent")
    thawed = threading.Event()
    run.policy.plan = lambda state: thawed.wait(60) and along_y(state, 0)
    steps, began_s = world.steps, time.monotonic()
    send(page, "stay there")
    expect(page, "waiting", "the policy")
    thawed.set()
    expect(page, "still")
    assert run.policy.requests[-1][1] == Command("stay there")
    assert 20 <= world.steps - steps <= 20 * (time.monotonic() - began_s) + 2


def test_a_clicked_pick_survives_esc_and_ends_after_its_place(start):
    arm = hardware()
    run = start(arm)
    page = run.page

    def go_to(height_m, closure):
        run.policy.plan = lambda state: np.tile(np.r_[state[:2], height_m, state[3:7], closure], (16, 1))

    go_to(0.3, 1)
    click_point(page, (100, 200))
    click_point(page, (800, 200))
    page.click("#send")
    page.click("#resume")
    wait_until(lambda: arm.state[7] == 1)
    page.keyboard.press("Escape")
    expect(page, "held")
    ticks = run.run.metrics.ticks
    wait_until(lambda: run.run.metrics.ticks > ticks + 40)
    assert page.locator(".marker.grasp.live").count() == 1 and page.locator(".marker.place.live").count() == 0
    go_to(0.4, 1)
    page.click("#resume")
    page.wait_for_selector(".marker.place.live")
    go_to(0.4, 0)
    expect(page, "waiting", "pick and place has ended")
    assert "Hand back" in page.inner_text("#next") and page.inner_text("#source") == "Operator"


def test_losing_the_console_or_the_tab_during_an_override_is_logged_as_that(start):
    run = start(hardware())
    page = run.page
    page.click("#resume")
    send(page, "mine")
    page.wait_for_selector("#source.operator")
    (console,) = [child for child in psutil.Process().children() if "twoam_runtime.operator.console" in child.cmdline()]
    console.kill()
    expect(page, "held", "the console failed while it was commanding the arm")
    page.click("#resume")
    send(page, "mine again")
    page.wait_for_selector("#source.operator")
    page.close()
    wait_until(lambda: any("tab closed" in event.text for event in list(run.run.metrics.events)))
    assert [event.text for event in run.run.metrics.events if event.kind == "operator"] == ["resume", "resume"]


@pytest.mark.parametrize("lockstep", [True, False])
def test_a_watched_simulator_waits_for_its_operator_and_gives_its_result(start, lockstep, tmp_path):
    world = World(10**9)
    run = start(world, {"pacing.lockstep": lockstep})
    page = run.page
    for mode, cause, button in (("held", "#hold", "#resume"), ("fault", None, "#clear-fault")):
        expect(page, "moving")
        page.click(cause) if cause else setattr(world, "fault", "cartesian_reflex")
        expect(page, mode)
        steps = world.steps
        page.wait_for_timeout(300)
        assert world.steps == steps and not run.running.done()
        world.horizon = world.horizon if cause else steps + 10
        page.click(button)
    expect(page, "ended", f"{world.horizon} steps")
    assert "Reset" in page.inner_text("#next") and not run.running.done()
    if lockstep:
        print("quit", file=run.keys)
        run.running.result(30)
        page.wait_for_selector("#picture.stale")  # The console has gone, and the page has noticed.
        expect(page, "over", f"{world.horizon} steps")
        assert "stop button" not in page.inner_text("body")
    else:
        page.close()
        run.running.result(30)
    recording = Recording(only_recording(tmp_path))
    assert list(recording.entries("none"))[-1].record.result == f"{world.horizon} steps" and run.run.fault is None
    assert replay(recording.entries("none"), recording.header.rules).other_decisions == 0


@pytest.mark.parametrize("fault", [None, "cartesian_reflex"])
def test_a_simulator_that_nobody_watches_ends_by_itself(fault, monkeypatch):
    world, policy = World(20), Scripted()
    world.fault = fault
    monkeypatch.setattr(plugins, "find", lambda *_: lambda *_: world)
    monkeypatch.setattr(Policy, "connect", lambda *_, **__: policy)
    changes = {"robot.name": "toy", "policy.address": "ipc://unused", "recording.enabled": False}
    run = runner.Runner(config.changed(config.Config(), changes), runner.Options(["--say=go"], keys=False))
    run.run()
    assert run.results == ["0 steps" if fault else "20 steps"] and (run.fault is None) == (fault is None)
