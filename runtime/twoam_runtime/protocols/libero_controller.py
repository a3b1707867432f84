"""Absolute poses as the inputs of LIBERO's controller, which count from the pose on their own step."""

import math

import numpy as np

from twoam.libero import DELTA, LIBERO, STIFFNESS
from twoam.messages import Array

_STEP = DELTA.change(np.ones(6))


def inputs_for(targets: Array, start: Array) -> Array:
    """[steps, 6] for a client that plays them one after another from the pose `start`.

    Only that pose is known. The later ones are predicted from the controller's response, starting at rest.
    """
    hand, speed = start.astype(float), np.zeros(6)
    inputs = np.empty((len(targets), 6))
    for step, target in enumerate(targets):
        wanted = (DELTA.difference(hand, target) / _STEP).reshape(2, 3)
        # Scaled as a whole, since clipping each axis would bend the path.
        inputs[step] = (wanted / np.abs(wanted).max(axis=1, keepdims=True).clip(min=1)).ravel()
        hand, speed = _respond(hand, speed, inputs[step])
    return inputs


def poses_after(inputs: Array, start: Array) -> list[Array]:
    """Where each of the inputs [steps, 6] is predicted to leave a hand that starts at rest."""
    poses, speed = [start.astype(float)], np.zeros(6)
    for step in inputs:
        hand, speed = _respond(poses[-1], speed, step)
        poses.append(hand)
    return poses[1:]


def _respond(hand: Array, speed: Array, inputs: Array) -> tuple[Array, Array]:
    """One period of x'' = k (goal − x) − 2 √k x', solved exactly. Speeds are in units a period."""
    rate, lead = math.sqrt(STIFFNESS) / LIBERO.rate_hz, DELTA.change(inputs)
    decay = math.exp(-rate)
    change = (1 - decay * (1 + rate)) * lead + decay * speed
    return DELTA.advance(hand, change), decay * (rate**2 * lead + (1 - rate) * speed)
