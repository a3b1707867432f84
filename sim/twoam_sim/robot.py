"""LIBERO-Mem as a twoam robot: `twoam-run --robot libero`."""

import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace
from PIL import Image

from twoam import pose
from twoam.config import Settings, convert
from twoam.embodiment import POSE_AND_GRIPPER, Embodiment
from twoam.embodiment.body import Body
from twoam.errors import InputError
from twoam.libero import LIBERO, policy_state
from twoam.messages import STANDARD_VIEWS, Array
from twoam_runtime.cameras import Frame
from twoam_runtime.control.limits import Limits
from twoam_runtime.robots import Reading, RobotInfo
from twoam_sim.frames import TABLE_Z
from twoam_sim.knock import EXTRA_STEPS, Knock
from twoam_sim.layouts import paper_layout, start_at_random, start_steadied, unseen_layout
from twoam_sim.physics import RATE_HZ, Simulation
from twoam_sim.render import AGENT_VIEW, WRIST_VIEW, render
from twoam_sim.scoring import Score, Scorer
from twoam_sim.tasks import find_task
from twoam_sim.truth import Truth

LIMITS = Limits(
    # These bound the controller's goal, which jumps, and which leads the arm by 5 cm and 0.5 rad an axis at full speed.
    workspace_min_m=(0.1, -0.6, TABLE_Z - 0.06),
    workspace_max_m=(1.0, 0.6, 0.8),
    speed_m_s=4.0,
    acceleration_m_s2=200.0,
    rotation_rad_s=40.0,
    rotation_rad_s2=2000.0,
    tracking_error_m=0.3,
    tracking_error_rad=2.0,
)
OUT_OF_REACH = replace(
    # LIBERO has no guard, so no action of its own may meet a limit: the arm reaches 1.3 m, and a goal leads by 9 cm.
    LIMITS,
    workspace_min_m=(-2, -2, -2),
    workspace_max_m=(2, 2, 2),
    speed_m_s=100,
    acceleration_m_s2=10_000,
    rotation_rad_s=100,
    rotation_rad_s2=10_000,
    tracking_error_m=1,
    tracking_error_rad=4,
)
PAPER_SIDE = 224
_NO_TURN_RAD = 1e-12

Index = Annotated[int, Meta(ge=0)]


class LiberoOptions(Settings, frozen=True, kw_only=True):
    task: int = 8
    seed: Index = 0
    episode: Index = 0
    """Which of the seed's layouts, or of the official unseen ones."""
    layouts: str | None = None
    """A LIBERO-Mem checkout, for its start states."""
    image_size: Annotated[int, Meta(ge=16, le=2048)] = 256
    stock_look: bool | None = None
    """Draw LIBERO's full meshes with antialiasing, which is several times slower. None goes by the policy."""
    blank_images: bool = False
    """Show black images, as a control."""
    # An unset field is not written, so it changes no stored evaluation's conditions.
    paper: bool | UnsetType = UNSET
    """The 2AM authors' protocol: any of the official start states, steadied, and views shrunk to 224 pixels."""
    disturb: bool | UnsetType = UNSET
    """Knock the object from the hand once."""

    def __post_init__(self) -> None:
        if self.paper is True and self.layouts is None:
            raise InputError("`paper` needs the official start states. Give `layouts` a LIBERO-Mem checkout")


def official_layout(options: LiberoOptions) -> Array:
    choose = paper_layout if options.paper is True else unseen_layout
    return choose(Path(str(options.layouts)), find_task(options.task), options.episode)


def needs_stock_look(embodiment: Embodiment) -> bool:
    """Only a policy with twoam's own views and actions can have learnt from its lighter meshes."""
    return embodiment.stock_look or (embodiment.cameras, embodiment.action) != (STANDARD_VIEWS, POSE_AND_GRIPPER)


