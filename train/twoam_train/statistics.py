"""How states and actions are normalised."""

from typing import NamedTuple

import numpy as np

from twoam.codec import action_features, state_features
from twoam.embodiment import Embodiment, Gripper, Joints, Numbers, Parts, Pose
from twoam.errors import InputError
from twoam.messages import Array
from twoam.spec import Stats

Floors = dict[type, list[float]]
# Scaling a dimension that barely varies up to unit size would only magnify sensor noise.
MIN_STATE_SCALE: Floors = {Pose: [0.01] * 3 + [0.1] * 6, Joints: [0.02], Gripper: [0.1], Numbers: [0.01]}
MIN_ACTION_SCALE: Floors = {Pose: [0.002] * 3 + [0.02] * 3, Joints: [0.005], Gripper: [0.1]}
MAX_MISFIT = 4.0


class Statistics(NamedTuple):
    state: Stats
    actions: Stats


def measure(state: Array, actions: Array, policy: Embodiment) -> Statistics:
    """From states [N, width] and the absolute actions [N, horizon, width] that follow them."""
    if not (np.isfinite(state).all() and np.isfinite(actions).all()):
        raise InputError("the data source gave a state or an action that is NaN or infinite")
    state, actions = state.astype(np.float64), actions.astype(np.float64)
    steps = np.concatenate(list(action_features(actions, state, policy)))
    return Statistics(
        _standardise(state_features(state, policy.state), least_scales(policy.state)),
        _standardise(steps, _floors(MIN_ACTION_SCALE, policy.action)),
    )


def inherit(old: Stats | None, measured: Stats) -> Stats:
    """Keep the scaling that a model has learnt, except in dimensions where the new data lies far outside it."""
    if old is None:
        return measured
    fits = np.hypot(np.subtract(measured.offset, old.offset), measured.scale) <= MAX_MISFIT * np.array(old.scale)
    offset, scale = np.where(fits, [old.offset, old.scale], [measured.offset, measured.scale]).tolist()
    return Stats(tuple(offset), tuple(scale))


def least_scales(parts: Parts) -> Array:
    """For each number of an absolute vector in the forms of `codec.continuous`."""
    return _floors(MIN_STATE_SCALE, parts)


def _floors(by_kind: Floors, parts: Parts) -> Array:
    repeats = (part.count if isinstance(part, Joints | Numbers) else 1 for part in parts)
    return np.concatenate([by_kind[type(part)] * count for part, count in zip(parts, repeats, strict=True)])


def _standardise(values: Array, min_scale: Array) -> Stats:
    return Stats(tuple(values.mean(axis=0).tolist()), tuple(np.maximum(values.std(axis=0), min_scale).tolist()))
