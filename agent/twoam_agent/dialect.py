"""How a VLM writes a point. A reply cannot tell, as most pairs of numbers are valid in all three dialects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from twoam.messages import POINT_RANGE, Point
from twoam_agent.errors import BadReply


def usual_dialect(model: str) -> str:
    """The one that a model was trained to point in. It keeps to that, whatever the prompt asks for."""
    if re.search(r"gemini", model, re.IGNORECASE):
        return "gemini"
    return "pixels" if re.search(r"qwen-?2[._]5-?vl", model, re.IGNORECASE) else "qwen"


@dataclass(frozen=True)
class Coordinates:
    dialect: str
    size: tuple[int, int]
    """Width and height of the picture that the VLM gets."""

    @property
    def limits(self) -> tuple[int, int]:
        return self.size if self.dialect == "pixels" else (POINT_RANGE, POINT_RANGE)

    @property
    def description(self) -> str:
        order = "[y, x]" if self.dialect == "gemini" else "[x, y]"
        scale = "in pixels of its {} x {}".format(*self.size) if self.dialect == "pixels" else "scaled to 0-1000"
        return f"{order} in the last picture, from its upper left corner, {scale}"

    def read(self, name: str, pair: Sequence[float]) -> Point:
        (x, y), (width, height) = pair[::-1] if self.dialect == "gemini" else pair, self.limits
        if not (0 <= x <= width and 0 <= y <= height):
            raise BadReply(f"{name} {list(pair)} is out of range: a point is {self.description}")
        if 0 < x < 1 and 0 < y < 1:  # Taken literally, this would send the arm to the corner.
            raise BadReply(f"{name} {list(pair)} is a fraction of the picture: a point is {self.description}")
        return round(x * POINT_RANGE / width, 1), round(y * POINT_RANGE / height, 1)

    def write(self, point: Point) -> list[int]:
        pair = [round(value * limit / POINT_RANGE) for value, limit in zip(point, self.limits, strict=True)]
        return pair[::-1] if self.dialect == "gemini" else pair
