"""One demonstration, in twoam's conventions, as every reader gives it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from twoam.calibration import Calibration
from twoam.embodiment import Embodiment, Gripper, Parts, Pose, vectors
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.messages import Array, Command
from twoam.pose import XYZ

Views = Callable[[int], Sequence[Array]]
"""Reads one step's views from disk, in the policy's order. Workers need a copy, so it holds no open file."""


class Stage(NamedTuple):
    """One subgoal. What the data does not name is found from the boxes."""

    done_step: int
    item: str | None = None
    destination: str | None = None


@dataclass(frozen=True)
class Episode:
    name: str
    rate_hz: float
    instruction: str | Sequence[str]
    """One for the episode, or one for each step."""
    state: Array
    """[T, width] of `body.state`: what was measured at each step."""
    goals: Array
    """[T, width] of `body.target`: the absolute target that the controller was then given."""
    views: Views
    view_steps: Array | None = None
    """The steps that have views, if not all do."""
    camera: Calibration | None = None
    boxes: Mapping[str, Array] = field(default_factory=dict)
    """Each object's [T, 4] left, top, width and height as fractions of the agent view, NaN while it is hidden."""
    stages: Sequence[Stage] = ()
    commands: Sequence[Command | None] = ()
    """The command in force at each step, for a run that was steered."""
    body: Body = field(default_factory=Body)
    part_of: tuple["Episode", int] | None = None
    """The whole trial and this part's first step in it. Only the whole shows where a pick or a carry was bound."""

    def __post_init__(self) -> None:
        steps = len(self.state)
        if steps < 2:
            raise InputError(f"it has only {steps} steps")
        for name, values, parts in (("state", self.state, self.body.state), ("action", self.goals, self.body.target)):
            check_rows(name, values, steps, vectors.width(parts))
            if flaw := vectors.flaw(values, parts):
                raise InputError(f"the {name}'s {flaw}")

    @cached_property
    def hand_m(self) -> Array | None:
        """[T, 3]: the first arm's end effector. None where only its joints are known, and not its kinematics."""
        poses = self.body.pose(self.state, self.body.state, self.body.arms[0])
        return None if poses is None else poses[:, XYZ]

    def expressed(self, values: Array, parts: Parts, wanted: Parts) -> Array:
        """`vectors.convert`, with poses through the body's kinematics where `values` has only joints."""
        pieces = []
        for part in wanted:
            if vectors.source(parts, part):
                pieces.append(vectors.convert(values, parts, (part,)))
            elif isinstance(part, Pose) and (poses := self.body.pose(values, parts, part.arm)) is not None:
                pieces.append(part.encode(poses))
            else:
                remedy = 'Give the set its `kinematics`, such as "franka"' if isinstance(part, Pose) else ""
                raise InputError(
                    f"the policy needs {part}, and {self.name} has {vectors.in_words(parts)}. "
                    f"{remedy or 'Set contract.state and contract.action to what every set has'}"
                )
        return vectors.join(pieces)


def next_poses(state: Array, goals: Array, body: Body) -> Array:
    """The paper's action label: the arms as measured on the next frame, with the gripper commands of this one."""
    following = body.measured(np.concatenate([state[1:], state[-1:]]))
    spans = vectors.spans(body.target)
    return vectors.join([(goals if isinstance(part, Gripper) else following)[:, span] for part, span in spans])


def choose_cameras(data: Embodiment, policy: Embodiment, owner: str) -> list[int]:
    """For each of the policy's cameras, its place among the data's. Either side may know it by an alias."""
    places = {}
    for place, camera in enumerate(data.cameras):
        names = (camera, *(alias for alias, meant in data.aliases.items() if meant == camera))
        places[next((name for name in names if name in policy.cameras or name in policy.aliases), camera)] = place
    try:
        chosen = list(policy.select(places, owner).values())
    except InputError as error:
        raise InputError(f"{error}. Set contract.cameras to those that every set has") from None
    if chosen[0] != 0:
        raise InputError(f"points refer to the first camera, which in {owner} is {data.cameras[0]}. Put that one first")
    return chosen


def check_rows(name: str, values: Array, steps: int, width: int) -> Array:
    if values.shape != (steps, width):
        raise InputError(f"`{name}` has shape {values.shape}, not {steps} steps of {width} numbers")
    if (bad_steps := ~np.isfinite(values).all(axis=-1)).any():
        raise InputError(f"`{name}` is NaN or infinite at step {bad_steps.argmax()}")
    return values


@contextmanager
def blame(episode: str) -> Iterator[None]:
    """Name `episode` in whatever goes wrong while it is read."""
    try:
        yield
        return
    except InputError as error:
        fault = str(error).rstrip(".")
    except (OSError, ValueError, KeyError, EOFError, msgspec.DecodeError) as error:  # How libraries report a bad file.
        fault = f"a file is missing, truncated or damaged: {error}"
    raise InputError(
        f'episode {episode}: {fault}.\nTo train without it, add skip = ["{episode}"] to its [[data.sets]].'
    )
