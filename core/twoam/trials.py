"""A trial is one attempt at one task, by a policy or by the operator, with the operator's verdict on it."""

from typing import Literal

from twoam.messages import Message, check_text

Outcome = Literal["success", "failure", "discarded", "unmarked"]
Driver = Literal["policy", "teaching", "guiding", "correction"]
"""Who moves the arm. With no policy the operator teaches by a device or guides by hand, and with one corrects it."""


class Trial(Message, frozen=True):
    number: int
    """From 1 in each run."""
    instruction: str
    running: bool = True
    outcome: Outcome = "unmarked"
    note: str = ""


class Mark(Message, frozen=True, tag="mark"):
    """Ends the running trial, or changes the verdict on the last one. A field that is None stays as it is."""

    outcome: Literal["success", "failure", "discarded"] | None = None
    note: str | None = None
    number: int | None = None
    """The trial that the operator was looking at. A mark that arrives after the next has begun is refused."""

    def __post_init__(self) -> None:
        check_text("the note", self.note or "")


class NextTask(Message, frozen=True, tag="task"):
    """The instruction of every trial that begins from now on."""

    instruction: str

    def __post_init__(self) -> None:
        check_text("the task", self.instruction)
