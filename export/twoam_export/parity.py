"""The parity gate: how far a bundle's graphs are from the PyTorch model, stage by stage and at the gripper.

The cosine of two chunks stays near 1 even when a graph is wrong, so it compares tensors, millimetres and degrees.
"""

import gc
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from twoam.bundle import Precision
from twoam.codec import Codec
from twoam.config import Settings
from twoam.embodiment import vectors
from twoam.graphs import Graph, Program
from twoam.messages import Array
from twoam.spec import Spec
from twoam_export.reference import Case

Runner = Callable[[dict[str, Array]], Sequence[Array]]
"""Runs one graph on its inputs, by name."""
Tensors = dict[str, Array]


class Tolerance(NamedTuple):
    stage: float
    """Of each tensor's tokens, the mean error relative to their size."""
    normalised: float
    """The worst action value, in the model's own units. It binds only where actions have no physical ones."""
    position_mm: float = 5.0
    rotation_deg: float = 2.0
    joint_deg: float = 0.5
    """Over half a metre of arm, that is about as far as `position_mm`."""
    flip_share: float = 0.01
    """A gripper that closes one step sooner, once in a hundred steps, is the same grasp."""
    steering: float = 0.25
    """The error in how a moved point moves the chunk, relative to that movement."""


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(1e-3, 1e-3, position_mm=0.1, rotation_deg=0.05, joint_deg=0.01, flip_share=0, steering=0.01),
    "bf16": Tolerance(0.06, 0.1),
    "int8": Tolerance(0.2, 0.15),
    "fp8": Tolerance(0.25, 0.15),
    "nvfp4": Tolerance(0.5, 0.15),
    "int4": Tolerance(0.5, 0.15),
}
_MEASURES = {
    "position_mm": "position error in mm",
    "rotation_deg": "rotation error in degrees",
    "joint_deg": "joint error in degrees",
}
_LEAST_STEER = 0.1
"""A normalised RMS movement below which a point has not steered the reference either."""


class Report(Settings, frozen=True, kw_only=True):
    precision: Precision
    samples: int
    source: str
    """Where the samples came from."""
    stages: dict[str, float]
    normalised: float
    position_mm: float | None
    rotation_deg: float | None
    joint_deg: float | None = None
    gripper_flips: int | None
    steering: float | None
    kept_wide: tuple[str, ...] = ()
    failures: tuple[str, ...] = ()

    def summary(self) -> str:
        worst = max(self.stages, key=self.stages.__getitem__)
        measures = {
            "{:.3f} mm": self.position_mm,
            "{:.3f}°": self.rotation_deg,
            "{:.3f}° in a joint": self.joint_deg,
            "{} gripper flips": self.gripper_flips,
        }
        parts = [text.format(value) for text, value in measures.items() if value is not None]
        parts = parts or [f"normalised actions {self.normalised:.2g}"]
        parts += [f"steering {self.steering:.2%}"] if self.steering is not None else []
        parts += [f"worst stage {self.stages[worst]:.2%} ({worst})"]
        parts += [f"{len(self.kept_wide)} sensitive layers kept wide"] if self.kept_wide else []
        return f"{self.precision} against PyTorch, worst of {self.samples} samples ({self.source}): {', '.join(parts)}"


def run_graphs(program: Program, cases: Sequence[Case], open_graph: Callable[[Graph], Runner]) -> list[Tensors]:
    """Each case's buffers after a whole pass. Only one graph's weights are in memory at a time."""
    results = [program.allocate() | {name: array.copy() for name, array in case.inputs.items()} for case in cases]
    for graph in program.graphs:
        run = open_graph(graph)
        for case, buffers in zip(cases, results, strict=True):
            work = program.prompt_pass(case.length)
            outputs = run(work.windows(graph.inputs, buffers))
            for window, output in zip(work.windows(graph.outputs, buffers).values(), outputs, strict=True):
                window[:] = output
        del run
        gc.collect()  # The evaluator holds its gigabytes in reference cycles.
    return results


