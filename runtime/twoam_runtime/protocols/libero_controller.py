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
    # One period of x'' = k (goal − x) − 2 √k x', solved exactly. Speeds are in units a period.
    rate = math.sqrt(STIFFNESS) / LIBERO.rate_hz
    decay = math.exp(-rate)
    hand, speed = start.astype(float), np.zeros(6)
    inputs = np.empty((len(targets), 6))
    for step, target in enumerate(targets):
        wanted = (DELTA.difference(hand, target) / _STEP).reshape(2, 3)
        # Scaled as a whole, since clipping each axis would bend the path.
        inputs[step] = (wanted / np.abs(wanted).max(axis=1, keepdims=True).clip(min=1)).ravel()
        lead = inputs[step] * _STEP
        hand = DELTA.advance(hand, (1 - decay * (1 + rate)) * lead + decay * speed)
        speed = decay * (rate**2 * lead + (1 - rate) * speed)
    return inputs
