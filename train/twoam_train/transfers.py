"""An episode cut into picks and places, by what the gripper did and when each subgoal was reached."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from twoam.embodiment import Gripper, vectors
from twoam.messages import Array
from twoam_train.data import gripper
from twoam_train.data.episode import Episode

# A closed gripper that goes less far than this has missed its object, or is adjusting its grip.
MIN_CARRY_M = 0.03
LIFTED_SHARE = 0.8
OPENING_S = 0.5


class Transfer(NamedTuple):
    """Steps, in order. The subtask is to pick from `start` until `lift`, and to place from then until `end`."""

    start: int
    grasp: int
    lift: int
    release: int
    end: int


def can_find_transfers(episode: Episode) -> bool:
    """It takes one hand, whose place is known. With two, the other's picks would get this one's labels."""
    body = episode.body
    return episode.hand_m is not None and len(body.arms) == 1 and Gripper(arm=body.arms[0]) in body.target


def find_transfers(episode: Episode) -> list[Transfer]:
    """Transfers that follow one another without a gap, from the first step to the last."""
    if (xyz := episode.hand_m) is None or not can_find_transfers(episode):
        return []
    carries = _carries(episode, xyz)
    opening = round(OPENING_S * episode.rate_hz)
    transfers: list[Transfer] = []
    for index, (grasp, release) in enumerate(carries):
        end = min(release + opening, carries[index + 1][0]) if index + 1 < len(carries) else len(xyz)
        start = transfers[-1].end if transfers else 0
        transfers.append(Transfer(start, grasp, grasp + _lift(xyz[grasp:release]), min(release, len(xyz) - 1), end))
    return transfers


def _carries(episode: Episode, xyz: Array) -> list[tuple[int, int]]:
    commanded = vectors.convert(episode.goals, episode.body.target, (Gripper(arm=episode.body.arms[0]),))
    runs = gripper.stretches(gripper.told_to_close(commanded[:, 0]))
    holds = [(a, b) for a, b in runs if np.linalg.norm(xyz[a:b] - xyz[a], axis=-1).max() >= MIN_CARRY_M]
    carries: list[tuple[int, int]] = []
    for (grasp, release), (next_grasp, _) in pairwise([*holds, (len(xyz), 0)]):
        # "Lift the bowl three times" may be done without letting go: each subgoal but the last then ends a carry.
        reached = [stage.done_step for stage in episode.stages if grasp < stage.done_step <= next_grasp]
        carries += pairwise([grasp, *(step for step in reached[:-1] if step < release), release])
    return carries


def _lift(path: Array) -> int:
    """When the hand is nearly at its highest, or sets off sideways.

    A fixed height would label part of the way up as placing, and a stateless policy could not tell up from down.
    """
    moved = path - path[0]
    lifted = (moved[:, 2] >= LIFTED_SHARE * moved[:, 2].max()) | (np.hypot(*moved[:, :2].T) >= MIN_CARRY_M)
    return int(lifted.argmax())
