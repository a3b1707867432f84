"""Robot states and actions to the model's normalised numbers, and back. Training and serving share it."""

import numpy as np

from twoam.embodiment import POSE_AND_GRIPPER, Embodiment, Gripper, Part, Parts, Pose, vectors
from twoam.errors import InputError
from twoam.messages import Array
from twoam.spec import Spec, Stats

STATE_FEATURES = 10
ACTION_FEATURES = 7
"""For a pose and a gripper."""
_DEFAULT = Embodiment()


def continuous(parts: Parts) -> Parts:
    """The standard forms, but with two rows of each rotation matrix, which are continuous unlike a quaternion."""
    return tuple(Pose(arm=part.arm, rotation="6d_rows") if isinstance(part, Pose) else part.standard for part in parts)


def state_features(state: Array, parts: Parts = POSE_AND_GRIPPER) -> Array:
    return vectors.convert(state, parts, continuous(parts))


def action_features(actions: Array, state: Array, embodiment: Embodiment = _DEFAULT) -> Array:
    """Absolute actions [..., steps, width] as changes from `state` [..., width]. Grippers stay absolute."""
    pieces = []
    for part, span in vectors.spans(embodiment.action):
        values = part.decode(actions[..., span])
        pieces.append(
            values if isinstance(part, Gripper) else part.difference(_origin(part, state, embodiment), values)
        )
    return vectors.join(pieces)


def absolute_actions(features: Array, state: Array, embodiment: Embodiment = _DEFAULT) -> Array:
    """The inverse of `action_features`."""
    pieces = []
    for part in embodiment.action:
        values, features = np.split(features, [_feature_width(part)], axis=-1)
        is_gripper = isinstance(part, Gripper)
        pieces.append(
            part.encode(values.clip(0, 1) if is_gripper else part.advance(_origin(part, state, embodiment), values))
        )
    return vectors.join(pieces)


def _origin(part: Part, state: Array, embodiment: Embodiment) -> Array:
    return vectors.convert(state, embodiment.state, (part.standard,))[..., None, :]  # type: ignore[arg-type]


def _feature_width(part: Part) -> int:
    return 6 if isinstance(part, Pose) else part.standard.width


class Normalizer:
    def __init__(self, name: str, stats: Stats, width: int) -> None:
        if len(stats.offset) != width:
            raise InputError(f"the {name} statistics have {len(stats.offset)} dimensions, and {width} are needed")
        self._offset, self._scale = np.array(stats.offset), np.array(stats.scale)
        self._gain = np.divide(1, self._scale, out=np.zeros(width), where=self._scale > 0)

    def apply(self, values: Array) -> Array:
        return ((values - self._offset) * self._gain).astype(np.float32)

    def undo(self, normalised: Array) -> Array:
        return self._offset + self._scale * normalised


class Codec:
    """The conversions that one `Spec` describes, for one sample or a batch."""

    def __init__(self, spec: Spec) -> None:
        contract = self._contract = spec.contract
        self._offsets, self._clips = spec.features == "offsets", spec.clip_actions
        self.action_width, self.state_width = contract.action_dim, contract.state_dim
        if self._offsets:
            self.action_width = sum(map(_feature_width, contract.action))
            self.state_width = sum(9 if isinstance(part, Pose) else part.standard.width for part in contract.state)
        self._relative = list(spec.relative)
        self._actions = Normalizer("action", spec.action_stats, self.action_width)
        self._state = None if spec.state_stats is None else Normalizer("state", spec.state_stats, self.state_width)

    def encode_state(self, state: Array) -> Array | None:
        """None for a model that takes no state."""
        if self._state is None and not self._offsets:
            return None
        if flaw := vectors.flaw(state, self._contract.state):
            raise InputError(f"the state's {flaw}: {state}")
        if self._state is None:
            return None
        return self._state.apply(state_features(state, self._contract.state) if self._offsets else state)

    def encode_actions(self, actions: Array, state: Array) -> Array:
        actions = self._moved(actions, -state)
        return self._actions.apply(action_features(actions, state, self._contract) if self._offsets else actions)

    def decode_actions(self, normalised: Array, state: Array) -> Array:
        """Columns past the actions' are a model's padding."""
        normalised = normalised[..., : self.action_width]
        actions = self._moved(self._actions.undo(normalised.clip(-1, 1) if self._clips else normalised), state)
        return (absolute_actions(actions, state, self._contract) if self._offsets else actions).astype(np.float32)

    def _moved(self, actions: Array, state: Array) -> Array:
        if self._relative:
            actions = actions.astype(float)
            actions[..., self._relative] += state[..., None, self._relative]
        return actions
