"""A recording through the control step again, and optionally through another policy."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from twoam.embodiment import Parts, vectors
from twoam.errors import InputError
from twoam.messages import Array, Chunk
from twoam.spec import Contract
from twoam_runtime import control
from twoam_runtime.control import Inputs, Outputs, Rules
from twoam_runtime.control.guard import Guard
from twoam_runtime.policy import Policy
from twoam_runtime.recording.format import Entry
from twoam_runtime.recording.reader import with_predictions

_LEVER_MM = 1000.0
"""A joint's difference counts as the arc that it makes of this length, which is more than an arm reaches."""


@dataclass
class Difference:
    """Between two series of absolute actions."""

    actions: int = 0
    max_mm: float = 0.0
    total_mm: float = 0.0
    max_deg: float = 0.0
    gripper_flips: int = 0
    max_abs: float = 0.0
    """Of any one number."""

    def add(self, recorded: Array, replayed: Array, parts: Parts) -> None:
        a, b = np.atleast_2d(recorded).astype(float), np.atleast_2d(replayed).astype(float)
        errors = defaultdict(lambda: np.zeros(len(a)), vectors.errors(a, b, parts))
        distances_mm = np.concatenate([errors["position_mm"], _LEVER_MM * np.radians(errors["joint_deg"])])
        self.actions += len(a)
        self.total_mm += float(distances_mm.reshape(-1, len(a)).max(axis=0).sum())
        self.max_mm = max(self.max_mm, float(distances_mm.max()))
        self.max_deg = max(self.max_deg, float(errors["rotation_deg"].max()), float(errors["joint_deg"].max()))
        self.gripper_flips += int(errors["gripper_flips"].sum())
        self.max_abs = max(self.max_abs, float(np.abs(a - b).max()))

    def __str__(self) -> str:
        return (
            f"{self.actions} actions differ by {self.max_mm:.3f} mm at most "
            f"({self.total_mm / max(self.actions, 1):.3f} mm on average) and {self.max_deg:.3f}°, "
            f"with {self.gripper_flips} gripper flips"
        )


@dataclass
class Comparison:
    targets: Difference = field(default_factory=Difference)
    """What reached the robot, after the schedule and the guard."""
    chunks: Difference = field(default_factory=Difference)
    """What the policy gave. Empty without a policy to compare."""
    other_decisions: int = 0
    """Steps on which the mode, the command or a request came out differently."""
    skipped_chunks: int = 0
    """Chunks that could not be computed again: their views were dropped, or they were faulty."""
    faulty_chunks: int = 0
    """Chunks of the other policy that the guard refuses."""

    def is_within(self, tolerance_mm: float) -> bool:
        close = all(d.max_mm <= tolerance_mm and not d.gripper_flips for d in (self.targets, self.chunks))
        return close and not self.other_decisions and not self.faulty_chunks


def replay(entries: Iterable[Entry], rules: Rules, policy: Policy | None = None) -> Comparison:
    """The recorded states stand in for the robot's, so this shows what would be commanded, not where it would lead."""
    if policy is not None:
        _check_comparable(rules.contract, policy.contract)
    state, result = control.start(rules), Comparison()
    guard = Guard(rules.body, rules.limits, rules.period_s)
    for entry, asked in with_predictions(iter(entries), rules):
        inputs, recorded = entry.record.inputs, entry.record.outputs
        if policy is not None and inputs.chunk is not None:
            if asked is None or guard.chunk_fault(inputs.chunk.actions, rules.contract):
                result.skipped_chunks += 1
            else:
                chunk = policy.predict(asked.observation, asked.command, asked.chunk.noise, asked.pinned)
                inputs = replace(inputs, chunk=chunk)
                if guard.chunk_fault(chunk.actions, rules.contract):
                    result.faulty_chunks += 1
                else:
                    before, after = (_targets(each, inputs, rules) for each in (asked.chunk, chunk))
                    result.chunks.add(before, after, vectors.standard(rules.contract.action))
        state, outputs = control.step(rules, entry.step.state or state, inputs)
        result.other_decisions += _decisions(outputs, rules) != _decisions(recorded, rules)
        if outputs.target is not None and recorded.target is not None and not recorded.paused:
            result.targets.add(recorded.target, outputs.target, rules.body.target)
    return result


def _decisions(outputs: Outputs, rules: Rules) -> tuple[object, ...]:
    asks = outputs.ask_agent, outputs.ask_policy is None
    trial = outputs.trial if rules.version > 1 else None  # Version 1 has its trials from the reader.
    return outputs.tick, outputs.mode, outputs.command, outputs.driver, trial, asks


def _targets(chunk: Chunk, inputs: Inputs, rules: Rules) -> Array:
    parts = rules.contract.action
    measured = vectors.convert(inputs.state, rules.body.state, vectors.standard(parts))
    return vectors.targets(chunk.actions, parts, measured, rules.period_s)


def _check_comparable(recorded: Contract, other: Contract) -> None:
    for name in ("state", "action", "mirrored", "horizon", "rate_hz", "frame"):
        if (ours := getattr(recorded, name)) != (theirs := getattr(other, name)):
            ours, theirs = (vectors.in_words(each) if isinstance(each, tuple) else each for each in (ours, theirs))
            raise InputError(f"the recording's {name} is {ours} and this policy's is {theirs}, so they do not compare")
