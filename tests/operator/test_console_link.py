"""The console's link, against a console that answers as the test says."""

import threading
import time
from contextlib import closing, nullcontext
from types import SimpleNamespace

import pytest

from support.rig import GO, Rig
from twoam import Command
from twoam.operator import Jog, OperatorInput, Poll, Status
from twoam.wire import Server
from twoam_runtime.operator import console_link
from twoam_runtime.operator.station import OperatorStation

MINE = Command("mine", move=(1, 2))


@pytest.fixture
def console(monkeypatch):
    monkeypatch.setattr(console_link, "STATUS_S", 0)
    monkeypatch.setattr(console_link, "CONSOLE_TIMEOUT_S", 60)
    fake = SimpleNamespace(outage=None, expected_to_answer=nullcontext, answer=OperatorInput(override=MINE), shown=[])
    with Server("tcp://127.0.0.1:0", Status | Poll) as server:
        thread = threading.Thread(target=server.serve, args=[lambda status: fake.shown.append(status) or fake.answer])
        thread.start()
        with closing(console_link.ConsoleLink(fake, server.address, Rig().rules, 0)) as link:
            operator = OperatorStation(Rig().rules, lambda _: None, None, link, {})
            fake.rig = Rig(watchers=[operator.watch], operator=operator.listen)
            yield fake
        server.stop()
        thread.join()


def run_until(rig, condition):
    for _ in range(5000):
        if condition(outputs := rig.run()[0]):
            return outputs
        time.sleep(0.002)
    raise AssertionError("it never happened")


def test_an_override_lasts_as_long_as_the_console_repeats_it(console):
    run_until(console.rig, lambda outputs: outputs.command == MINE and console.shown[-1].overruled)
    assert console.shown[-1].command == MINE and console.shown[-1].views["agent_view"].shape == (24, 32, 3)
    console.answer = OperatorInput()
    run_until(console.rig, lambda outputs: outputs.command == GO and outputs.mode == "moving")


def test_a_console_that_hangs_does_not_keep_its_last_reading_alive(console):
    console.answer = OperatorInput(jogs=(Jog("pad"),))
    run_until(console.rig, lambda _: console.rig.loop.state.teleop.rested)
    awake = threading.Event()
    console.shown = SimpleNamespace(append=lambda _: awake.wait(60))
    try:
        run_until(console.rig, lambda _: console.rig.records[-1].inputs.jogs[0].age_s > 0.3)
        assert not console.rig.loop.state.teleop.rested
    finally:
        awake.set()


def test_losing_the_console_during_an_override_holds_the_arm(console):
    run_until(console.rig, lambda outputs: outputs.command == MINE)
    console.outage = "the console has exited"
    outputs = run_until(console.rig, lambda outputs: outputs.command != MINE)
    assert (outputs.mode, outputs.reason) == ("held", "the console failed while it was commanding the arm")
    assert console.rig.events("hold")[-1] == outputs.reason and not console.rig.events("operator")