def compare(
    spec: Spec,
    precision: Precision,
    cases: Sequence[Case],
    expected: Sequence[Tensors],
    actual: Sequence[Tensors],
    source: str,
) -> Report:
    """Cases with one observation between them differ only in their points, and show whether hints still steer."""
    stages: dict[str, float] = {}
    for wanted, found in zip(expected, actual, strict=True):
        for name, tensor in wanted.items():
            pairs = {name: (tensor, found[name][: len(tensor)])}
            if name == "velocities":
                pairs = {f"velocity_{step}": pair for step, pair in enumerate(zip(tensor, found[name], strict=True))}
            for label, pair in pairs.items() if name != "actions" else ():
                stages[label] = max(stages.get(label, 0.0), relative_error(*pair))
    width = Codec(spec).action_width
    ours, theirs = (np.concatenate([found["actions"][..., :width] for found in side]) for side in (actual, expected))
    normalised = _worst(np.abs(ours - theirs))
    limit = TOLERANCES[precision]
    checks = [(f"{name} relative error", error, limit.stage) for name, error in stages.items()]

    worst, flips = {}, None
    if not spec.contract.drives_robots:
        checks.append(("normalised action error", normalised, limit.normalised))
    else:
        a, b = (_targets(spec, side, cases) for side in (ours, theirs))
        errors = vectors.errors(a, b, vectors.standard(spec.contract.action))
        worst = {name: _worst(errors[name]) for name in _MEASURES if name in errors}
        checks += [(_MEASURES[name], error, getattr(limit, name)) for name, error in worst.items()]
        if (flipped := errors.get("gripper_flips")) is not None:
            flips = int(flipped.sum())
            checks.append(("gripper flips", flips, math.ceil(limit.flip_share * flipped.size)))

    steering = None
    if moved := [i for i in range(1, len(cases)) if cases[i].sample.observation is cases[i - 1].sample.observation]:
        ours_moved, theirs_moved = (side[moved] - side[[index - 1 for index in moved]] for side in (ours, theirs))
        steering = _worst(_rms(ours_moved - theirs_moved) / max(_rms(theirs_moved), _LEAST_STEER))
        checks.append(("steering error", steering, limit.steering))

    # Random weights have no meaning for rounding to destroy, so there only a broken quantised graph fails.
    binding = spec.contract.weights != "random" or precision in ("fp32", "bf16")
    failures = [
        f"{name} is {value:.3g}, and {allowed:.3g} is allowed"
        for name, value, allowed in checks
        if math.isinf(value) or (binding and value > allowed)
    ]
    return Report(
        precision=precision,
        samples=len(cases),
        source=source,
        stages=stages,
        normalised=normalised,
        position_mm=worst.get("position_mm"),
        rotation_deg=worst.get("rotation_deg"),
        joint_deg=worst.get("joint_deg"),
        gripper_flips=flips,
        steering=steering,
        failures=tuple(failures),
    )


def relative_error(expected: Array, actual: Array) -> float:
    """The mean over tokens, so that one huge token cannot hide the error of the rest."""
    sizes = np.linalg.norm(expected, axis=-1)
    errors = np.linalg.norm(actual.astype(np.float32) - expected, axis=-1)
    return _worst((errors / np.where(sizes > 0, sizes, 1)).mean())


def _worst(values: Array) -> float:
    """NaN counts as infinite, as it would pass every comparison."""
    return float(np.nan_to_num(values, nan=np.inf, posinf=np.inf).max())


def _rms(values: Array) -> Array:
    return np.sqrt(np.mean(np.square(values)))


def _targets(spec: Spec, normalised: Array, cases: Sequence[Case]) -> Array:
    """Each case's chunk as a robot's targets. Deltas are as far apart wherever they start, so they start at home."""
    contract, codec, targets = spec.contract, Codec(spec), []
    home = vectors.at_home(vectors.standard(contract.action))
    for chunk, case in zip(normalised, cases, strict=True):
        state = case.sample.observation.state.astype(float)
        targets.append(vectors.targets(codec.decode_actions(chunk, state), contract.action, home, 1 / contract.rate_hz))
    return np.stack(targets)
