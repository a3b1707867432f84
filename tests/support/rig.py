"""An arm, a policy and an Agent that are simple enough to reason about, around the real loop on a simulated clock."""

from contextlib import closing

import numpy as np
from msgspec.structs import replace

from twoam import Chunk, Command
from twoam.operator import Jog, OperatorInput
from twoam.spec import Contract
from twoam.steering import Decision
from twoam_runtime import Policy
from twoam_runtime.cameras import Frame
from twoam_runtime.clock import SimulatedClock
from twoam_runtime.control import Rules
from twoam_runtime.control.limits import Limits
from twoam_runtime.recording.format import Entry, Header, Step
from twoam_runtime.recording.writer import RecordingWriter
from twoam_runtime.robots import Reading, RobotInfo, cameras_of
from twoam_runtime.run.loop import Loop, Peers
from twoam_runtime.workers import InlineWorker

PERIOD_S = 0.05
START = np.array([0.5, -0.45, 0.3, 1, 0, 0, 0, 0.0])
GO = Command("go")


class Camera:
    def __init__(self, now):
        self.now, self.frozen_s, self.fetches = now, None, 0

    @property
    def captured_s(self):
        return self.now() if self.frozen_s is None else self.frozen_s

    def latest(self):
        self.fetches += 1
        return Frame(np.random.default_rng(self.fetches).integers(0, 256, (24, 32, 3), np.uint8), self.captured_s)

    def close(self):
        pass


class Arm:
    """Covers `gain` of the way to each target, so it lags as a real one does."""

    info = RobotInfo("test arm", simulated=True, limits=Limits())

    def __init__(self, now, gain=1.0):
        self.now, self.gain, self.state = now, gain, START.copy()
        self.fault, self.frozen_s, self.sent, self.calls = None, None, [], []

    def read(self):
        return Reading(self.state.copy(), self.now() if self.frozen_s is None else self.frozen_s, self.fault)

    def send(self, target):
        self.sent.append(target)
        self.state = np.r_[self.state[:3] + self.gain * (target[:3] - self.state[:3]), target[3:]]

    def stop(self):
        self.calls.append("stop")

    def grip(self, closure):
        self.calls.append(f"grip {closure:g}")
        self.state = np.r_[self.state[:7], closure]

    def recover(self):
        self.calls.append("recover")
        self.fault = None

    def home(self):
        self.calls.append("home")
        self.state = START.copy()

    def close(self):
        pass


class World(Arm):
    instruction = "go along y"

    def __init__(self, horizon=64):
        super().__init__(lambda: 0.0)
        self.horizon, self.steps, self.agent_options = horizon, 0, {}
        self.cameras = Camera(self.now), Camera(self.now)

    @property
    def finished(self):
        return self.steps >= self.horizon

    def advance(self):
        self.steps += 1

    def reset(self):
        self.steps, self.state = 0, START.copy()

    def summary(self):
        return f"{self.steps} steps"


def along_y(state, step_m=0.003):
    actions = np.tile(state, (16, 1))
    actions[:, 1] += step_m * np.arange(1, 17)
    return actions


class Scripted(Policy):
    """`plan(state)` gives the chunk."""

    description, bundle_hash = "scripted", "none"

    def __init__(self, plan=along_y, **contract):
        self.plan, self.contract = plan, Contract(image_size=(24, 32), **contract)
        self.requests, self.seen = [], []

    def predict(self, observation, command, noise=None, pinned=None):
        self.requests.append((observation, command, pinned))
        actions = np.array(self.plan(observation.state), np.float32)
        if pinned is not None:
            actions[: len(pinned)] = pinned
        return Chunk(actions, 1.0, np.zeros((16, 7), np.float32))

    def see(self, observation):
        self.seen.append(observation)

    def dropped(self):
        return False

    def close(self):
        pass


class Says:
    """An Agent whose answer is `fields`, or an error to raise."""

    def __init__(self, command=GO, **fields):
        self.fields, self.error, self.views = {"command": command, **fields}, None, []

    def decide(self, view):
        self.views.append(view)
        if self.error is not None:
            raise self.error
        return Decision(view.episode, view.frame, **self.fields)


class Rig:
    def __init__(
        self,
        policy=None,
        agent=None,
        policy_s=0.0,
        agent_s=0.0,
        gain=1.0,
        watchers=(),
        operator=None,
        routines=None,
        **rules,
    ):
        self.clock, self.policy, self.agent = SimulatedClock(), policy or Scripted(), agent or Says()
        self.arm, self.cameras = Arm(self.clock.now, gain), (Camera(self.clock.now), Camera(self.clock.now))
        self.outages, self.override, self.records, self._input = {}, None, [], OperatorInput()
        self.jogs = {"stick": Jog("stick")} if rules.get("has_policy") is False else {}
        self.rules = Rules(**{"contract": self.policy.contract, "limits": Limits(), "start_held": False} | rules)
        policy_worker, agent_worker = InlineWorker(self.clock, policy_s), InlineWorker(self.clock, agent_s)
        peers = Peers(self.policy, policy_worker, self.agent, agent_worker, lambda: dict(self.outages))
        self.watchers = [lambda tick: self.records.append(tick.record), *watchers]
        operator = operator or self._operator
        self.loop = Loop(
            self.rules, self.arm, cameras_of(self), peers, self.clock, "task", operator, self.watchers, False, routines
        )

    def _operator(self):
        once, self._input = self._input, OperatorInput()
        return replace(once, override=self.override, jogs=tuple(self.jogs.values()))

    def jog(self, x=0.0, y=0.0, z=0.0, rx=0.0, ry=0.0, rz=0.0, device="stick"):
        """Hold a device's dead-man's control from now on. If need be, it is first seen at rest for one tick."""
        if device not in (self.loop.state.teleop.device, *self.loop.state.teleop.rested):
            self.let_go(device)
            self.run()
        self.jogs[device] = Jog(device, True, (x, y, z, rx, ry, rz))

    def let_go(self, device="stick"):
        self.jogs[device] = Jog(device)

    def run(self, ticks=1, press=(), corrected_count=None):
        """The outputs of the next `ticks`."""
        self._input = OperatorInput(tuple(press), corrected_count=corrected_count)
        return [self.loop.tick().record.outputs for _ in range(ticks)]

    def events(self, kind):
        return [event.text for record in self.records for event in record.outputs.events if event.kind == kind]


def recording_to(path, rig, views_every=0):
    """Write `rig`'s ticks on its own thread, so that none is dropped however fast they come. Close the result."""
    writer = RecordingWriter(path, Header(rules=rig.rules, started_ns=10**18, robot="test arm", instruction="task"))

    def write(tick):
        outputs = tick.record.outputs
        has_views = outputs.ask_policy is not None or (views_every and outputs.tick % views_every == 0)
        has_views = has_views or outputs.driver not in (None, "policy")
        writer.write(Entry(Step(tick.record), tuple(tick.views.all().values()) if has_views else None))
        if outputs.tick % 2:
            writer.flush()

    rig.watchers.append(write)
    return writer


def record(path, ticks, views_every=2, **rig_options):
    rig = Rig(**rig_options)
    with closing(recording_to(path, rig, views_every)):
        rig.run(ticks)
    return rig
