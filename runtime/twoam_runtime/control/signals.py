"""What goes into the control step and what comes out. A recording holds both, so a run can be played again."""

from typing import Literal

from twoam.messages import Array, Chunk, Command, Message
from twoam.operator import Jog, Mode, Override, Press
from twoam.steering import Decision
from twoam.trials import Driver, Trial

Peer = Literal["policy", "agent"]
Routine = Literal["clear", "reset", "home"]


class Failure(Message, frozen=True):
    kind: Literal["unreachable", "refused", "broken"]
    """The peer is silent, it finds the request invalid, or it took the request and failed."""
    text: str


class Inputs(Message, frozen=True, kw_only=True):
    """Times are on the loop's clock. Pixels are absent because no decision depends on them."""

    now_s: float
    state: Array
    """As the `Body` describes it."""
    state_s: float
    frames_s: tuple[float | None, ...]
    """When each camera last captured."""
    robot_fault: str | None = None
    robot_busy: bool = False
    """A routine is under way."""
    finished: bool = False
    """A simulator's episode has reached its horizon."""
    chunk: Chunk | None = None
    decision: Decision | None = None
    failures: dict[Peer, Failure] = {}
    """Requests that have just ended without an answer. Each request ends in one answer or one failure."""
    outages: dict[Peer, str] = {}
    """Peers that are known to be down, for as long as they are."""
    buttons: tuple[Press, ...] = ()
    override: Override | None = None
    operator_lost: str | None = None
    """Why an override has just ended without being handed back."""
    corrected_count: int | None = None
    jogs: tuple[Jog, ...] = ()


class Event(Message, frozen=True):
    kind: Literal["fault", "hold", "notice", "operator"]
    text: str


class ChunkRequest(Message, frozen=True):
    command: Command
    pinned: Array | None = None


class Outputs(Message, frozen=True, kw_only=True):
    episode: str
    tick: int
    mode: Mode
    reason: str = ""
    """Why the arm is not moving."""
    paused: bool = False
    """Lockstep only: no time passes, and the step wants to be called again for the same tick."""
    target: Array | None = None
    """The guarded action. Without one the arm is stopped. For a guided arm it is where the arm is, and is not sent."""
    wanted: Array | None = None
    """The scheduled action as the robot would take it, before the guard."""
    limited: tuple[str, ...] = ()
    """The limits that changed it."""
    starved: bool = False
    """A chunk ran out before the next one came."""
    command: Command | None = None
    ask_policy: ChunkRequest | None = None
    ask_agent: bool = False
    routines: tuple[Routine, ...] = ()
    events: tuple[Event, ...] = ()
    driver: Driver | None = None
    """Whose action `target` is. None while the arm waits, brakes for want of an action, or is stopped."""
    manual: bool = False
    """The arm is the operator's, who teaches or has taken over."""
    grip: float | None = None
    """A closure for the gripper alone, while the arm is stopped or guided. It comes once."""
    trial: Trial | None = None
    """The one that is running, or else the last."""
    marked: tuple[Trial, ...] = ()
    """As each of this tick's marks left its trial. The next may have begun on the same tick."""

    @property
    def awaits_answer(self) -> bool:
        """The pause that lockstep makes for each round and chunk. Version 1 called it `moving`."""
        return self.paused and self.mode in ("moving", "waiting")


class Record(Message, frozen=True, kw_only=True):
    """One call of the step, and how long things took."""

    inputs: Inputs
    outputs: Outputs
    late_ms: float = 0.0
    step_ms: float = 0.0
    """From reading the robot to sending it the target."""
    policy_ms: float | None = None
    """The round trip of `inputs.chunk`."""
    agent_ms: float | None = None
    wall_s: float | None = None
    """The machine's time since the loop began. In lockstep it is the only one that passes during a pause."""
    result: str | None = None
    """A simulator's account of the episode so far."""
