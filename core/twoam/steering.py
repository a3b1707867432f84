"""The Agent's link: the runtime sends a view, and the Agent answers with a decision."""

from typing import Annotated, Protocol

from msgspec import Meta

from twoam.errors import InputError
from twoam.messages import Array, Command, Message, check_image, check_text, checked_state

MAX_TTL_S = 60.0
SLACK_S = 5.0
"""How late an Agent's next answer may be before a command with no `ttl_s` expires."""
MAX_REPETITIONS = 1000

Repetitions = Annotated[int, Meta(ge=0, le=MAX_REPETITIONS)]


class Count(Message, frozen=True):
    """How many repetitions of the task are done, and how many it asks for."""

    done: Repetitions
    total: Repetitions


class Correction(Message, frozen=True):
    """The operator's word on how many repetitions were done at a frame."""

    done: Repetitions
    frame: int


class AgentView(Message, frozen=True, tag=True):
    """All that an Agent may know. Depth, masks, object poses and rewards have no field here, by design."""

    episode: str
    frame: int
    """The control tick on which the image was read."""
    instruction: str
    image: Array
    """The agent view: the policy's crop, at any resolution."""
    state: Array
    """The first arm's xyz, xyzw and gripper, whatever the policy takes."""
    correction: Correction | None = None
    """It comes with every view until one of them is answered, and is to be taken once."""
    rise_m: float = 0.0
    """How far the hand has risen with its fingers closed, over every tick. The views alone would miss some of it."""
    answered: int | None = None
    """The frame of the last decision whose question the operator has answered, by resuming."""

    def __post_init__(self) -> None:
        check_text("instruction", self.instruction)
        check_image("image", self.image)
        checked_state(self.state)

    def answers(self, asked_at: int) -> bool:
        """Whether the operator has resumed since a question was first asked, in the decision on that frame."""
        return self.answered is not None and self.answered >= asked_at


class Decision(Message, frozen=True, tag=True):
    """A command in its envelope. With no command the arm holds: the task is `done`, or the Agent is waiting."""

    episode: str
    frame: int
    """The source frame. Lifetimes run from it on the runtime's clock, so no clock is compared across hosts."""
    command: Command | None = None
    done: bool = False
    ttl_s: float | None = None
    """None lasts until the next answer is `SLACK_S` later than this one was, however slow the Agent is."""
    move_ttl_s: float = 2.0
    """A move hint goes stale sooner than the rest of its command, and is then dropped alone."""
    memory: tuple[str, ...] = ()
    """The Agent's ledger as lines of text, for the operator and the recording. It never reaches the policy."""
    count: Count | None = None
    """An Agent that gives its count lets the operator correct it."""
    question: str | None = None
    """Why the Agent cannot go on without the operator. It is repeated until a view `answers` it."""

    def __post_init__(self) -> None:
        if self.question is not None:
            check_text("question", self.question)
            if self.done or self.command is not None:
                raise InputError("a decision that asks the operator carries no command, and is not done")
        if self.done and self.command is not None:
            raise InputError("a decision that says done carries no command")
        if not all(ttl_s is None or 0 < ttl_s <= MAX_TTL_S for ttl_s in (self.ttl_s, self.move_ttl_s)):
            raise InputError(f"ttl_s and move_ttl_s must be above 0 and at most {MAX_TTL_S:g}")


class Agent(Protocol):
    """Plugs in through the `twoam.agents` entry point, as `open_agent(options: Mapping[str, Any]) -> Agent`."""

    def decide(self, view: AgentView) -> Decision:
        """Run one round. It may take seconds, and raises `TwoamError` when it has no valid answer."""
        ...
