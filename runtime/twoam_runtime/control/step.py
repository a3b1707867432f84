"""One tick: `step(rules, state, inputs)` gives the next state and the outputs. It reads no clock and does no I/O."""

import copy
import math

import msgspec
from msgspec.structs import replace

from twoam.messages import Array, Command
from twoam.operator import Button, Mode, Override
from twoam.trials import Driver, Mark, NextTask, Trial
from twoam_runtime.control import guard
from twoam_runtime.control.rules import Rules
from twoam_runtime.control.schedule import Schedule
from twoam_runtime.control.signals import ChunkRequest, Event, Inputs, Outputs, Peer, Routine
from twoam_runtime.control.steering import Steering, for_policy
from twoam_runtime.control.teleop import GRIP_S, IDLE, Teleop
from twoam_runtime.control.trials import Trials

RETRY_S: dict[Peer, float] = {"policy": 0.25, "agent": 1.0}
LOCKSTEP_ATTEMPTS = 5
"""A paused world would wait for a broken peer for ever, so this many failures in a row are a fault."""
PEER_NAMES: dict[Peer, str] = {"policy": "the policy", "agent": "the Agent"}


class Trouble(msgspec.Struct, frozen=True):
    """A peer's failures since its last answer."""

    text: str
    count: int
    time_s: float


class State(msgspec.Struct, kw_only=True):
    """All that the step remembers. `step` changes only its own copy, and every field is immutable."""

    episode: int = 1
    tick: int = 0
    time_s: float = 0.0
    held: bool
    held_for: str | None = None
    """The cause of a hold that the operator did not ask for."""
    fault: str | None = None
    reason: str = ""
    steering: Steering = Steering()
    schedule: Schedule = Schedule()
    motion: guard.Motion | None = None
    """None while the arm is stopped."""
    grips: tuple[float, ...] | None = None
    """The grippers' last targets. They outlive a stop: a hand that is closed on an object measures as half open."""
    intent: Override | str | None = None
    """What the last chunk was asked for, leaving out the Agent's points, which shift on every round."""
    troubles: dict[Peer, Trouble] = {}
    told_about_hints: bool = False
    trials: Trials = Trials()
    teleop: Teleop = Teleop()


def start(rules: Rules) -> State:
    return State(held=rules.start_held)


def step(rules: Rules, state: State, inputs: Inputs) -> tuple[State, Outputs]:
    tick = _Tick(rules, copy.copy(state), inputs)
    return tick.state, tick.run()


