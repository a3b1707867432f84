"""The Franka FR3 and Panda.

The driver is a process of its own. So a call that blocks in libfranka delays no tick, real-time priority stays out of
the control loop and its children, and something is left to brake the arm when the loop is frozen or killed.
"""

import contextlib
import importlib.util
import itertools
import platform
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from twoam.config import convert
from twoam.embodiment import POSE_AND_GRIPPER, Embodiment, Gripper, Joints, vectors
from twoam.embodiment.body import Body
from twoam.errors import TwoamError
from twoam.messages import Array
from twoam.pose import XYZ
from twoam_runtime.robots import Reading, RobotInfo
from twoam_runtime.robots.franka import kinematics, link
from twoam_runtime.robots.franka.link import Order, Report, Target
from twoam_runtime.robots.franka.ranges import default_limits
from twoam_runtime.robots.franka.settings import FrankaSettings
from twoam_runtime.robots.franka.spaces import SPACES, SpaceName

SLOWEST_HZ, FASTEST_HZ = 5.0, 50.0
HOME_PATH_POINTS = 500
CONNECT_TIMEOUT_S = 15.0
ORDER_TIMEOUT_S = 60.0
EXIT_TIMEOUT_S = 3.0


def open_robot(options: Mapping[str, Any], now: Callable[[], float]) -> "Franka":
    settings = convert(dict(options), FrankaSettings, "[robot]")
    if importlib.util.find_spec("franky") is None:
        if platform.machine() != "x86_64":
            raise TwoamError("the Franka driver runs on x86-64 only. Put the arm on a PC: see docs/jetson.md")
        raise ModuleNotFoundError(name="franky")
    return Franka(settings, now)


class Franka:
    """A `Robot` that is `Adaptable`, `PlansHome` and `GripsAlone`. Control of the arm starts with the first `send`."""

    def __init__(self, settings: FrankaSettings, now: Callable[[], float]) -> None:
        self._settings, self._now = settings, now
        self._driver = _DriverProcess(settings)
        self._tool = self._driver.report.tool
        self._chain = kinematics.with_end_effector(np.array(self._tool))
        self.adapt(Embodiment())

    def adapt(self, embodiment: Embodiment) -> None:
        tracks_joints = any(isinstance(part, Joints) for part in embodiment.action)
        self._space: SpaceName = "joints" if tracks_joints else "pose"
        target = (SPACES[self._space].part, *[Gripper()] * (Gripper() in vectors.standard(embodiment.action)))
        if tracks_joints or any(isinstance(part, Joints) for part in embodiment.state):
            body = Body(state=(*POSE_AND_GRIPPER, SPACES["joints"].part), target=target, kinematics={"": self._chain})
        else:
            body = Body(target=target)
        rate_hz = min(max(embodiment.rate_hz, SLOWEST_HZ), FASTEST_HZ)
        self.info = RobotInfo("franka", self._settings.simulator, default_limits(), rate_hz, body=body)

    @property
    def mode(self) -> str:
        """The arm's own word for its state, such as Idle, Guiding, Reflex or UserStopped."""
        return self._driver.report.mode

    def read(self) -> Reading:
        report = self._driver.report
        age_s = time.monotonic() - report.monotonic_s
        return Reading(np.array(report.state[: vectors.width(self.info.body.state)]), self._now() - age_s, report.fault)

    def send(self, target: Array) -> None:
        values, width = tuple(target.tolist()), SPACES[self._space].part.width
        closure = values[width] if len(values) > width else None
        self._driver.post("track", Target(self._space, values[:width], closure, 1 / self.info.rate_hz))

    def grip(self, closure: float) -> None:
        self._driver.post("close" if closure > 0.5 else "open")

    def stop(self) -> None:
        self._driver.post("stop")

    def recover(self) -> None:
        if not self._driver.report.connected:
            self._driver.close()
            self._driver = _DriverProcess(self._settings)
        if self._driver.report.tool != self._tool:  # The guard would keep the old one inside the workspace.
            raise TwoamError("the end effector was changed in Desk. Quit, and start the run again")
        self._driver.call("recover")

    def home_path(self) -> Array:
        self._driver.call("halt")
        start_rad = self._driver.report.state[-kinematics.JOINTS :]
        return self._chain.pose(np.linspace(start_rad, self._settings.home_rad, HOME_PATH_POINTS))[:, XYZ]

    def home(self) -> None:
        self._driver.call("home")

    def close(self) -> None:
        self._driver.close()


class _DriverProcess:
    """One connection to the arm, and its newest report."""

    def __init__(self, settings: FrankaSettings) -> None:
        self.report = Report()
        self._numbers = itertools.count(1)
        self._reported = threading.Condition()
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            arguments = [str(theirs.fileno()), msgspec.json.encode(settings).decode()]
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__name__}.driver", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._listener = threading.Thread(target=self._listen, name="franka", daemon=True)
        self._listener.start()
        try:
            if not self._wait(lambda: bool(self.report.state), CONNECT_TIMEOUT_S):
                problem = self.report.fault or "no answer. Check the cable and `address`, and activate FCI in Desk"
                raise TwoamError(f"cannot use the Franka at {settings.address}: {problem}")
        except BaseException:
            self._process.kill()  # It has not moved anything yet.
            self.close()
            raise

    def post(self, verb: link.Verb, target: Target | None = None) -> int:
        """Send an order without waiting. A driver that is frozen or gone shows in `report`."""
        order = Order(next(self._numbers), verb, target)
        with contextlib.suppress(OSError):
            self._socket.send(link.encode(order), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        return order.number

    def call(self, verb: link.Verb) -> None:
        number = self.post(verb)
        if not self._wait(lambda: self.report.finished >= number, ORDER_TIMEOUT_S) or self.report.fault:
            self.post("stop")
            raise TwoamError(f"the arm did not {verb}: {self.report.fault or 'it took too long'}")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It may be closed already.
            self._socket.shutdown(socket.SHUT_WR)
        try:
            self._process.wait(EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._listener.join()
        self._socket.close()

    def _wait(self, done: Callable[[], bool], timeout_s: float) -> bool:
        with self._reported:
            self._reported.wait_for(lambda: done() or not self.report.connected, timeout_s)
            return done()

    def _listen(self) -> None:
        while self.report.connected:
            try:
                packet = self._socket.recv(link.MAX_PACKET_BYTES)
            except ConnectionResetError:
                continue  # The driver left orders unread. Its last words, if any, are still to come.
            report = link.decode_report(packet) if packet else Report(fault="the driver process ended", connected=False)
            if not report.connected:  # The last known state stays, and grows old.
                report = msgspec.structs.replace(self.report, fault=report.fault, connected=False)
            with self._reported:
                self.report = report
                self._reported.notify_all()
