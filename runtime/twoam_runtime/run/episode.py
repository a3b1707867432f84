"""One episode of a simulated world in this process, through the same loop as `twoam-run`."""

import uuid
from collections.abc import Callable, Sequence
from contextlib import closing

from twoam.errors import InputError, TwoamError
from twoam.steering import Agent
from twoam_runtime.clock import SimulatedClock
from twoam_runtime.control import Rules
from twoam_runtime.control.limits import Limits
from twoam_runtime.control.metrics import Metrics
from twoam_runtime.control.rules import Pacing
from twoam_runtime.control.step import LOCKSTEP_ATTEMPTS
from twoam_runtime.control.tick import Tick, Watcher
from twoam_runtime.policy import Policy
from twoam_runtime.robots import World, cameras_of
from twoam_runtime.robots.fit import fit
from twoam_runtime.run.aspect import check_cameras
from twoam_runtime.run.loop import Loop, Peers
from twoam_runtime.workers import InlineWorker, ThreadWorker

LOCKSTEP = Pacing(lockstep=True)


def episode_rules(
    world: World, policy: Policy, pacing: Pacing = LOCKSTEP, hints: bool = True, limits: Limits | None = None
) -> Rules:
    fit(world, policy.contract)
    check_cameras(policy.contract, cameras_of(world))
    return Rules(
        contract=policy.contract,
        limits=limits or world.info.limits.for_policy(policy.contract),
        body=world.info.body,
        pacing=pacing,
        run_id=uuid.uuid4().hex[:12],
        start_held=False,
        reset_opens_gripper=True,
        hints=hints,
    )


def run_episode(
    world: World,
    policy: Policy,
    agent: Agent,
    pacing: Pacing = LOCKSTEP,
    *,
    policy_delay_s: float | Callable[[], float] = 0.0,
    agent_delay_s: float | Callable[[], float] = 0.0,
    hints: bool = True,
    see_early: bool = True,
    limits: Limits | None = None,
    watchers: Sequence[Watcher] = (),
) -> Metrics:
    """Run `world` from where it is to its horizon, as fast as the machine allows.

    In real time (`Pacing()`), each answer takes the given delay of simulated time, and one tick at least, however
    long it took to compute. After a fault the arm stands still to the horizon, and the metrics names the fault. A peer
    that is broken or keeps failing raises `TwoamError`, because a score would then measure nothing.
    """
    if pacing.lockstep and (policy_delay_s or agent_delay_s):
        raise InputError("a delay changes nothing in lockstep, where the world waits. Run in real time")
    clock, metrics = SimulatedClock(), Metrics()

    def is_over(tick: Tick) -> bool:
        metrics.add(tick.record)
        for trouble in tick.after.troubles.values():
            if trouble.count >= LOCKSTEP_ATTEMPTS or trouble.text == tick.after.fault:
                raise TwoamError(trouble.text)
        return world.finished or tick.after.fault is not None

    with closing(ThreadWorker("agent")) as thread:
        agent_worker = thread if pacing.lockstep and see_early else InlineWorker(clock, agent_delay_s)
        peers = Peers(policy, InlineWorker(clock, policy_delay_s), agent, agent_worker, see_early=see_early)
        rules = episode_rules(world, policy, pacing, hints, limits)
        Loop(rules, world, cameras_of(world), peers, clock, world.instruction, watchers=watchers).run(is_over)
    while not world.finished:
        world.advance()
    return metrics
