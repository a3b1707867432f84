"""The `[robot]` table for a Franka arm."""

import math
from typing import Annotated

from msgspec import Meta

from twoam.config import Settings
from twoam.errors import InputError
from twoam.wire.address import is_loopback
from twoam_runtime.robots.franka.ranges import JOINT_MAX_RAD, JOINT_MIN_RAD

READY_RAD = (0.0, -math.pi / 4, 0.0, -3 * math.pi / 4, 0.0, math.pi / 2, math.pi / 4)
JOINT_STIFFNESS_NM_RAD = (600.0, 600.0, 600.0, 600.0, 250.0, 150.0, 50.0)
"""As in libfranka's example of joint impedance control."""

EachJoint = Meta(min_length=7, max_length=7)
JointStiffness = Annotated[float, Meta(ge=5, le=1200)]


class FrankaSettings(Settings, frozen=True, kw_only=True):
    address: str = ""
    simulator: bool = False
    gripper: bool = True
    home_rad: Annotated[tuple[float, ...], EachJoint] = READY_RAD
    stiffness_n_m: Annotated[float, Meta(ge=100, le=3000)] = 2500.0
    stiffness_nm_rad: Annotated[float, Meta(ge=5, le=150)] = 50.0
    joint_stiffness_nm_rad: Annotated[tuple[JointStiffness, ...], EachJoint] = JOINT_STIFFNESS_NM_RAD
    push_force_n: Annotated[float, Meta(ge=1, le=100)] = 30.0
    """The most that the spring pulls with along each axis, however far the target is."""
    collision_force_n: Annotated[float, Meta(ge=1, le=100)] = 40.0
    collision_torque_nm: Annotated[float, Meta(ge=1, le=87)] = 30.0
    grasp_force_n: Annotated[float, Meta(ge=20, le=70)] = 40.0

    def __post_init__(self) -> None:
        if not self.address.strip():
            raise InputError("`address` is not set, and has no default. Set it to the control box's IP address")
        if self.simulator and not is_loopback(self.address):
            raise InputError(
                f"`simulator = true` lifts the checks that protect a real arm, so it needs a loopback `address` "
                f"such as 127.0.0.1, not {self.address}"
            )
        if self.push_force_n >= self.collision_force_n:
            raise InputError("`push_force_n` must be below `collision_force_n`, or every touch ends in a reflex")
        for joint, (low, angle, high) in enumerate(zip(JOINT_MIN_RAD, self.home_rad, JOINT_MAX_RAD, strict=True), 1):
            if not low <= angle <= high:
                raise InputError(f"`home_rad` puts joint {joint} at {angle}, outside {low} to {high} radians")
