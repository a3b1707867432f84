"""The driver process. It outlives a frozen or killed control loop, and brings the arm to rest.

`Franka` starts it as `python -m twoam_runtime.robots.franka.driver SOCKET_FD SETTINGS_JSON`.
"""

import contextlib
import math
import os
import re
import select
import signal
import socket
import sys
import time

import franky
import msgspec
import numpy as np

from twoam.errors import TwoamError
from twoam_runtime.robots.franka import link
from twoam_runtime.robots.franka.arm import Arm
from twoam_runtime.robots.franka.gripper import Gripper
from twoam_runtime.robots.franka.link import Order, Report, Target
from twoam_runtime.robots.franka.settings import FrankaSettings

PERIOD_S = 0.005
ARM_ANSWERS_S = 0.1
WHEELS = "https://timschneider42.github.io/franky/whl/by-robot-server-version"
# The connection is still good after one of these. franky's exceptions share no base class.
RECOVERABLE = (TwoamError, franky.ControlException, franky.CommandException, franky.InvalidMotionTypeException)


class Driver:
    def __init__(self, settings: FrankaSettings) -> None:
        self._arm = Arm(settings)
        self._gripper = _open_gripper(settings) if settings.gripper else None
        self._fault: str | None = None
        self._taken = self._finished = 0

    def step(self, order: Order | None) -> Report:
        # A link that is lost takes the gripper with it, and the arm is about to give the better explanation.
        if self._gripper and (fault := self._gripper.fault) and time.monotonic() - self._arm.measured_s < ARM_ANSWERS_S:
            raise TwoamError(fault)
        try:
            if order is not None:
                self._taken = order.number
                self._obey(order)
            self._arm.update()
        except RECOVERABLE as error:
            self._fault = self._fault or explain(error)
            self._stop()
        if not self._arm.homing:
            self._finished = self._taken
        arm, closure = self._arm, self._gripper.closure if self._gripper else 0.0
        state, tool = (*arm.pose.tolist(), closure, *arm.joints_rad.tolist()), tuple(arm.tool.tolist())
        return Report(state, tool, arm.measured_s, arm.mode, self._fault, finished=self._finished)

    def close(self) -> None:
        with contextlib.suppress(*RECOVERABLE, franky.NetworkException):  # Either has stopped the arm already.
            self._arm.halt()

    def _obey(self, order: Order) -> None:
        if order.verb == "stop":
            self._stop()
        elif order.verb == "halt":
            self._arm.halt()
        elif order.verb == "recover":
            self._fault = None
            self._arm.recover()
        elif order.verb in ("open", "close"):  # An arm that has stopped in a reflex may still have to let go.
            if self._gripper:
                self._gripper.want(float(order.verb == "close"))
        elif self._fault is not None:
            return
        elif order.verb == "home":
            self._arm.home()
        elif order.target is not None:
            self._track(order.target)

    def _track(self, target: Target) -> None:
        if not math.isfinite(target.closure or 0):
            raise TwoamError(f"the gripper's target is not finite: {target.closure}")
        self._arm.track(target.space, np.array(target.place), target.period_s)
        if self._gripper and target.closure is not None:
            self._gripper.want(target.closure)

    def _stop(self) -> None:
        if self._gripper:
            self._gripper.forget()
        self._arm.brake()


def explain(error: Exception) -> str:
    """A cause and a remedy in one line."""
    text = str(error).removeprefix("libfranka: ").strip().partition("\n")[0]
    if isinstance(error, franky.IncompatibleVersionException):
        server = re.search(r"[Ss]erver version:? (\d+)", str(error))
        version = server[1] if server else "VERSION"
        return (
            f"the arm's firmware (robot server {version}) does not match the driver. Run: pip install "
            f"--force-reinstall --no-deps franky-control --extra-index-url {WHEELS}/{version}/"
        )
    if isinstance(error, franky.RealtimeException):
        return f"{text}. The arm needs a PREEMPT_RT kernel and an rtprio limit of 99: see docs/franka.md"
    if isinstance(error, franky.NetworkException):
        return f"no link to the arm ({text}). Check the cable and `address`, and activate FCI in Desk"
    return text


def serve(loop: socket.socket, settings: FrankaSettings) -> None:
    """Carry out orders and report the state until the control loop's end of the socket closes."""
    with contextlib.closing(Driver(settings)) as driver:
        while True:
            order = None
            if select.select([loop], [], [], PERIOD_S)[0]:
                if not (packet := loop.recv(link.MAX_PACKET_BYTES)):
                    return
                order = link.decode_order(packet)
            report = driver.step(order)
            with contextlib.suppress(BlockingIOError):  # A frozen loop must not hold this one up.
                loop.send(link.encode(report), socket.MSG_DONTWAIT)


def _open_gripper(settings: FrankaSettings) -> Gripper:
    try:
        return Gripper(franky.Gripper(settings.address), settings.grasp_force_n)
    except franky.NetworkException as error:
        raise TwoamError(f"the Franka Hand does not answer ({error}). Without one, set `gripper = false`") from None


def main() -> None:
    os.setpgid(0, 0)  # Ctrl-C and Ctrl-Z reach the whole foreground group, and this process has to do the braking.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    loop = socket.socket(fileno=int(sys.argv[1]))
    with contextlib.suppress(ConnectionError, SystemExit):
        try:
            serve(loop, msgspec.json.decode(sys.argv[2], type=FrankaSettings))
        except Exception as error:
            loop.send(link.encode(Report(fault=explain(error), connected=False)))
    os._exit(0)  # The gripper's threads are inside C++, which an orderly exit of the interpreter would abort.


if __name__ == "__main__":
    main()