class _Tick:
    def __init__(self, rules: Rules, state: State, inputs: Inputs) -> None:
        self.rules, self.state, self.inputs = rules, state, inputs
        self.guard = guard.Guard(rules.body, rules.limits, rules.period_s)
        self.events: list[Event] = []
        self.routines: list[Routine] = []
        self.marked: list[Trial] = []
        self.closure: float | None = None
        """What the operator has just asked of the gripper."""

    @property
    def episode(self) -> str:
        return f"{self.rules.run_id}-{self.state.episode}"

    @property
    def busy(self) -> bool:
        return bool(self.routines) or self.inputs.robot_busy

    @property
    def stopped(self) -> bool:
        return self.state.held or self.state.fault is not None or self.busy or self.ended

    @property
    def manual(self) -> bool:
        return self.state.teleop.taken_over or not self.rules.has_policy

    @property
    def overruled(self) -> bool:
        return self.manual or self.inputs.override is not None

    @property
    def ended(self) -> bool:
        """The operator's own commands know no horizon."""
        is_operators = self.manual or isinstance(self.inputs.override, Command)
        return self.inputs.finished and self.rules.has_agent and not is_operators

    def paces(self, peer: Peer) -> bool:
        """Whether the world waits for this peer. An operator who overrules the Agent may do so because it hangs."""
        overruled = peer == "agent" and self.overruled and self.rules.version > 1
        return self.rules.pacing.lockstep and not overruled

    def run(self) -> Outputs:
        rules, state, inputs = self.rules, self.state, self.inputs
        if inputs.operator_lost is not None:  # The Agent was overruled for a reason, so it does not take over.
            self.hold(inputs.operator_lost)
        for press in inputs.buttons:
            if isinstance(press, NextTask):
                state.trials = replace(state.trials, next_instruction=press.instruction)
            elif isinstance(press, Mark):
                self.mark(press)
            elif press == "start":
                self.start_trial()
            elif press == "hand_back":
                self.hand_back()
            elif press in ("open", "close"):
                self.closure = float(press == "close")
            else:
                self.press(press)
        if lost := state.teleop.lost(inputs.jogs, rules):
            self.hold(lost)
        self.receive()
        if inputs.corrected_count is not None:
            state.steering = state.steering.corrected(inputs.corrected_count, state.tick)
            self.events.append(Event("operator", f"corrected the count to {inputs.corrected_count}"))
        if not self.busy:  # A routine is about to change what the robot reported.
            self.check_robot()
        if not self.stopped:
            state.trials = state.trials.begun(state.episode)
        stale = guard.stale_sensor(inputs, rules.contract, rules.limits)
        grip = self.hear_operator(may_move=not self.stopped and stale is None)

        if rules.version > 1:
            hand = None if self.stopped else rules.body.hand(inputs.state)
            state.steering = state.steering.watching(hand, state.tick, self.overruled)
        command = self.choose_command()
        obstacle = stale or inputs.outages.get("policy") or (command if isinstance(command, str) else None)
        too_old = state.schedule.remaining and inputs.now_s - state.schedule.observed_s > rules.limits.chunk_age_s
        if too_old:
            text = f"dropped a stale chunk: its observation is over {rules.limits.chunk_age_s:g} s old (chunk_age_s)"
            self.events.append(Event("notice", text))
            state.schedule = state.schedule.spent()
        if self.stopped or obstacle:
            state.schedule = state.schedule.cleared()

        ask_agent = not self.stopped and stale is None and self.ask_agent(obstacle is None)
        ask_policy = None if self.stopped or obstacle or isinstance(command, str) else self.ask_policy(command)
        paused = rules.pacing.lockstep and self.world_must_wait(obstacle is None)
        wanted, limited = (None, ()) if paused else self.move_by_hand(stale) if self.manual else self.move()
        if self.stopped:
            state.motion = None

        starved = not paused and wanted is None and state.schedule.actions is not None
        moving = wanted is not None or (rules.version == 1 and paused and obstacle is None)
        mode, reason = self.describe(obstacle, moving)
        is_news = not paused or inputs.outages or self.stopped or inputs.override == "wait"  # Unlike a usual pause.
        if reason != state.reason and is_news:
            state.reason = reason
            if mode in ("waiting", "done", "ended") and reason != IDLE:
                self.events.append(Event("hold", reason))
        outputs = Outputs(
            episode=self.episode,
            tick=state.tick,
            mode=mode,
            reason=reason,
            paused=paused,
            target=wanted if rules.guided else None if state.motion is None else state.motion.target,
            wanted=wanted,
            limited=limited,
            starved=starved,
            command=None if isinstance(command, str) else command,
            ask_policy=ask_policy,
            ask_agent=ask_agent,
            routines=tuple(self.routines),
            events=tuple(self.events),
            driver=None if wanted is None else self.driver(),
            manual=self.manual,
            grip=grip,
            trial=state.trials.last,
            marked=tuple(self.marked),
        )
        state.time_s = inputs.now_s
        state.tick += not paused
        return outputs

    def press(self, button: Button) -> None:
        state = self.state
        if state.fault is not None and button in ("resume", "home"):
            self.events.append(Event("notice", f"{button} is refused until the fault is cleared"))
            return
        if state.fault is None and button == "clear":
            self.events.append(Event("notice", "there is no fault to clear"))
            return
        self.events.append(Event("operator", button))
        state.held_for = None
        if button in ("clear", "reset"):
            state.fault, state.held, state.troubles = None, state.held or self.rules.start_held, {}
        else:
            state.held = button != "resume"
        if button == "resume":
            state.steering = state.steering.resumed()
            if state.trials.episode == state.episode and state.trials.running is None:
                self.events.append(Event("notice", "the trial has ended, so this is part of none. Start the next"))
        if button == "reset":
            self.next_episode()
        if button in ("clear", "reset", "home"):
            self.routines.append(button)

    def next_episode(self) -> None:
        state = self.state
        state.episode += 1
        state.steering, state.trials = state.steering.for_next_episode(), state.trials.ended()
        state.teleop = replace(state.teleop, taken_over=False)
        if self.rules.reset_opens_gripper:
            state.grips = None

    def start_trial(self) -> None:
        state = self.state
        if state.fault is not None:
            self.events.append(Event("notice", "start is refused until the fault is cleared"))
            return
        if (running := state.trials.running) is not None:
            self.events.append(Event("notice", f"mark or discard trial {running.number} before starting the next"))
            return
        state.teleop = replace(state.teleop, taken_over=False)
        if state.trials.episode == state.episode:
            self.next_episode()
            if not self.rules.guided:  # A Franka that is ready to be guided may refuse the recovery in a reset.
                self.routines.append("reset")
        state.trials, state.held, state.held_for, state.troubles = state.trials.begun(state.episode), False, None, {}
        trial = state.trials.last
        assert trial is not None
        self.events.append(Event("operator", f"started trial {trial.number}: {trial.instruction or 'no task'}"))

    def mark(self, mark: Mark) -> None:
        state, trials = self.state, self.state.trials.marked(mark)
        if state.trials.running is not None and mark.outcome is not None:  # Even if refused: they expect a stop.
            state.held, state.held_for = True, None if isinstance(trials, str) else "the trial has ended"
        if isinstance(trials, str):
            self.events.append(Event("notice", trials))
        elif trials.last is not None:
            state.trials = trials
            self.marked.append(trials.last)

    def hand_back(self) -> None:
        if not (self.rules.has_policy and self.state.teleop.taken_over):
            self.events.append(Event("notice", "the arm was not taken from a policy, so there is nothing to hand back"))
        elif self.state.teleop.device is not None or self.state.teleop.refusal is not None:
            self.events.append(Event("notice", "let go of the dead-man's control before handing back"))
        else:
            self.state.teleop = Teleop(rested=self.state.teleop.rested)
            self.events.append(Event("operator", "handed back"))

    def hear_operator(self, may_move: bool) -> float | None:
        """Their device and their gripper buttons. The result is a closure for the gripper alone."""
        rules, state, was_manual = self.rules, self.state, self.manual
        if not rules.guided:
            state.teleop = state.teleop.heard(self.inputs.jogs, self.inputs.now_s, may_move, rules)
        grip = None if self.closure is None else self.work_gripper(self.closure)
        if self.manual and not was_manual:
            self.events.append(Event("operator", "took over"))
        teleop = state.teleop
        brakes = teleop.driving and state.motion is not None and not state.motion.is_at_rest
        driving = may_move and (teleop.device is not None or teleop.grip_ticks > 0 or brakes)
        if driving or teleop.driving:
            state.teleop = replace(teleop, driving=driving, grip_ticks=teleop.grip_ticks * driving)
        return grip

    def work_gripper(self, closure: float) -> float | None:
        """Opening works in a hold and in a fault too: the fingers may be what has to let go."""
        rules, state, verb = self.rules, self.state, "close" if closure else "open"
        motion = None if self.stopped else state.motion
        if not self.guard.has_gripper:
            self.events.append(Event("notice", f"this run has no gripper to {verb}"))
        elif closure and state.fault is not None:
            self.events.append(Event("notice", "close is refused until the fault is cleared"))
        elif motion is None and not rules.grips_alone:
            self.events.append(Event("notice", f"this robot can {verb} its gripper only while the arm is armed"))
        else:
            self.events.append(Event("operator", verb))
            state.grips = (closure, *(state.grips or ())[1:])
            if motion is None:
                return closure
            state.motion = self.guard.gripping(motion, closure)
            # Left in charge, the policy would undo it on this very tick.
            state.teleop = replace(state.teleop, taken_over=True, grip_ticks=math.ceil(GRIP_S / rules.period_s))
        return None

    def hold(self, reason: str) -> None:
        self.state.held, self.state.held_for = True, reason
        self.events.append(Event("hold", reason))

    def latch(self, fault: str | None) -> None:
        if fault is not None and self.state.fault is None:
            self.state.fault = fault
            self.events.append(Event("fault", fault))

    def receive(self) -> None:
        rules, state, inputs = self.rules, self.state, self.inputs
        if inputs.decision is not None:
            state.steering, dropped = state.steering.receive(inputs.decision, self.episode, inputs.now_s)
            if dropped:
                self.fail("agent", dropped)
            else:
                self.forgive("agent")
        if inputs.chunk is not None:
            self.forgive("policy")
            if fault := self.guard.chunk_fault(inputs.chunk.actions, rules.contract):
                self.latch(fault)
                state.schedule = state.schedule.cleared()
            state.schedule = state.schedule.splice(inputs.chunk.actions, inputs.now_s, rules)
        for peer, failure in inputs.failures.items():
            text = f"{PEER_NAMES[peer]} failed: {failure.text}"
            if peer == "policy" and failure.kind == "broken":
                self.latch(text)  # An engine that gave NaN once is not trusted to carry on by itself.
            self.fail(peer, text)
        silent = "agent" in inputs.failures and inputs.failures["agent"].kind == "unreachable"
        if (silent or "agent" in inputs.outages) and not state.steering.done:
            state.steering = state.steering.forgotten()  # Nobody is watching what its last command does.

    def fail(self, peer: Peer, text: str) -> None:
        state, last = self.state, self.state.troubles.get(peer)
        if peer == "policy":
            state.schedule = replace(state.schedule.cleared(), pending=None)
        else:
            state.steering = replace(state.steering, pending=None)
        trouble = Trouble(text, 1 if last is None else last.count + 1, self.inputs.now_s)
        state.troubles = {**state.troubles, peer: trouble}
        if text not in (state.fault, last and last.text):
            self.events.append(Event("notice", text))
        if self.paces(peer) and trouble.count >= LOCKSTEP_ATTEMPTS:
            self.latch(text)

    def forgive(self, peer: Peer) -> None:
        self.state.troubles = {name: trouble for name, trouble in self.state.troubles.items() if name != peer}

    def check_robot(self) -> None:
        state, inputs, limits = self.state, self.inputs, self.rules.limits
        if state.motion is not None and (gap_s := inputs.now_s - state.time_s) > limits.tick_gap_s:
            self.latch(f"the control loop stalled for {gap_s:.2f} s")
        self.latch(self.guard.reading_fault(inputs))
        if self.stopped or self.rules.guided or not guard.is_fresh(inputs.state_s, inputs.now_s, limits.state_age_s):
            return
        if state.motion is None:
            state.motion = self.guard.at_rest(inputs.state, state.grips)
        self.latch(self.guard.position_fault(inputs.state, state.motion.target))

    def choose_command(self) -> Command | str:
        rules, state, inputs = self.rules, self.state, self.inputs
        if self.manual:
            return state.teleop.refusal or IDLE
        if inputs.override == "wait":
            return "the operator's pick and place has ended"
        given = inputs.override or state.steering.in_force(inputs.now_s, rules)
        if isinstance(given, str):
            trouble = None if state.steering.done else state.troubles.get("agent")
            return inputs.outages.get("agent") or (given if trouble is None else trouble.text)
        if given.points and rules.hints and not rules.contract.takes_hints and not state.told_about_hints:
            state.told_about_hints = True
            self.events.append(Event("notice", "this policy takes language only, so hints are dropped"))
        return for_policy(given, rules)

    def may_ask(self, peer: Peer) -> bool:
        trouble = self.state.troubles.get(peer)
        waited_s = math.inf if trouble is None or self.paces(peer) else self.inputs.now_s - trouble.time_s
        return peer not in self.inputs.outages and waited_s >= RETRY_S[peer]

    def ask_agent(self, has_work: bool) -> bool:
        state, now_s = self.state, self.inputs.now_s
        chunk_is_due = has_work and state.schedule.remaining == 0
        if not (self.may_ask("agent") and state.steering.is_due(now_s, chunk_is_due, self.rules)):
            return False
        state.steering = state.steering.ask(self.episode, state.tick, now_s)
        return True

    def ask_policy(self, command: Command) -> ChunkRequest | None:
        rules, state, inputs = self.rules, self.state, self.inputs
        intent = inputs.override or command.subtask
        if state.schedule.pending is not None or not self.may_ask("policy"):
            return None
        if rules.pacing.lockstep and state.steering.pending is not None and inputs.override is None:
            return None
        if intent == state.intent and not state.schedule.is_due(inputs.now_s, rules):
            return None
        state.intent = intent
        state.schedule, request = state.schedule.ask(command, inputs.now_s, rules)
        return request

    def world_must_wait(self, has_work: bool) -> bool:
        state = self.state
        if self.manual:
            return not state.teleop.driving
        asking = state.schedule.pending is not None or (state.steering.pending is not None and self.paces("agent"))
        idle = self.stopped or self.inputs.override == "wait" or any(map(self.paces, self.inputs.outages))
        return idle or asking or (has_work and state.schedule.remaining == 0)

    def move(self) -> tuple[Array | None, tuple[str, ...]]:
        rules, state = self.rules, self.state
        if self.stopped or state.motion is None:
            return None, ()
        wanted = state.schedule.wanted(rules.body.measured(self.inputs.state), state.motion.goal, rules)
        if wanted is None:
            state.motion = self.guard.brake(state.motion)
            return None, ()
        state.motion, limited, reached = self.guard.follow(state.motion, wanted, waits=rules.version > 1)
        state.schedule, state.grips = state.schedule.played(reached), self.guard.grips(state.motion)
        return wanted, limited

    def move_by_hand(self, stale: str | None) -> tuple[Array | None, tuple[str, ...]]:
        """The gripper stays as it was last told, so taking over never opens it."""
        rules, state, teleop = self.rules, self.state, self.state.teleop
        if rules.guided and not (self.stopped or stale):
            return self.guard.at_rest(self.inputs.state, state.grips).target, ()
        if self.stopped or state.motion is None:
            return None, ()
        state.teleop = replace(teleop, grip_ticks=max(teleop.grip_ticks - 1, 0))
        if not any(teleop.twist):
            state.motion = self.guard.brake(state.motion)
            return state.motion.target if teleop.driving else None, ()
        wanted = teleop.wanted(state.motion.target, rules.body.measured(self.inputs.state), rules)
        state.motion, limited, _ = self.guard.follow(state.motion, wanted, waits=False)
        return wanted, limited

    def driver(self) -> Driver:
        if self.rules.has_policy:
            return "correction" if self.manual else "policy"
        return "guiding" if self.rules.guided else "teaching"

    def describe(self, obstacle: str | None, moving: bool) -> tuple[Mode, str]:
        state = self.state
        if state.fault is not None:
            return "fault", state.fault
        if self.busy:
            return "held", "recovering, resetting or homing"
        if self.ended:
            return "ended", "the episode has reached its horizon"
        if state.held:
            return "held", state.held_for or "waiting for the operator to resume"
        if moving:
            return "moving", ""
        is_agent = self.paces("agent") and state.steering.pending is not None and state.schedule.pending is None
        trouble = state.troubles.get("agent" if is_agent else "policy")
        awaited = "the Agent's answer" if is_agent else "the policy's chunk"
        reason = obstacle or (f"waiting for {awaited}" if trouble is None else trouble.text)
        return "done" if state.steering.done and not self.overruled else "waiting", reason
