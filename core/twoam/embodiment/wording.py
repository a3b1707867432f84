"""How a policy that reads only text was taught to read points."""

from typing import Annotated

from msgspec import Meta

from twoam.config import Settings
from twoam.errors import InputError
from twoam.messages import POINT_RANGE, Command

Phrase = Annotated[str, Meta(pattern=r"(?s)(?=.*\{x\})(?=.*\{y\})", max_length=200)]


class Wording(Settings, frozen=True, kw_only=True, omit_defaults=True):
    """Each hint's phrase, such as `Grasp it at ({x}, {y}).`, follows the subtask. One with none is left out."""

    grasp: Phrase | None = None
    place: Phrase | None = None
    move: Phrase | None = None
    separator: Annotated[str, Meta(max_length=32)] = " "
    point_range: Annotated[int, Meta(ge=1, le=4096)] = POINT_RANGE
    """What the right and bottom edges of the image are called."""

    @property
    def has_hints(self) -> bool:
        return bool(self.grasp or self.place or self.move)

    def text(self, command: Command) -> str:
        phrases = [] if command.subtask is None else [command.subtask]
        for name, point in command.points.items():
            if phrase := getattr(self, name):
                x, y = (str(round(value * self.point_range / POINT_RANGE)) for value in point)
                phrases.append(phrase.replace("{x}", x).replace("{y}", y))
        if not phrases:
            raise InputError("this command has only points, and the policy's `hints` give no wording for them")
        return self.separator.join(phrases)
