"""What the control loop and the driver process say to each other, one message a packet on a socket pair.

The pair is private to the two, and either end reads end-of-file the moment that the other dies.
"""

from typing import Literal

import msgspec

from twoam.messages import Message
from twoam_runtime.robots.franka.spaces import SpaceName

MAX_PACKET_BYTES = 1 << 16

Verb = Literal["track", "stop", "halt", "home", "recover", "open", "close"]
"""`stop` begins to brake, and `halt` is finished once the arm is at rest. `open` and `close` leave the arm alone."""


class Target(Message, frozen=True):
    space: SpaceName
    place: tuple[float, ...]
    closure: float | None
    """None if the policy has no gripper."""
    period_s: float


class Order(Message, frozen=True):
    number: int
    verb: Verb
    target: Target | None = None


class Report(Message, frozen=True):
    state: tuple[float, ...] = ()
    """xyz, xyzw, the gripper and the joints. Empty if the driver never reached the arm."""
    tool: tuple[float, ...] = ()
    """The end effector in the flange's frame, as xyz and xyzw."""
    monotonic_s: float = 0.0
    """When the arm last sent a new state."""
    mode: str = ""
    """libfranka's `RobotMode`."""
    fault: str | None = None
    connected: bool = True
    """False in the driver's last report."""
    finished: int = 0
    """The number of the last order that has been carried out to its end."""


encode = msgspec.msgpack.encode
decode_order = msgspec.msgpack.Decoder(Order).decode
decode_report = msgspec.msgpack.Decoder(Report).decode
