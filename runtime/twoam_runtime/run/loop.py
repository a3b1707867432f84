"""The loop: read the robot, take what has arrived, run the control step, and do what it says."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from twoam.messages import Observation
from twoam.operator import OperatorInput
from twoam.steering import Agent, AgentView
from twoam.trials import NextTask
from twoam_runtime import control
from twoam_runtime.cameras import Camera
from twoam_runtime.clock import Clock
from twoam_runtime.control import Inputs, Outputs, Rules
from twoam_runtime.control.signals import Peer, Record
from twoam_runtime.control.tick import Tick, Views, Watcher
from twoam_runtime.policy import Policy
from twoam_runtime.robots import GripsAlone, Robot, World
from twoam_runtime.run.reset_and_home import ResetAndHome
from twoam_runtime.workers import InlineWorker, Outcome, Worker

_NOTHING = Outcome(None, None, 0.0)


@dataclass(frozen=True)
class Peers:
    policy: Policy | None
    """None where the operator teaches."""
    policy_worker: Worker
    agent: Agent | None
    agent_worker: Worker
    outages: Callable[[], dict[Peer, str]] = dict
    see_early: bool = True
    """In lockstep, let the policy process the views while the Agent thinks."""


class Loop:
    def __init__(
        self,
        rules: Rules,
        robot: Robot,
        cameras: Mapping[str, Camera],
        peers: Peers,
        clock: Clock,
        instruction: str = "",
        operator: Callable[[], OperatorInput] = OperatorInput,
        watchers: Sequence[Watcher] = (),
        shadow: bool = False,
        routine_worker: Worker | None = None,
    ) -> None:
        """In `shadow` the robot is only read. Without a `routine_worker`, resets and homing block the loop."""
        self._shadow, cameras = shadow, rules.contract.select(cameras, "the robot")
        self.rules, self.state = rules, control.start(rules)
        self._robot, self._cameras, self._peers, self._clock = robot, cameras, peers, clock
        self._world = robot if isinstance(robot, World) else None
        self._operator, self._watchers = operator, watchers
        self._first_task: tuple[NextTask, ...] = (NextTask(instruction),) if instruction else ()
        self._views = Views(cameras)
        self._sending = self._paused = False
        self._late_s, self._began_s = 0.0, time.perf_counter()
        self._routines = ResetAndHome(robot, rules.limits, routine_worker or InlineWorker(clock))

    def run(self, until: Callable[[Tick], bool]) -> Tick:
        """Tick until told. However this ends, the arm is stopped."""
        try:
            while not until(tick := self.tick()):
                pass
            return tick
        finally:
            self._stop()
            self._routines.interrupt()

    def tick(self) -> Tick:
        """One control period. In lockstep, a tick that is `paused` takes no time."""
        policy, agent = self._take_outcomes()
        started = time.perf_counter()
        before, inputs = self.state, self._gather(policy, agent)
        self.state, outputs = control.step(self.rules, before, inputs)
        self._paused = outputs.paused
        self._drive(outputs)
        record = Record(
            inputs=inputs,
            outputs=outputs,
            late_ms=self._late_s * 1000,
            step_ms=(time.perf_counter() - started) * 1000,
            policy_ms=None if inputs.chunk is None else policy.elapsed_ms,
            agent_ms=None if inputs.decision is None else agent.elapsed_ms,
            wall_s=started - self._began_s,
            result=None if self._world is None else self._world.summary(),
        )
        self._ask(inputs, outputs)
        tick = Tick(record, before, self.state, self._views)
        for watch in self._watchers:
            watch(tick)
        if outputs.routines and not self._shadow:
            self._routines.add(outputs.routines)
            self._views = Views(self._cameras)
        if not outputs.paused:
            is_idle = outputs.driver is None if outputs.manual else inputs.override == "wait"
            awaits_operator = outputs.mode in ("held", "ended", "fault") or is_idle
            if self._world is not None and not awaits_operator:  # The operator's time is not the episode's.
                self._world.advance()
            self._views = Views(self._cameras)
            self._late_s = self._clock.wait(self.rules.period_s)
        return tick

    def _take_outcomes(self) -> tuple[Outcome, Outcome]:
        """A paused world waits for an answer, but only for a period, so that the operator is still heard."""
        state, peers = self.state, self._peers
        wait_s = self.rules.period_s if self._paused else 0.0
        if state.schedule.pending is not None:
            return peers.policy_worker.take(wait_s) or _NOTHING, peers.agent_worker.take() or _NOTHING
        if wait_s and not peers.agent_worker.busy:
            time.sleep(wait_s)
        return _NOTHING, peers.agent_worker.take(wait_s) or _NOTHING

    def _gather(self, policy: Outcome, agent: Outcome) -> Inputs:
        operator = self._operator()
        presses, self._first_task = self._first_task + operator.buttons, ()
        if "hold" in presses:
            self._routines.interrupt()
        routine_failure, reading = self._routines.poll(), self._robot.read()
        frames_s = tuple(camera.captured_s for camera in self._cameras.values())
        now_s, state_s = self._clock.now(), reading.time_s
        if self._world is not None:  # No time passes in a world between its steps, so nothing in it is ever old.
            state_s, frames_s = now_s, (now_s,) * len(frames_s)
        outcomes: dict[Peer, Outcome] = {"policy": policy, "agent": agent}
        return Inputs(
            now_s=now_s,
            state=reading.state.astype(float),
            state_s=state_s,
            frames_s=frames_s,
            robot_fault=routine_failure or reading.fault,
            robot_busy=self._routines.busy,
            finished=self._world is not None and self._world.finished,
            chunk=policy.value,
            decision=agent.value,
            failures={peer: outcome.failure for peer, outcome in outcomes.items() if outcome.failure is not None},
            outages=self._peers.outages(),
            buttons=presses,
            override=operator.override,
            operator_lost=operator.lost,
            corrected_count=operator.corrected_count,
            jogs=operator.jogs,
        )

    def _drive(self, outputs: Outputs) -> None:
        if outputs.target is None:
            self._stop()
        elif not (outputs.paused or self._shadow or self.rules.guided):
            self._sending = True
            self._robot.send(outputs.target.copy())
        if outputs.grip is not None and not self._shadow and isinstance(self._robot, GripsAlone):
            self._robot.grip(outputs.grip)

    def _stop(self) -> None:
        if self._sending:
            self._sending = False
            self._robot.stop()

    def _ask(self, inputs: Inputs, outputs: Outputs) -> None:
        peers, request, contract = self._peers, outputs.ask_policy, self.rules.contract
        if peers.policy is None:
            return
        if request is not None:
            command = contract.orient(request.command)
            peers.policy_worker.submit(
                partial(peers.policy.predict, self._observe(inputs), command, None, request.pinned)
            )
        if outputs.ask_agent and peers.agent is not None:
            image, hand = self._views.image(contract.cameras[0]), self.rules.body.hand(inputs.state)
            steering = self.state.steering
            assert outputs.trial is not None  # One begins as soon as the arm is armed.
            told = steering.correction, steering.carry.grip.rise_m, steering.answered
            view = AgentView(outputs.episode, outputs.tick, outputs.trial.instruction, image, hand, *told)
            early = peers.see_early and self.rules.pacing.lockstep and self.state.schedule.pending is None
            seen = self._observe(inputs) if early else None  # Rendered before the Agent reads truth.
            peers.agent_worker.submit(partial(peers.agent.decide, view))
            if seen is not None:
                peers.policy_worker.submit(partial(peers.policy.see, seen))

    def _observe(self, inputs: Inputs) -> Observation:
        return self.rules.contract.observe(self._views.all(), inputs.state, self.rules.body.state)
