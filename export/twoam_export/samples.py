"""Observations and commands for calibration and for the parity gate."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from twoam import pose
from twoam.codec import state_features
from twoam.embodiment import Embodiment, Gripper, Parts, Pose, vectors
from twoam.errors import InputError
from twoam.images import resize
from twoam.messages import POINT_RANGE, Array, Command, Observation, checked_floats
from twoam.spec import Contract, Spec
from twoam_runtime.recording import Recording

_SUBTASKS = ("pick up the bowl", "place the bowl on the plate", "pick up the bottle", "put it in the basket")
_HAND_M = (0.45, 0.0, 0.25)
_STEER = 150
"""How far `steered` moves a point, of 1000."""


class Sample(NamedTuple):
    observation: Observation
    command: Command


def synthetic(spec: Spec, count: int, seed: int = 0) -> list[Sample]:
    """Coloured scenes with edges, shading and grain, and states near the middle of the training data."""
    random = np.random.default_rng(seed)
    height, width = size = spec.contract.image_size

    def view() -> Array:
        image = resize(random.integers(40, 216, (4, 4, 3), dtype=np.uint8), size).astype(np.float32)
        for top, left, tall, wide in random.uniform(0, [0.9, 0.9, 0.3, 0.3], (8, 4)) * [height, width, height, width]:
            image[int(top) : int(top + tall), int(left) : int(left + wide)] = random.integers(0, 256, 3)
        return (image + random.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)

    samples = []
    for index in range(count):
        state = _state(spec, random, closed=index % 2)
        point = random.uniform(200, 800, 2).round().tolist()
        hints = {("grasp", "place")[index % 2]: point} if spec.contract.takes_hints else {}
        observation = Observation(images={camera: view() for camera in spec.contract.cameras}, state=state)
        samples.append(Sample(observation, Command(_SUBTASKS[index % len(_SUBTASKS)], **hints)))
    return samples


def _state(spec: Spec, random: np.random.Generator, closed: int) -> Array:
    """A hand that points down, and all else drawn from the training data's statistics where those mean something."""
    stats, direct = spec.state_stats, spec.features == "direct"
    known = stats is not None and (direct or spec.contract.weights != "random")
    pieces, first = [np.zeros(0)], 0
    for part in spec.contract.state:
        home = vectors.at_home((part,))
        width = part.width if direct else len(state_features(home, (part,)))
        span, first = slice(first, first + width), first + width
        drawn = random.normal(stats.offset[span], stats.scale[span]) if stats and known else None
        if direct and drawn is not None:
            pieces.append(home if part.flaw(drawn) else drawn)
        elif isinstance(part, Pose):
            down = pose.turn(np.array([1.0, 0.0, 0.0, 0.0]), random.normal(0, 0.02, 3))
            pieces.append(part.encode(np.array([*(_HAND_M if drawn is None else drawn[:3]), *down])))
        elif isinstance(part, Gripper):
            pieces.append(part.encode(np.array([closed])))
        else:
            pieces.append(home if drawn is None else part.encode(drawn))
    return vectors.join(pieces)


def steered(sample: Sample) -> Sample | None:
    """The sample with its points moved sideways, towards the middle. None if it has no point."""
    moved = {
        name: (x + (_STEER if x < POINT_RANGE / 2 else -_STEER), y) for name, (x, y) in sample.command.points.items()
    }
    return Sample(sample.observation, msgspec.structs.replace(sample.command, **moved)) if moved else None


def read(path: Path, contract: Contract, count: int) -> list[Sample]:
    """`count` samples from across a recording (.mcap) or a file of demonstration samples (.npz), shuffled.

    Both hold upright views and a robot's state, whichever policy made them, and are converted to `contract`'s.
    """
    moments = _from_arrays(path) if path.suffix.lower() == ".npz" else _from_recording(path, contract)
    random, chosen = np.random.default_rng(0), list[Sample]()
    # Reservoir sampling gives a uniform choice in one pass and in flat memory.
    for index, moment in enumerate(each for each in moments if each.command.subtask or contract.takes_hints):
        if index < count:
            chosen.append(_converted(moment, contract, path))
        elif (slot := random.integers(index + 1)) < count:
            chosen[slot] = _converted(moment, contract, path)
    if len(chosen) < count:
        raise InputError(f"{path} has {len(chosen)} samples, and {count} are needed. Record more, or lower --samples")
    return [chosen[index] for index in random.permutation(count)]


class _Moment(NamedTuple):
    images: dict[str, Array]
    state: Array
    parts: Parts
    command: Command


def _converted(moment: _Moment, contract: Contract, path: Path) -> Sample:
    try:
        observation = contract.observe(moment.images, moment.state, moment.parts)
    except InputError as error:
        raise InputError(
            f"{path} cannot calibrate this policy: {error}. Its --embodiment must be that robot's"
        ) from None
    return Sample(
        observation, contract.orient(moment.command) if contract.takes_hints else Command(moment.command.subtask)
    )


def _from_arrays(path: Path) -> Iterator[_Moment]:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            # Version 1 described nothing, as it had twoam's own views and state.
            held = msgspec.json.decode(str(arrays.get("embodiment", "{}")), type=Embodiment)
            for *seen, state, text in zip(*(arrays[name] for name in (*held.cameras, "state", "command")), strict=True):
                found = Observation(images=dict(zip(held.cameras, seen, strict=True)), state=state)
                state = checked_floats("state", state, (held.state_dim,))
                yield _Moment(found.images, state, held.state, msgspec.json.decode(str(text), type=Command))
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not a file of samples from twoam-train: {error}") from None


def _from_recording(path: Path, contract: Contract) -> Iterator[_Moment]:
    recording = Recording(path)
    rules = recording.header.rules
    if not rules.has_policy:
        raise InputError(f"{path} was taught, so it has no commands. Use twoam-train CONFIG --samples FILE.npz")

    def known_as(camera: str) -> str:
        """A name of the recorded camera that `contract` has too, if there is one."""
        names = (camera, *(alias for alias, meant in rules.contract.aliases.items() if meant == camera))
        return next((name for name in names if name in contract.cameras or name in contract.aliases), camera)

    cameras = [known_as(camera) for camera in rules.contract.cameras]
    for entry in recording.entries("exact"):
        if entry.views and (request := entry.record.outputs.ask_policy):
            images = dict(zip(cameras, entry.views, strict=True))
            yield _Moment(images, entry.record.inputs.state, rules.body.state, request.command)
