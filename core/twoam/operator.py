"""The console's link: the runtime sends its status, and the console answers with what the operator wants."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

from twoam.errors import InputError
from twoam.messages import Array, Command, Message
from twoam.steering import Count, Repetitions
from twoam.trials import Driver, Mark, NextTask, Trial
from twoam.wire.address import free_port

TOKEN_VARIABLE = "TWOAM_CONSOLE_TOKEN"

Button = Literal["hold", "resume", "clear", "reset", "home", "start", "open", "close", "hand_back"]
"""`resume` also arms a run that started held. `clear` clears a latched fault, and `reset` also starts a new episode.

`start` begins the next trial: it resets, if this episode has had one, and resumes. `open` and `close` work the gripper,
and `hand_back` returns the arm to the policy.
"""
Press = Button | Mark | NextTask
Override = Command | Literal["wait"]
"""`wait` follows a command that has been carried out: the arm is still the operator's, and has nothing to do."""
Mode = Literal["moving", "waiting", "held", "done", "ended", "fault"]
"""`waiting` ends by itself. `held`, `fault` and `ended`, which is a simulator's horizon, wait for the operator."""
Twist = tuple[float, float, float, float, float, float]
"""Along, then about, the operator's forward, left and up. Each is a share of the full speed, from -1 to 1."""
CENTRED: Twist = (0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
MAX_DEVICE_CHARS = 60


class Jog(Message, frozen=True, tag="jog"):
    """One reading of an input device."""

    device: str
    """No two have the same name."""
    enabled: bool = False
    """Its dead-man's control is held."""
    twist: Twist = CENTRED
    age_s: float = 0.0

    def __post_init__(self) -> None:
        if not 0 < len(self.device) <= MAX_DEVICE_CHARS:
            raise InputError(f"a device's name has 1 to {MAX_DEVICE_CHARS} characters")
        if not all(-1 <= value <= 1 for value in self.twist):
            raise InputError(f"each axis of an input device runs from -1 to 1, and these are {self.twist}")


class LogLine(Message, frozen=True):
    time_s: float
    """Since the Unix epoch."""
    kind: str
    text: str


class Status(Message, frozen=True, tag=True):
    episode: str
    frame: int
    instruction: str
    views: dict[str, Array]
    """By camera. The first is the agent view."""
    mode: Mode | Literal["still", "over"]
    """`still`: chunks are playing, and the arm does not move. `over`: the run has ended, and no status follows."""
    reason: str = ""
    """Why the arm is not moving."""
    mode_s: float = 0.0
    """How long the mode and its reason have lasted."""
    stale_s: dict[str, float] = {}
    """The age of each view whose camera has stopped."""
    result: str | None = None
    """A simulator's account of the episode so far."""
    command: Command | None = None
    overruled: bool = False
    memory: tuple[str, ...] = ()
    events: tuple[LogLine, ...] = ()
    """The latest, oldest first."""
    limited: str = ""
    """How many ticks each of the guard's limits has changed."""
    rate_hz: float = 0.0
    policy_ms: float | None = None
    agent_ms: float | None = None
    state: Array | None = None
    """The hand's xyz, xyzw and gripper, by which the console tells when a clicked pick should turn into its place."""
    has_agent: bool = True
    """False when the operator is the only Agent."""
    count: Count | None = None
    """The Agent's, or the operator's correction until the Agent has taken it. None if there is nothing to correct."""
    asked: bool = False
    """The Agent waits for the operator, who answers by resuming."""
    trial: Trial | None = None
    next_task: str = ""
    score: str = ""
    saving: str = ""
    """What has become of the last mark."""
    driver: Driver | None = None
    control: Literal["policy", "taken_over", "teaching", "guiding"] = "policy"
    """Who has the arm, whether or not it moves."""
    grip: float | None = None
    """What the first gripper was last told, which tells a grasp on a wide object from an open hand."""


class Poll(Message, frozen=True, tag=True):
    """Asks for the operator's input between two statuses, which come too seldom to steer an arm by."""


class OperatorInput(Message, frozen=True, tag=True):
    buttons: tuple[Press, ...] = ()
    """Presses since the last reply, in order."""
    override: Override | None = None
    """Overrules the Agent for as long as replies repeat it."""
    corrected_count: Repetitions | None = None
    """The repetitions that are really done. It is sent once, like a press."""
    lost: str | None = None
    """Why an override has ended without being handed back. It is sent once, and holds the arm."""
    watching: bool = False
    """A tab is open."""
    jogs: tuple[Jog, ...] = ()
    """The newest reading of each input device."""


@dataclass(frozen=True)
class ConsoleAccess:
    """Where a run's page is. The run makes one and gives it to each console it starts, so an open tab carries on."""

    port: int = field(default_factory=free_port)
    token: str = field(default_factory=secrets.token_urlsafe, repr=False)

    @property
    def url(self) -> str:
        # A browser never sends the fragment, so the token stays out of logs and Referer headers.
        return f"http://127.0.0.1:{self.port}/#{self.token}"

    @property
    def environment(self) -> dict[str, str]:
        """The token travels here, because any user can read another's command line."""
        return {TOKEN_VARIABLE: self.token}
