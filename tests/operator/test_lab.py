"""Teaching and trials in a real run on the ideal arm, from Chromium and from a script."""

import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from support.browser import chromium, console_page
from support.runs import Run, broken_limits, ideal_run, only_recording
from twoam.errors import TwoamError
from twoam.trials import Mark, NextTask
from twoam.wire.address import free_port
from twoam_runtime.cli import replay
from twoam_runtime.operator.virtual_device import VirtualDevice
from twoam_runtime.recording import Recording

SCRIPTED_POLICY = Path(__file__).parents[1] / "franka" / "scripted_policy.py"
PATIENT = "--set=teaching.input_age_s=3", "--set=teaching.stuck_s=60"
"""A loaded machine delays reports, which only the control step's own tests are about."""

DEVICES = """
window.pad = { index: 0, connected: true, mapping: "standard", axes: [0, 0, 0, 0] };
pad.buttons = Array.from({ length: 17 }, (_, index) => ({ pressed: index === 1 }));
navigator.getGamepads = () => [null, pad];
const mouse = Object.assign(new EventTarget(), { collections: [{ usagePage: 1, usage: 8 }], open: async () => {} });
navigator.hid.requestDevice = async () => [mouse];
window.hid = (reportId, bytes) => mouse.dispatchEvent(
  Object.assign(new Event("inputreport"), { reportId, data: new DataView(new Uint8Array(bytes).buffer) }));
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_trials_with_two_tasks_are_filed_under_their_own_and_outlive_a_kill(browser, tmp_path):
    left, right = "0.45 0.02 0.3 0", "0.45 -0.02 0.3 0"  # The scripted policy goes where its task says.
    trials = [(left, "success", "<b>clean"), (right, "failure", "spilt"), (left, "success", "")]
    address = f"tcp://127.0.0.1:{free_port()}"
    command = ideal_run(f"--policy={address}", "--agent=instruction", "--set=agent.options.instruction=first")
    with ExitStack() as stack:
        stack.enter_context(Run([sys.executable, SCRIPTED_POLICY, address, "pose"])).expect("ready")
        run = stack.enter_context(Run(command, tmp_path))
        page = stack.enter_context(console_page(run.expect(r"console: (http\S+)")[1], browser=browser))
        for number, (task, outcome, note) in enumerate(trials, 1):
            page.wait_for_selector("#start:enabled")
            page.fill("#task", task)
            page.click("#start")
            page.wait_for_selector(f"#trial:text-is('Trial {number}: running')")
            page.wait_for_selector(f"#pose:text-matches(' y {20 if task == left else -20} ')")
            page.fill("#note", note)
            page.click(f"#{outcome}")
            page.wait_for_selector(f"#trial:text-is('Trial {number}: {outcome}, saved')")
        run.process.send_signal(signal.SIGKILL)
        run.finish()
        assert replay.main([str(only_recording(tmp_path)), f"--html={tmp_path / 'r.html'}", "--tolerance-mm=0"]) == 0
        page.goto((tmp_path / "r.html").as_uri())
        filed = {
            section.locator("h3").inner_text(): [
                [row.locator("td").nth(column).inner_text().strip() for column in (0, 1, 4)]
                for row in section.locator("tr:has(td)").all()
            ]
            for section in page.locator("#trials section").all()
        }
        assert filed == {
            left: [["1", "success", "<b>clean"], ["3", "success", ""]],
            right: [["2", "failure", "spilt"]],
        }
        assert "2 of 3 succeeded, 67% (95% interval 21–94%)" in page.inner_text(".result")


def test_each_device_of_the_page_teaches_and_a_closed_tab_holds_the_arm(browser, tmp_path):
    def reported(enabled, *twist):
        def matches(request):
            body = request.post_data_json or {}
            return body.get("enabled") == enabled and body["twist"] == [*twist, *[0] * (6 - len(twist))]

        return page.wait_for_event("request", matches)

    def choose(name):
        page.click(f"#devices label:text-is('{name}')")
        reported(False)
        page.wait_for_selector("#reason:has-text('you have the arm')")

    with (
        Run(ideal_run("--teach", "--instruction=wave", *PATIENT), tmp_path) as run,
        console_page(run.expect(r"console: (http\S+)")[1], browser=browser) as page,
    ):
        page.evaluate(f"() => {{{DEVICES}}}")
        page.click("#start")
        choose("Keyboard")
        page.keyboard.press("p")
        page.wait_for_selector("#pose:has-text('100% closed')")
        page.type("#note", "Oops")
        page.click("#teach-title")
        page.wait_for_selector("#reason:has-text('you have the arm')")
        for key in ("Shift", "KeyW", "KeyE"):
            page.keyboard.down(key)
        reported(True, 1, 0, 0, 0, 0, -1)
        page.wait_for_selector("#reason:has-text('you are teaching')")
        page.evaluate("dispatchEvent(new Event('blur'))")
        reported(False)
        for key in ("Shift", "KeyW", "KeyE"):
            page.keyboard.up(key)

        choose("Gamepad")  # It wakes with the button down that opens the gripper.
        page.evaluate("pad.axes = [-1, 0.05, 1, -1]")
        reported(False, 0, 1, 1, 0, 0, -1)

        choose("SpaceMouse")
        page.evaluate("window.timer = setInterval(() => hid(1, [0, 0, 0xa2, 0xfe, 0, 0, 0, 0, 0, 0, 0x5e, 1]), 16)")
        reported(False, 1, 0, 0, 0, 0, -1)  # The cap is pushed away, and turned clockwise.
        page.evaluate("clearInterval(timer)")
        reported(False)
        page.evaluate("setInterval(() => { hid(1, [0x5e, 1, 0, 0, 0, 0]); hid(2, [0x5e, 1, 0, 0, 0, 0]) }, 16)")
        reported(False, 0, -1, 0, 0, -1)  # To the right, and tilted towards the operator.
        assert "100% closed" in page.inner_text("#pose")
        page.evaluate("hid(3, [3, 0])")
        page.wait_for_selector("#pose:text-matches(' 0% closed')")
        page.wait_for_selector("#reason:has-text('you are teaching')")
        page.close()
        run.expect("hold: the SpaceMouse .* was lost")
        run.press("quit")
        assert run.finish() == 0
    assert [line for line in run.lines if line in ("operator: open", "operator: close")] == [
        "operator: close",
        "operator: open",
    ]


def test_a_script_teaches_through_the_console_and_every_taught_tick_has_its_views(tmp_path):
    with Run(ideal_run("--teach", "--set=recording.view_hz=0", *PATIENT), tmp_path) as run:
        url = run.expect(r"console: (http\S+)")[1]
        with pytest.raises(TwoamError, match="Open the link"):
            VirtualDevice(url + "x")
        with VirtualDevice(url) as device:
            start_m = device.status()["state"][:3]
            device.press(NextTask("lift"))
            device.press("start")
            while device.status()["mode"] != "waiting":
                pass
            device.move(z=1)
            while device.status()["state"][2] < start_m[2] + 0.03:
                pass
            device.let_go()
            while device.status()["mode"] != "waiting":
                pass
            device.press(Mark("success"))
            run.expect("trial: 1, success, saved")
        run.press("note  second thoughts ", "quit")
        assert run.finish() == 0
    recording = Recording(only_recording(tmp_path))
    assert [(t.instruction, t.outcome, t.note) for t in recording.trials()] == [("lift", "success", "second thoughts")]
    taught = [entry for entry in recording.entries() if entry.driver == "teaching"]
    targets = np.array([entry.record.outputs.target for entry in taught])
    assert len(taught) >= 6 and all(entry.views and entry.trial == 1 for entry in taught)
    assert not broken_limits(targets, recording.header.rules.limits) and np.ptp(targets[:, :2], axis=0).max() == 0
