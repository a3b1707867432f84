"""What stays the same for a whole run."""

from typing import Annotated, Literal

from msgspec import Meta

from twoam.config import Settings
from twoam.embodiment.body import Body
from twoam.spec import Contract
from twoam_runtime.control.limits import Limits


class Pacing(Settings, frozen=True, kw_only=True):
    """When the policy and the Agent are asked."""

    lockstep: bool = False
    """The world waits for one Agent round and one chunk, as in the paper."""
    lockstep_actions: Annotated[int, Meta(ge=1)] | None = None
    """How many actions of each chunk play in lockstep. None leaves it to the policy's contract."""
    blend_ticks: Annotated[int, Meta(ge=0)] = 4
    agent_period_s: Annotated[float, Meta(ge=0, le=60)] = 0.4
    """The shortest time between Agent rounds in real time."""


class Teaching(Settings, frozen=True, kw_only=True):
    """How an input device moves the arm. The guard's limits bind it too."""

    speed_m_s: Annotated[float, Meta(gt=0, le=2)] = 0.1
    rotation_rad_s: Annotated[float, Meta(gt=0, le=5)] = 0.5
    """Both are those of an axis that is fully deflected."""
    facing_deg: Annotated[float, Meta(ge=-360, le=360)] = 0.0
    """The operator's forward, anticlockwise from the base frame's x as seen from above."""
    input_age_s: Annotated[float, Meta(gt=0, le=5)] = 0.25
    """A device that has been silent for this long is lost."""
    stuck_s: Annotated[float, Meta(gt=0, le=60)] = 5.0
    """How long a deflection may stay exactly the same."""


class Rules(Settings, frozen=True, kw_only=True):
    contract: Contract
    limits: Limits
    body: Body = Body()
    pacing: Pacing = Pacing()
    run_id: str = "run"
    """Episodes are numbered after it, so an Agent's stored memory never passes for another run's."""
    start_held: bool = True
    reset_opens_gripper: bool = False
    """True where a reset puts the whole scene back. A real hand keeps hold of what it has."""
    has_agent: bool = True
    """False where the operator gives every command."""
    has_policy: bool = True
    """False where the operator teaches."""
    guided: bool = False
    """The operator moves the arm by hand, so it is sent no targets."""
    grips_alone: bool = False
    """The robot can work its gripper while the arm is sent nothing."""
    teaching: Teaching = Teaching()
    hints: bool = True
    """False is the paper's language-only ablation."""
    version: Literal[1, 2] = 2
    """Of the control step, so that a recording replays as it ran. In version 1 a chunk never waited for the arm."""

    @property
    def period_s(self) -> float:
        return 1 / self.contract.rate_hz

    @property
    def executed(self) -> int:
        """How many actions of a chunk are meant to play."""
        chosen = self.pacing.lockstep_actions if self.pacing.lockstep else None
        return chosen or self.contract.executed or self.contract.horizon