class LiberoWorld:
    info = RobotInfo("libero", simulated=True, limits=LIMITS, rate_hz=RATE_HZ)
    _target: Array

    def __init__(self, options: LiberoOptions, now: Callable[[], float]) -> None:
        self.options, self.task, self._now = options, find_task(options.task), now
        self._stock_look = options.paper is True if options.stock_look is None else options.stock_look
        self._as_robosuite = False
        self.simulation = Simulation(self.task.scene, self._stock_look)
        self.cameras = (_View(self, AGENT_VIEW, now), _View(self, WRIST_VIEW, now))
        self._published: Any = None
        if options.disturb is True:
            self.task = dataclasses.replace(self.task, horizon=self.task.horizon + EXTRA_STEPS)
        if options.layouts is None:
            rng = np.random.default_rng([options.seed, options.task, options.episode])
            self._layout = start_at_random(self.simulation, rng)
            self._begin()
        else:
            self._layout = official_layout(options)
            self.reset()

    @property
    def instruction(self) -> str:
        return self.task.instruction

    @property
    def finished(self) -> bool:
        return self.steps >= self.task.horizon

    @property
    def score(self) -> Score:
        return self._scorer.score

    @property
    def agent_options(self) -> dict[str, Any]:
        if self._published is None:
            self._published = tempfile.NamedTemporaryFile(prefix="twoam-truth-")  # noqa: SIM115 (`close` closes it)
            self._publish()
        seed = [self.options.seed, self.options.episode]
        return {"task": self.task.number, "truth_file": self._published.name, "seed": seed}

    @property
    def knocked(self) -> bool:
        return self._knock.struck

    def truth(self) -> Truth:
        return self.simulation.truth()

    def adapt(self, embodiment: Embodiment) -> None:
        """A policy with LIBERO's own state, actions or images gets them just as LIBERO would give and take them."""
        self._as_robosuite = embodiment.action == LIBERO.action
        extra = LIBERO.state if set(embodiment.state) & set(LIBERO.state) else ()
        limits = OUT_OF_REACH if self._as_robosuite else LIMITS
        self.info = dataclasses.replace(self.info, limits=limits, body=Body(state=POSE_AND_GRIPPER + extra))
        by_policy = self.options.stock_look is None and self.options.paper is not True
        if by_policy and self._stock_look != needs_stock_look(embodiment):
            self._stock_look = not self._stock_look
            self.simulation = Simulation(self.task.scene, self._stock_look)
            self.reset()

    def extend_horizon(self, factor: int) -> None:
        self.task = dataclasses.replace(self.task, horizon=factor * self.task.horizon)

    def read(self) -> Reading:
        state = self.simulation.state
        if self.info.body.state != POSE_AND_GRIPPER:
            state = np.concatenate([state, policy_state(*self.simulation.sensors)])
        return Reading(state.astype(np.float32), self._now())

    def send(self, target: Array) -> None:
        last, self._target = self._target, np.array(target, dtype=float)
        if (
            self._as_robosuite
            and pose.angle(target[pose.QUAT], self.read().state[pose.QUAT].astype(float)) < _NO_TURN_RAD
        ):
            self._target[pose.QUAT] = last[pose.QUAT]  # Asked for no turn at all, robosuite keeps its last goal.

    def stop(self) -> None:
        self._target = np.append(self.simulation.state[: pose.GRIPPER], self._target[pose.GRIPPER])

    def recover(self) -> None:
        """This arm has no faults of its own."""

    def home(self) -> None:
        start, home = self.simulation.state, self.simulation.home
        for share in np.linspace(0, 1.5, 3 * RATE_HZ).clip(max=1):
            self._target[pose.XYZ] = start[pose.XYZ] + share * (home - start)[pose.XYZ]
            self._target[pose.QUAT] = pose.slerp(start[pose.QUAT], home[pose.QUAT], share)
            self.advance()

    def advance(self) -> None:
        self.simulation.step(self._target)
        if self.options.disturb is True and self.score.credited >= self._knocked_move:
            self._knock.step(self.simulation)
        if not self.finished:
            self._scorer.step(self.simulation.holds)
        self.steps += 1
        self._changed()

    def reset(self) -> None:
        (start_steadied if self.options.paper is True else Simulation.start)(self.simulation, self._layout)
        self._begin()

    def summary(self) -> str:
        return f"LIBERO-Mem T{self.task.number}: {self.score}, after {self.steps} of {self.task.horizon} steps"

    def close(self) -> None:
        if self._published is not None:
            self._published.close()
            self._published = None

    def _begin(self) -> None:
        self.steps, self._scorer = 0, Scorer(self.task)
        rng = np.random.default_rng([self.options.seed, self.options.task, self.options.episode, 2])
        self._knocked_move, self._knock = int(rng.integers(self.score.subgoals)), Knock(rng)
        self._target = np.append(self.simulation.state[: pose.GRIPPER], 0)
        self._changed()

    def _changed(self) -> None:
        for camera in self.cameras:
            camera.forget()
        if self._published is not None:
            self._publish()

    def _publish(self) -> None:
        os.pwrite(self._published.fileno(), self.truth().pack().tobytes(), 0)  # In place: the size never changes.


class _View:
    """A camera that draws at most once a step, and only when asked."""

    def __init__(self, world: LiberoWorld, name: str, now: Callable[[], float]) -> None:
        self._world, self._options, self._name, self._now = world, world.options, name, now
        self._image: Array | None = None

    @property
    def captured_s(self) -> float:
        return self._now()  # The world stands still between steps, so its picture never ages.

    def latest(self) -> Frame:
        size = self._options.image_size
        if self._image is None:
            blank = self._options.blank_images
            self._image = (
                np.zeros((size, size, 3), np.uint8) if blank else render(self._world.simulation, self._name, size)
            )
            if self._options.paper is True:
                small = Image.fromarray(self._image).resize((PAPER_SIDE, PAPER_SIDE), Image.Resampling.BILINEAR)
                self._image = np.asarray(small)
        return Frame(self._image, self._now())

    def forget(self) -> None:
        self._image = None

    def close(self) -> None:
        """The renderer is shared, and lasts as long as the process."""


def open_robot(options: Mapping[str, Any], now: Callable[[], float]) -> LiberoWorld:
    return LiberoWorld(convert(dict(options), LiberoOptions, "[robot]"), now)
