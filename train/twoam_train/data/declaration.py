"""What a LeRobot set's settings say its numbers mean, and its rows as states and absolute goals on that word."""

import numpy as np
from msgspec.structs import replace

from twoam import embodiment
from twoam.embodiment import Embodiment, Gripper, Joints, Numbers, Part, Parts, Pose, vectors
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.kinematics import Chain
from twoam.libero import DELTA, LIBERO
from twoam.messages import Array
from twoam.pose import GRIPPER, XYZ
from twoam_runtime.robots.franka.kinematics import FRANKA_HAND
from twoam_train.data import libero
from twoam_train.data.episode import next_poses
from twoam_train.data.settings import LeRobotSet


def declared(settings: LeRobotSet) -> Embodiment:
    """The set's cameras, and the parts of its columns as they are stored."""
    if isinstance(settings.embodiment, str):
        found = embodiment.load(settings.embodiment)
    elif settings.embodiment:
        found = settings.embodiment
    elif settings.layout == "libero":
        found = replace(LIBERO, cameras=Embodiment().cameras, aliases={})
    else:
        parts = (Pose(rotation=settings.layout or "xyzw"), Gripper())
        found = Embodiment(state=parts, action=parts)

    state = found.state
    if LIBERO.state[-1] not in state:  # Its two fingers have ends of their own, which no action shares.
        state = _with_ends(state, settings.state_gripper or settings.gripper)
    cameras = tuple(settings.cameras or found.cameras)
    aliases = {alias: meant for alias, meant in found.aliases.items() if meant in cameras and alias not in cameras}
    mirrored = found.mirrored if settings.mirrored is None else settings.mirrored
    action = _with_ends(found.action, settings.gripper)
    return replace(found, state=state, action=action, cameras=cameras, aliases=aliases, mirrored=mirrored)


def _with_ends(parts: Parts, ends: tuple[float, float] | None) -> Parts:
    return tuple(replace(p, open=ends[0], closed=ends[1]) if ends and isinstance(p, Gripper) else p for p in parts)


class Declaration:
    def __init__(self, settings: LeRobotSet) -> None:
        self.embodiment = found = declared(settings)
        self.is_libero = LIBERO.state[0] in found.state
        self.state, self.action = found.state, found.action
        self._grippers_only = settings.action_holds == "gripper"
        if self._grippers_only:
            self.action = tuple(part for part in found.action if isinstance(part, Gripper))
            if len(self.action) != 1:
                raise InputError('action_holds = "gripper" is for an embodiment with one gripper')

        self._measured = tuple(part.standard if part.mode == "absolute" else part for part in found.state)
        target = tuple(part.standard for part in found.action if not isinstance(part, Numbers))
        if not target:
            raise InputError("the set's embodiment must say what its actions are: a pose, joints or a gripper")
        if unmeasured := [part for part in target if not vectors.source(found.state, part)]:
            raise InputError(
                f"the set's action has {vectors.in_words(unmeasured)}, and its state has only "
                f"{vectors.in_words(found.state)}. Choose columns for `state` that measure what `action` moves"
            )
        self.body = Body(state=self._measured, target=target, kinematics=_kinematics(settings, found.state))

    def action_numbers(self, rows: Array) -> Array:
        """What `self.action` describes."""
        return rows[:, -vectors.width(self.action) :] if self._grippers_only else rows

    def states(self, rows: Array) -> Array:
        pieces = []
        for part, span in vectors.spans(self.state):
            if isinstance(part, Pose) and part == LIBERO.state[0]:
                part = replace(part, base_m=tuple(libero.base_in_world(rows[0, span][XYZ])))
            pieces.append(_bounded(part, part.decode(rows[:, span])) if part.mode == "absolute" else rows[:, span])
        return vectors.join(pieces)

    def goals(self, rows: Array, state: Array, period_s: float) -> Array:
        """A delta or a velocity counts from what was measured on its own step, so that no error adds up."""
        pieces: dict[Part, Array] = {p: vectors.convert(state, self._measured, (p,)) for p in self.body.target}
        for part, span in vectors.spans(self.action):
            if (measured := pieces.get(part.standard)) is None:
                continue
            if part == DELTA:
                pieces[part.standard] = libero.libero_goals(measured, rows[:, span], np.zeros(len(rows)))[:, :GRIPPER]
            else:
                pieces[part.standard] = _bounded(part, part.target(rows[:, span], measured, measured, period_s))
        goals = vectors.join(list(pieces.values()))
        return next_poses(state, goals, self.body) if self._grippers_only else goals


def _bounded(part: Part, standard: Array) -> Array:
    return standard.clip(0, 1) if isinstance(part, Gripper) else standard


def _kinematics(settings: LeRobotSet, state: Parts) -> dict[str, Chain]:
    if settings.kinematics is None:
        return {}
    chain = FRANKA_HAND if settings.kinematics == "franka" else settings.kinematics
    assert isinstance(chain, Chain)
    arms = {part.arm: chain for part in state if isinstance(part, Joints) and part.count == len(chain.links)}
    if not arms:
        raise InputError(f"`kinematics` is for {len(chain.links)} joints, and the state has {vectors.in_words(state)}")
    return arms
