"""Which input device may move the arm, and where it wants the hand."""

import math

import numpy as np
from msgspec.structs import replace

from twoam import pose
from twoam.embodiment import Pose, vectors
from twoam.messages import Array, Message
from twoam.operator import CENTRED, Jog, Twist
from twoam.pose import QUAT, XYZ
from twoam_runtime.control.rules import Rules

IDLE = "you have the arm: hold the dead-man's control to move it"
GRIP_S = 1.0
"""How long a gripper is given to open or close. Those ticks are part of a demonstration, though the arm may stand."""
LEASH = 0.5
"""The share of the guard's tracking error by which a target may lead the arm."""


class Teleop(Message, frozen=True):
    taken_over: bool = False
    """From the policy. It lasts until the operator hands back, whatever becomes of their device."""
    device: str | None = None
    """The one that is moving the arm."""
    twist: Twist = CENTRED
    changed_s: float = 0.0
    """When `twist` last changed."""
    rested: tuple[str, ...] = ()
    """Devices that have been seen released and centred, and whose dead-man's control has not been used since."""
    refusal: str | None = None
    """Why a dead-man's control is held, and moves nothing."""
    grip_ticks: int = 0
    """What is left of `GRIP_S`."""
    driving: bool = False
    """The last tick's motion was the operator's. That includes the braking after they let go."""

    def lost(self, jogs: tuple[Jog, ...], rules: Rules) -> str | None:
        if self.device is None or any(jog.device == self.device for jog in _fresh(jogs, rules)):
            return None
        return f"the {self.device} was lost while it was moving the arm"

    def heard(self, jogs: tuple[Jog, ...], now_s: float, may_move: bool, rules: Rules) -> "Teleop":
        """Any dead-man's control stops the policy, also one that may not move the arm itself."""
        fresh = _fresh(jogs, rules)
        held = [jog for jog in fresh if jog.enabled]
        released = (jog for jog in fresh if not jog.enabled)
        rested = tuple(jog.device for jog in released if jog.device in self.rested or not any(jog.twist))
        idle = replace(self, device=None, twist=CENTRED, rested=rested, refusal=None)
        if not held:
            return idle
        idle, jog = replace(idle, taken_over=True), held[0]
        goes_on = jog.device == self.device and jog.twist == self.twist and any(jog.twist)
        if not may_move:
            return idle
        if not can_jog(rules):
            return replace(idle, refusal="this run's targets are joints, which no input device can move")
        if len(held) > 1:
            return replace(idle, refusal=f"the {jog.device} and the {held[1].device} are both held: let go of both")
        if jog.device != self.device and jog.device not in self.rested:
            return replace(idle, refusal=self.refusal or f"let go of the {jog.device} and centre it, then begin again")
        if goes_on and now_s - self.changed_s > rules.teaching.stuck_s:
            stuck = f"the {jog.device} has not changed for {rules.teaching.stuck_s:g} s, and may be stuck: let go of it"
            return replace(idle, refusal=stuck)
        return replace(idle, device=jog.device, twist=jog.twist, changed_s=self.changed_s if goes_on else now_s)

    def wanted(self, target: Array, measured: Array, rules: Rules) -> Array:
        """One tick on from the last target, so that no motion is stored up for after the operator lets go."""
        teaching, limits, span = rules.teaching, rules.limits, _hand_span(rules)
        assert span is not None
        hand, actual = target[span], measured[span]
        facing = pose.to_matrix(pose.from_rotvec(np.array([0, 0, math.radians(teaching.facing_deg)])))
        linear, angular = np.reshape(self.twist, (2, 3)) @ facing.T
        linear = _leashed(linear, hand[XYZ] - actual[XYZ], limits.tracking_error_m)
        angular = _leashed(angular, pose.difference(actual[QUAT], hand[QUAT]), limits.tracking_error_rad)
        wanted = target.copy()
        wanted[span][XYZ] += linear * teaching.speed_m_s * rules.period_s
        wanted[span][QUAT] = pose.turn(hand[QUAT], angular * teaching.rotation_rad_s * rules.period_s)
        return wanted


def can_jog(rules: Rules) -> bool:
    return _hand_span(rules) is not None


def _hand_span(rules: Rules) -> slice | None:
    """Of the first arm's pose in a target."""
    return next((span for part, span in vectors.spans(rules.body.target) if isinstance(part, Pose)), None)


def _fresh(jogs: tuple[Jog, ...], rules: Rules) -> list[Jog]:
    """A reading is fetched on one tick and used on the next, so it is always a period old."""
    return [jog for jog in jogs if jog.age_s <= rules.teaching.input_age_s + rules.period_s]


def _leashed(direction: Array, lead: Array, tracking_error: float) -> Array:
    """Without what would pull a target further from an arm that cannot follow, such as one that is on the table."""
    outward = float(direction @ lead)
    if outward <= 0 or np.linalg.norm(lead) < LEASH * tracking_error:
        return direction
    return direction - lead * outward / float(lead @ lead)
