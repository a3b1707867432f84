"""Steering labels, by one deterministic pass over a demonstration."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from twoam.messages import POINT_RANGE, Array
from twoam_train.data.episode import Episode, Stage
from twoam_train.data.settings import Wording
from twoam_train.transfers import Transfer, find_transfers

MIN_OVERLAP = 0.4
"""The share of an item's box that must lie in another object's, for that object to be its destination."""


class Binding(NamedTuple):
    """What a transfer moves, and where to. None where it is unknown, or is a bare spot on the table."""

    item: str | None
    destination: str | None


@dataclass(frozen=True)
class Labels:
    """One row a step. Points are (x, y) in [0, 1000]², and NaN outside the interval in which a hint is valid."""

    instructions: Sequence[str]
    """The data's own words, which may be empty."""
    subtasks: list[str | None]
    grasp: Array
    place: Array
    hand: Array
    """The projected end effector, whose future gives the move hint."""
    transfers: Sequence[tuple[Transfer, Binding]] = ()

    def part(self, start: int, end: int) -> "Labels":
        """It lists only the transfers that it has from the grasp to the release."""
        rows = slice(start, end)
        transfers = [
            (Transfer(*(min(max(step, start), end) - start for step in transfer)), binding)
            for transfer, binding in self.transfers
            if start <= transfer.grasp and transfer.release < end
        ]
        points = self.grasp[rows], self.place[rows], self.hand[rows]
        return Labels(self.instructions[rows], self.subtasks[rows], *points, transfers)


def label(episode: Episode, wording: Wording, objects: Sequence[tuple[str, str]] = (), level: bool = True) -> Labels:
    """`objects` and `level` are those of `DataSet`, and stand in for boxes."""
    steps = len(episode.state)
    if episode.part_of is not None:
        whole, first = episode.part_of
        return label(whole, wording, objects, level).part(first, first + steps)
    grasp, place = np.full((2, steps, 2), np.nan)
    xyz = np.full((steps, 3), np.nan) if episode.hand_m is None else episode.hand_m
    hand = _seen(episode, xyz)
    instructions = [episode.instruction] * steps if isinstance(episode.instruction, str) else episode.instruction
    subtasks: list[str | None] = [text or None for text in instructions]
    if any(episode.commands):
        for step, command in enumerate(episode.commands):
            points = command.points if command else {}
            grasp[step], place[step] = points.get("grasp", np.nan), points.get("place", np.nan)
            subtasks[step] = command.subtask if command else None
        return Labels(instructions, subtasks, grasp, place, hand)

    transfers = find_transfers(episode)
    bound = []
    for index, transfer in enumerate(transfers):
        start, closed, lift, _, end = transfer
        final = _last_attempt(transfer, transfers, episode.stages)
        binding = Binding(*objects[index % len(objects)]) if objects else _bind(episode, final)
        item, destination = (episode.boxes.get(name or "") for name in binding)
        # Without boxes, an object is where the hand took hold of it, and its destination below where it let go.
        grasp[start:lift] = hand[np.arange(start, lift).clip(closed)] if item is None else _centres(item[start:lift])
        if destination is not None:
            place[start:end] = _centres(destination[start:end])
        elif item is not None:
            place[start:end] = _centres(_last_seen(item[: final.end]))
        else:
            place[start:end] = _seen(episode, _landing(xyz, final, level))
        pick, put = wording.sentences(*(name and _noun(name) for name in binding))
        subtasks[start:end] = [pick] * (lift - start) + [put] * (end - lift)
        bound.append((transfer, binding))
    return Labels(instructions, subtasks, grasp, place, hand, bound)


def _seen(episode: Episode, xyz: Array) -> Array:
    if episode.camera is None:
        return np.full((*xyz.shape[:-1], 2), np.nan)
    points = episode.camera.project(xyz)
    return np.where(((points >= 0) & (points <= POINT_RANGE)).all(axis=-1, keepdims=True), points, np.nan)


def _landing(xyz: Array, transfer: Transfer, level: bool) -> Array:
    (x, y, z), taken_z = xyz[transfer.release], xyz[transfer.grasp, 2]
    return np.array([x, y, min(z, taken_z) if level else z])


def _stage(transfer: Transfer, stages: Sequence[Stage]) -> Stage | None:
    return next((stage for stage in stages if stage.done_step > transfer.grasp), None)


def _last_attempt(transfer: Transfer, transfers: Sequence[Transfer], stages: Sequence[Stage]) -> Transfer:
    """An object that was dropped on the way was still bound for where its subgoal ended."""
    stage = _stage(transfer, stages)
    return transfer if stage is None else [other for other in transfers if _stage(other, stages) == stage][-1]


def _bind(episode: Episode, transfer: Transfer) -> Binding:
    stage, boxes = _stage(transfer, episode.stages), episode.boxes
    item = stage.item if stage else None
    if item is None and boxes:
        item = max(boxes, key=lambda name: _travel(boxes[name][transfer.grasp : transfer.release + 1]))
    destination = stage.destination if stage else None
    if destination is None and item and item in boxes:
        destination = _support(item, {name: _last_seen(box[: transfer.end]) for name, box in boxes.items()})
    return Binding(item, destination)


def _travel(boxes: Array) -> float:
    """How far a box moves. A passing arm hides one side of an object, so only what both sides do counts."""
    boxes = boxes[~np.isnan(boxes[:, 0])]
    near, far = boxes[:, :2] - boxes[:1, :2], boxes[:, :2] + boxes[:, 2:] - boxes[:1, :2] - boxes[:1, 2:]
    shared = np.where(near * far > 0, np.minimum(np.abs(near), np.abs(far)), 0)
    return float(np.linalg.norm(shared, axis=-1).max(initial=0))


def _support(item: str, boxes: Mapping[str, Array]) -> str | None:
    """The object that `item` came to rest on or in."""
    corner, size = boxes[item][:2], boxes[item][2:]

    def overlap(box: Array) -> float:
        sides = np.minimum(corner + size, box[:2] + box[2:]) - np.maximum(corner, box[:2])
        return float(sides.clip(0).prod() / size.prod())

    shares = {name: share for name, box in boxes.items() if name != item and (share := overlap(box)) >= MIN_OVERLAP}
    return max(shares, key=shares.__getitem__, default=None)


def _last_seen(boxes: Array) -> Array:
    return boxes[::-1][np.isnan(boxes[::-1, 0]).argmin()]


def _centres(boxes: Array) -> Array:
    return ((boxes[..., :2] + boxes[..., 2:] / 2) * POINT_RANGE).clip(0, POINT_RANGE)


def _noun(name: str) -> str:
    """`basket 2` is a basket: an Agent cannot see the number, and tells instances apart with a point."""
    noun, _, number = name.rpartition(" ")
    return noun if noun and number.isdigit() else name
