"""One scored episode through the real control loop, and the folder in which an evaluation keeps its results."""

import functools
import hashlib
import shutil
import time
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from twoam import plugins
from twoam.config import Settings
from twoam.errors import InputError, TwoamError
from twoam.files import atomic
from twoam.messages import Array, Chunk, Command, Observation
from twoam.steering import Agent
from twoam.video import VideoWriter, draw_views
from twoam_runtime import Policy
from twoam_runtime.control.rules import Pacing
from twoam_runtime.control.tick import Tick
from twoam_runtime.run.episode import run_episode
from twoam_runtime.run.processes import LOCKSTEP_TIMEOUT_S
from twoam_sim.physics import RATE_HZ, Simulation
from twoam_sim.render import CAMERAS, render
from twoam_sim.robot import LiberoOptions, LiberoWorld
from twoam_sim.scoring import Score
from twoam_sim.tasks import TASKS

FORMAT = 1
VIDEO_EVERY, VIDEO_SIDE = 2, 256
_INSTANT_AGENTS = ("scripted", "local", "instruction")
"""A policy gains nothing by starting on the views while these think."""

T = TypeVar("T")


class Conditions(Settings, frozen=True, kw_only=True):
    """All that decides an episode's result. Results are pooled only where these are equal."""

    format: int = FORMAT
    bundle_hash: str
    agent: str = "scripted"
    agent_options: dict[str, Any] = msgspec.field(default_factory=dict)
    hints: bool = True
    world: LiberoOptions = LiberoOptions(stock_look=False)
    pacing: Pacing = Pacing(lockstep=True)
    policy_delay_ms: float = 0.0
    agent_delay_ms: float = 0.0
    # An unset field is not written, so it changes neither a stored folder's conditions nor its default name.
    server: str | UnsetType = UNSET
    """The address and metadata of an openpi server, which has no bundle hash."""
    declaration: dict[str, Any] | UnsetType = UNSET
    """`[policy.openpi]`, with the contents of its embodiment."""
    agent_files: dict[str, str] | UnsetType = UNSET
    """The SHA-256 of the Agent's plan and eyes."""


class PolicySource(Settings, frozen=True, kw_only=True):
    bundle: str | None = None
    address: str | None = None
    keys: str | None = None
    threads: int | None = None
    engine: str = "auto"
    timeout_s: float = LOCKSTEP_TIMEOUT_S
    declaration: bytes | None = None
    """As JSON, since a source is the key of a cache."""

    def open(self) -> Policy:
        if self.address is None:
            return Policy.load(str(self.bundle), self.engine, self.threads)
        declared = {} if self.declaration is None else {"declaration": msgspec.json.decode(self.declaration)}
        return Policy.connect(self.address, keys=self.keys, timeout_s=self.timeout_s, **declared)


class Outcome(Settings, frozen=True, kw_only=True):
    task: int
    episode: int
    score: Score
    done_step: int | None
    """When the Agent said done."""
    starved_ticks: int = 0
    fault: str | None = None
    knocked: bool = False
    """With `disturb`, whether the episode came as far as its knock."""
    question: str | None = None
    """What the Agent was left asking of an operator."""

    @property
    def name(self) -> str:
        return episode_name(self.task, self.episode)


Footage = list[tuple[Array, Command | None, int]]
"""Enough to draw an episode later: now and then, the simulator's state, the command and the subgoals credited."""


def episode_name(task: int, episode: int) -> str:
    return f"t{task}-{episode:03}"


class SeededPolicy(Policy):
    """Draws the flow's noise from `rng`, so that an episode does not depend on what its process ran before."""

    def __init__(self, policy: Policy, rng: np.random.Generator) -> None:
        self._policy, self._rng = policy, rng
        self.contract, self.description, self.bundle_hash = policy.contract, policy.description, policy.bundle_hash

    def predict(
        self, observation: Observation, command: Command | str, noise: Array | None = None, pinned: Array | None = None
    ) -> Chunk:
        if (width := self.contract.noise_width) is not None:
            noise = self._rng.standard_normal((self.contract.horizon, width), dtype=np.float32)
        return self._policy.predict(observation, command, noise, pinned)

    def see(self, observation: Observation) -> None:
        self._policy.see(observation)

    def close(self) -> None:
        """The policy serves further episodes."""


