"""The conventions of LIBERO clients, which openpi, GR00T and vla-eval share.

Images are the mirror image of upright. A state is world xyz, a rotation vector and two finger positions. An action is
six inputs of the arm's controller, which count from the pose on their own step, and a gripper from −1 (open) to 1.
"""

import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from twoam import pose
from twoam.embodiment import POSE_AND_GRIPPER, vectors
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS, DELTA, LIBERO, STIFFNESS, state_from_libero
from twoam.messages import HINTS, POINT_RANGE, Array, Command, Observation, check_image, checked_floats
from twoam.pose import GRIPPER, QUAT, XYZ
from twoam.spec import Contract
from twoam_runtime.protocols import packing

RATE_HZ = 20.0
ACTION_DIM = 7
_STEP = DELTA.change(np.ones(6))


def check_fit(contract: Contract) -> None:
    if contract.state != POSE_AND_GRIPPER or contract.action not in (POSE_AND_GRIPPER, BINARY_DELTAS):
        raise InputError(
            "this bundle's actions are raw, so they cannot be given as LIBERO's. "
            "Export it with the --conventions that it was trained with"
        )
    if not math.isclose(contract.rate_hz, RATE_HZ):
        raise InputError(f"this policy acts at {contract.rate_hz:g} Hz, and LIBERO clients run at {RATE_HZ:g} Hz")


def read_observation(agent_view: Array, wrist_view: Array, state: Array) -> Observation:
    check_image("the agent view", agent_view)
    check_image("the wrist view", wrist_view)
    return Observation(agent_view[:, ::-1], wrist_view[:, ::-1], read_state(state))


def read_state(state: Array) -> Array:
    state = checked_floats("the state (xyz, rotation vector, two fingers)", state, (8,)).astype(float)
    return state_from_libero(state[:3], pose.from_rotvec(state[3:6]), state[6:])


def write_state(state: Array) -> Array:
    return vectors.convert(state, POSE_AND_GRIPPER, LIBERO.state)


def read_command(text: Any, hints: dict[Any, Any]) -> Command:
    """`hints` may hold grasp, place and move. The points are as given, in the image that the client sent."""
    points: dict[str, Any] = {name: packing.optional_array(hints, name) for name in HINTS}
    for name, point in points.items():
        points[name] = None if point is None else checked_floats(name, point, (2,)).tolist()
    return Command(text, **points)


def mirror(command: Command) -> Command:
    return replace(command, **{name: (POINT_RANGE - x, y) for name, (x, y) in command.points.items()})


def write_actions(actions: Array, state: Array, contract: Contract) -> Array:
    """A policy's actions as LIBERO's, for a client that plays them one after another from `state`.

    Only the first pose is known. The later ones are predicted from the controller's response, starting at rest.
    """
    if contract.action == BINARY_DELTAS:
        motion, closed = actions[:, :6], actions[:, 6] <= 0.5
    else:
        motion, closed = _controller_inputs(actions, state), actions[:, GRIPPER] > 0.5
    return np.column_stack([motion, np.where(closed, 1, -1)]).astype(np.float32)


def read_actions(actions: Array) -> Array:
    """LIBERO's actions as `libero_delta` ones, whose gripper is 1 when open."""
    return np.column_stack([actions[:, :6], actions[:, 6] < 0]).astype(np.float32)


def _controller_inputs(targets: Array, state: Array) -> Array:
    # One period of x'' = k (goal − x) − 2 √k x', solved exactly. Speeds are in units a period.
    rate = math.sqrt(STIFFNESS) / RATE_HZ
    decay = math.exp(-rate)
    position, quat, speed = state[XYZ].astype(float), state[QUAT].astype(float), np.zeros(6)
    inputs = np.empty((len(targets), 6))
    for step, target in enumerate(targets):
        wanted = (np.concatenate([target[XYZ] - position, pose.difference(quat, target[QUAT])]) / _STEP).reshape(2, 3)
        # Scaled as a whole, since clipping each axis would bend the path.
        inputs[step] = (wanted / np.abs(wanted).max(axis=1, keepdims=True).clip(min=1)).ravel()
        lead = inputs[step] * _STEP
        moved = (1 - decay * (1 + rate)) * lead + decay * speed
        speed = decay * (rate**2 * lead + (1 - rate) * speed)
        position, quat = position + moved[:3], pose.turn(quat, moved[3:])
    return inputs
