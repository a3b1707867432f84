"""How much of a camera frame the VLM is shown, and how large."""

import math

from twoam.images import fitted
from twoam.messages import MAX_IMAGE_SIDE, POINT_RANGE, Array, Point

GROUNDING_TOKENS, TOKEN_PX = 1024, 32
"""Qwen3-VL's authors advise 1,024 to 2,048 image tokens for pointing."""


def grounding_side(image: Array) -> int:
    """The least longer side at which `image` has enough tokens, whatever its shape."""

    def tokens(side: int) -> int:
        return math.prod(round(length / TOKEN_PX) for length in fitted(image, side))

    sides = range(TOKEN_PX, MAX_IMAGE_SIDE, TOKEN_PX)
    return next((side for side in sides if tokens(side) >= GROUNDING_TOKENS), MAX_IMAGE_SIDE)


def close_up(image: Array, centre: Point | None, fraction: float) -> Array:
    """That fraction of each side around `centre`, moved to lie inside the image. With no centre, all of it."""
    if centre is None:
        return image
    spans = []
    for position, whole in zip(centre[::-1], image.shape[:2], strict=True):
        length = round(whole * fraction)
        start = min(max(round(position / POINT_RANGE * whole - length / 2), 0), whole - length)
        spans.append(slice(start, start + length))
    return image[tuple(spans)]
