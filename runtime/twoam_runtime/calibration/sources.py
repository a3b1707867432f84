"""Where the arm's poses and their pictures come from: the rig itself, or a recording of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from twoam import plugins
from twoam.embodiment.body import Body
from twoam.errors import InputError, TwoamError
from twoam.messages import Array
from twoam_runtime.cameras import Camera, open_configured
from twoam_runtime.cameras.optics import Optics, optics_of
from twoam_runtime.recording import Recording, read_views
from twoam_runtime.recording.format import Place
from twoam_runtime.robots import Robot
from twoam_runtime.run.config import FILE_NAME, Config

PERIOD_S = 0.05
LOST_S = 5.0


class Moment(NamedTuple):
    hand: Array
    """xyz and xyzw."""
    hand_s: float
    picture: Callable[[], Array]
    picture_s: float


class Source(NamedTuple):
    optics: Optics
    moments: Iterator[Moment]


@contextmanager
def live(config: Config, name: str) -> Iterator[Source]:
    """The robot is only read. It is never sent a target, so it stays free to be guided."""
    if config.robot_name is None or name not in (tables := config.cameras or {}):
        raise InputError(f"{FILE_NAME} needs a [robot] name and [cameras.{name}]. Add them, or name another --camera")
    with (
        closing(plugins.find("robot", config.robot_name)(config.robot_options, time.monotonic)) as robot,
        closing(open_configured(name, tables[name], time.monotonic, moves_hardware=False)) as camera,
    ):
        yield Source(optics_of(camera, tables[name]), _watch(robot, camera))


@contextmanager
def recorded(path: Path) -> Iterator[Source]:
    recording = Recording(path)
    if recording.header.optics is None:
        raise InputError(f"{path} does not say which camera it shows. Record again, with [cameras] in {FILE_NAME}")
    yield Source(recording.header.optics, _replay(recording))


def _watch(robot: Robot, camera: Camera) -> Iterator[Moment]:
    while True:
        reading, frame = robot.read(), camera.latest()
        if time.monotonic() - reading.time_s > LOST_S:
            raise TwoamError(f"the robot no longer answers: {reading.fault or 'check its cable'}")
        if frame is None or time.monotonic() - frame.time_s > LOST_S:
            raise TwoamError("the camera gives no new pictures: check its cable")
        yield Moment(_hand(robot.info.body, reading.state), reading.time_s, frame.image.copy, frame.time_s)
        time.sleep(PERIOD_S)


def _replay(recording: Recording) -> Iterator[Moment]:
    for entry in recording.entries("none"):
        inputs = entry.record.inputs
        if entry.views_at and (picture_s := inputs.frames_s[0]) is not None:
            picture = partial(_agent_view, recording.path, entry.views_at)
            yield Moment(_hand(recording.header.rules.body, inputs.state), inputs.state_s, picture, picture_s)


def _agent_view(path: Path, views_at: tuple[Place, ...]) -> Array:
    return read_views(path, views_at[:1])[0]


def _hand(body: Body, state: Array) -> Array:
    if (hand := body.pose(state, body.state, body.arms[0])) is None:
        raise InputError("this robot gives joints alone, and calibration needs its hand's pose. Give it `kinematics`")
    return hand.astype(float)