def play(
    conditions: Conditions, policy: Policy, task: int, episode: int, agent: Agent | None = None
) -> tuple[Outcome, Footage]:
    """Run one episode to its horizon. Without an `agent`, the one that `conditions` names is opened."""
    options = msgspec.structs.replace(conditions.world, task=task, episode=episode)
    footage: Footage = []
    done_steps: list[int] = []
    question: str | None = None
    with closing(LiberoWorld(options, time.monotonic)) as world:
        scripted = conditions.agent == "scripted"  # No other Agent is told where the truth is.
        agent_options = conditions.agent_options | (world.agent_options if scripted else {})

        def watch(tick: Tick) -> None:
            nonlocal question
            outputs, question = tick.record.outputs, tick.after.steering.question
            if outputs.mode == "done":
                done_steps.append(world.steps)
            if not outputs.paused and world.steps % VIDEO_EVERY == 0:
                footage.append((world.simulation.flat_state, outputs.command, world.score.credited))

        metrics = run_episode(
            world,
            SeededPolicy(policy, np.random.default_rng([options.seed, task, episode, 1])),
            agent or plugins.find("agent", conditions.agent)(agent_options),
            conditions.pacing,
            policy_delay_s=conditions.policy_delay_ms / 1000,
            agent_delay_s=conditions.agent_delay_ms / 1000,
            hints=conditions.hints,
            see_early=conditions.agent not in _INSTANT_AGENTS,
            watchers=[watch],
        )
    outcome = Outcome(
        task=task,
        episode=episode,
        score=world.score,
        done_step=next(iter(done_steps), None),
        starved_ticks=metrics.starved,
        fault=next(iter(metrics.faults), None),
        knocked=world.knocked,
        question=question,
    )
    return outcome, footage


open_once = functools.cache(PolicySource.open)


def play_in_worker(conditions: Conditions, source: PolicySource, which: tuple[int, int]) -> tuple[Outcome, Footage]:
    policy = open_once(source)
    if policy.bundle_hash != conditions.bundle_hash or conditions.server not in (UNSET, policy.description):
        raise TwoamError("the policy has changed since this evaluation began. Put the first one back, or start again")
    outcome, footage = play(conditions, policy, *which)
    return outcome, [] if outcome.score.strict else footage


def write_video(path: Path, outcome: Outcome, footage: Footage) -> None:
    simulation = Simulation(TASKS[outcome.task].scene)
    with atomic(path) as draft, closing(VideoWriter(draft, RATE_HZ / VIDEO_EVERY)) as video:
        for index, (flat_state, command, credited) in enumerate(footage):
            simulation.restore(flat_state)
            views = [render(simulation, camera, VIDEO_SIDE) for camera in CAMERAS]
            caption = f"step {index * VIDEO_EVERY}, {credited} of {outcome.score.subgoals} subgoals"
            video.write(draw_views(views, command, caption))


class Results:
    """A folder with one small file for each episode, so that runs resume and shards merge by copying."""

    def __init__(self, conditions: Conditions, wanted: list[tuple[int, int]], folder: Path | None) -> None:
        """`wanted` is each task and episode, over all shards."""
        self._wanted = wanted
        self.folder = folder or _default_folder(conditions, wanted)
        if folder is None and conditions.server is not UNSET:
            # The server may hold other weights by now, and nothing would show it. So only --out resumes.
            self.folder = self.folder.with_name(f"{self.folder.name}-{uuid.uuid4().hex[:6]}")
        self.report = self.folder / "report.json"
        """Written only when every episode is in."""
        if folder is None and self.report.exists():
            shutil.rmtree(self.folder)  # Asked again, a finished evaluation is measured again.
        path = self.folder / "conditions.json"
        if not path.exists():
            write_json(path, conditions)
        elif (stored := _read(path, Conditions)) != conditions:
            changed = [key for key in stored.__struct_fields__ if getattr(stored, key) != getattr(conditions, key)]
            raise InputError(f"{self.folder} has results with another {' and '.join(changed)}. Choose another --out")

    def known(self) -> dict[tuple[int, int], Outcome]:
        paths = {which: self.folder / f"{episode_name(*which)}.json" for which in self._wanted}
        return {which: _read(path, Outcome) for which, path in paths.items() if path.exists()}

    def add(self, outcome: Outcome, footage: Footage, videos_a_task: int) -> None:
        if footage and len(list(self.folder.glob(f"t{outcome.task}-*.mp4"))) < videos_a_task:
            write_video(self.folder / f"{outcome.name}.mp4", outcome, footage)
        write_json(self.folder / f"{outcome.name}.json", outcome)


def was_begun(conditions: Conditions, wanted: list[tuple[int, int]], folder: Path | None) -> bool:
    """Whether `Results` would resume with these."""
    place = folder or _default_folder(conditions, wanted)
    path, starts_again = place / "conditions.json", folder is None and (place / "report.json").exists()
    return path.exists() and not starts_again and _read(path, Conditions) == conditions


def _default_folder(conditions: Conditions, wanted: list[tuple[int, int]]) -> Path:
    digest = hashlib.sha256(msgspec.json.encode([conditions, wanted], order="sorted")).hexdigest()[:10]
    return Path("runs", f"eval-{digest}")


def write_json(path: Path, value: object) -> None:
    with atomic(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def _read(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it and run again") from None
