"""Numbers that contradict what their set declares, each with its likely cause."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from twoam.embodiment import Gripper, Joints, Part, Parts, Pose, vectors
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.messages import Array
from twoam.pose import XYZ
from twoam_train.data import gripper
from twoam_train.data.gripper import Trace

MIN_REACH_M, MAX_REACH_M, MAX_JUMP_M = 0.05, 2.0, 0.5
MAX_ANGLE_RAD = 2.5 * np.pi
GRIPPER_SLACK = 0.25
MAX_LEAD = {"position_mm": 250.0, "joint_deg": 45.0}
"""How far a controller's goal may typically be from the arm."""
MIN_VELOCITY_AGREEMENT = 0.3

_JOINT_NAME = re.compile("joint|shoulder|elbow|waist", re.IGNORECASE)
_DESCRIBE = "Give the set an `embodiment` that says so"
_ENDS = "`gripper` and `state_gripper` are [open, closed]"


class Contradiction(InputError):
    """In most episodes it is the declaration's fault, and in a few it is theirs."""


def check_names(column: str, names: Sequence[str], parts: Parts) -> None:
    """`names` are those that info.json gives the numbers. Many are placeholders, so only plain clashes count."""
    for part, span in vectors.spans(parts):
        if isinstance(part, Pose) and (joint := next(filter(_JOINT_NAME.search, names[span][XYZ]), None)):
            raise Contradiction(f"`{column}` is read as a pose, but info.json names it `{joint}`: joints. {_DESCRIBE}")
        order = "".join(name[-1:].lower() for name in names[span][3:])
        if isinstance(part, Pose) and {order, part.rotation} == {"xyzw", "wxyz"}:
            raise Contradiction(f"`{column}` is read as {part.rotation}, but info.json names its numbers {order}")


def check_stored(column: str, rows: Array, parts: Parts) -> None:
    """One episode's numbers as its files hold them."""
    if rows.shape[1] != vectors.width(parts):
        raise Contradiction(
            f"`{column}` has {rows.shape[1]} numbers, and {vectors.in_words(parts)} take {vectors.width(parts)}. "
            'Join or slice columns, as in ["pose[0:6]", "gripper"], or correct `layout` or `embodiment`'
        )
    for part, span in vectors.spans(parts):
        if part.mode == "absolute" and (fault := _fault(part, rows[:, span])):
            raise Contradiction(f"`{column}` {fault}")


def _fault(part: Part, values: Array) -> str | None:
    if flaw := part.flaw(values):
        return f"holds no poses: its {flaw}. It may hold joints, or another rotation form. {_DESCRIBE}"
    if isinstance(part, Gripper):
        beyond = np.abs(part.change(values - np.asarray(part.open))[:, 0] - 0.5) > 0.5 + GRIPPER_SLACK
        if beyond.any():
            found = f"has the gripper at {values[beyond.argmax(), 0]:g} on step {beyond.argmax()}"
            return f"{found}, far outside [{part.open}, {part.closed}]. {_ENDS}"
    if isinstance(part, Joints):
        largest = np.abs(part.decode(values)).max()
        if largest > MAX_ANGLE_RAD:
            return f'turns a joint by {largest:.0f} radians. It is likely in degrees: declare unit = "deg"'
        if part.unit == "deg" and largest < np.radians(MAX_ANGLE_RAD) and np.ptp(values, axis=0).any():
            return f'keeps every joint within {np.degrees(largest):.1f}° of zero. It is likely in radians: unit = "rad"'
    if isinstance(part, Pose) and part.width == 6 and part.angle_unit == "rad":
        largest = np.abs(values[:, 3:]).max() * part.scale[1]
        if largest > MAX_ANGLE_RAD:
            return f"turns the hand by {largest:.0f} radians. It likely holds degrees, or joints. {_DESCRIBE}"
    return None


def check_motion(state: Array, goals: Array, body: Body) -> None:
    """One episode, once it is in the standard forms."""
    measured = body.measured(state)
    for part, span in vectors.spans(body.target):
        if isinstance(part, Pose):
            _check_path(measured[:, span][:, XYZ])
        for measure, leads in part.errors(goals[:, span], measured[:, span]).items():
            if (lead := np.median(leads)) > MAX_LEAD.get(measure, np.inf):
                kind = "poses in its frame" if isinstance(part, Pose) else "joint angles"
                raise Contradiction(
                    f"the actions lie {lead:.0f} {measure.partition('_')[2]} from the arm, so they are not absolute "
                    f'{kind}. For deltas or velocities, declare their `mode`, or set action_holds = "gripper"'
                )


def _check_path(xyz: Array) -> None:
    reach_m, jumps_m = np.linalg.norm(xyz, axis=-1).max(), np.linalg.norm(np.diff(xyz, axis=0), axis=-1)
    if reach_m > MAX_REACH_M:
        cause = "joints, or positions in a world frame" if reach_m < 10 else "millimetres or centimetres"
        raise Contradiction(f"the hand is {reach_m:.3g} m from its base. The state likely holds {cause}. {_DESCRIBE}")
    if reach_m < MIN_REACH_M:
        raise Contradiction("the hand never leaves its base. The state likely holds deltas, or is in another unit")
    if jumps_m.max(initial=0) > MAX_JUMP_M:
        jump = f"{jumps_m.max():.2f} m after step {jumps_m.argmax()}"
        raise Contradiction(f"the hand jumps by {jump}. The state has a gap, or does not start with its position")


def check_velocities(actions: Array, parts: Parts, state: Array, body: Body) -> None:
    """Positions that are read as velocities give goals near the arm, so only their direction gives them away."""
    for part, span in vectors.spans(parts):
        if part.mode == "velocity" and not isinstance(part, Gripper):
            path = vectors.convert(state, body.state, (part.standard,))  # type: ignore[arg-type]
            asked, moved = part.change(actions[:-1, span]), part.difference(path[:-1], path[1:])
            if (asked * moved).sum() < MIN_VELOCITY_AGREEMENT * np.linalg.norm(asked) * np.linalg.norm(moved):
                raise Contradiction(
                    "the arm does not move along its actions, so they are not velocities. "
                    "Name the column of velocities as `action`, or declare the action absolute"
                )


def check_gripper(traces: Sequence[Trace], stored: Gripper, starts_closed: bool) -> None:
    """One gripper through several episodes, as no single one proves anything. `stored` is its part of the state."""
    moving = list(filter(gripper.moves, traces))
    if (stored.open, stored.closed) in ((0, 1), (1, 0)) and _mostly(gripper.is_in_metres, traces):
        raise Contradiction(f"the gripper barely moves, and is likely a width in metres. {_ENDS}, such as [0.08, 0]")
    if _mostly(gripper.disobeys, moving):
        raise Contradiction(f"the gripper opens when it is told to close. {_ENDS}, in an action and in a state")
    if not starts_closed and _mostly(gripper.looks_reversed, moving):
        raise Contradiction(
            f"the gripper starts shut and opens to carry, so it is likely reversed. {_ENDS}: swap the two. "
            "If the episodes do start with it shut, set starts_closed = true"
        )


def _mostly(holds: Callable[[Trace], bool], traces: Sequence[Trace]) -> bool:
    return 2 * sum(map(holds, traces)) > len(traces)
