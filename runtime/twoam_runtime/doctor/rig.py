"""Checks of what the config names, through the code that a run uses. Later checks reuse what earlier ones saw."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from twoam import plugins
from twoam.embodiment import vectors
from twoam.errors import TwoamError
from twoam.files import atomic
from twoam.messages import Array, Observation
from twoam.wire.address import Address
from twoam_runtime.cameras import open_configured
from twoam_runtime.cameras.optics import configured_calibration, optics_of
from twoam_runtime.control.guard import Guard
from twoam_runtime.control.limits import Limits
from twoam_runtime.doctor.verdict import Verdict
from twoam_runtime.policy import Policy
from twoam_runtime.robots import Robot, RobotInfo, Sighted, cameras_of
from twoam_runtime.robots.fit import check_limits, fit
from twoam_runtime.robots.franka import Franka
from twoam_runtime.run.aspect import check_cameras, check_picture
from twoam_runtime.run.config import Config
from twoam_runtime.run.processes import agent_environment

WATCH_S = 1.0
"""How long a camera is watched, which also lets its exposure settle."""
DARK_LEVEL = 16
CONNECT_TIMEOUT_S = 5.0
_MODE_REMEDIES = {
    "Reflex": "Press c in twoam-run to recover",
    "UserStopped": "Release the user stop",
    "Guiding": "Let go of the guiding buttons, and put Desk in Execution mode",
}


class Rig:
    def __init__(self, config: Config, snapshots: Path) -> None:
        self._config, self._snapshots = config, snapshots
        self._info: RobotInfo | None = None
        self._sighted = False
        self._views: dict[str, Array] = {}
        self._agent_view = _stand_in_view()

    @property
    def _limits(self) -> Limits:
        return self._config.limits_over(self._info.limits if self._info else Limits())

    def robot(self) -> Verdict:
        if self._config.robot_name is None:
            if self._config.robot_options:
                return Verdict("FAIL", 'the config does not say which. Add name = "franka" under [robot]')
            return Verdict("skip", "the config names none")
        with closing(self._open_robot()) as robot:
            self._info, self._sighted, reading = robot.info, isinstance(robot, Sighted), robot.read()
            mode = robot.mode if isinstance(robot, Franka) else None
        if reading.fault is not None:
            return Verdict("FAIL", reading.fault)
        if mode not in (None, "Idle"):
            return Verdict(
                "FAIL", f"the arm is in {mode} mode. {_MODE_REMEDIES.get(mode, 'Unlock its joints in Desk')}"
            )
        body = robot.info.body
        if outside := Guard(body, self._limits, 1 / robot.info.rate_hz).position_fault(
            reading.state, body.measured(reading.state)
        ):
            return Verdict("warn", outside)
        firmware = "" if mode is None else ", its firmware matches the driver"
        hand = body.pose(reading.state, body.state, body.arms[0])
        place = "" if hand is None else ", and its hand is at ({:.3f}, {:.3f}, {:.3f}) m".format(*hand)
        return Verdict("ok", f"{robot.info.name} answers{firmware}{place}")

    def camera(self, name: str) -> Verdict:
        if not self._config.cameras:
            if self._sighted or self._config.robot_name is None:
                return Verdict("skip", "the config needs no cameras")
            return Verdict("FAIL", f"the config has no [cameras.{name}]. docs/cameras.md shows how to add it")
        table, real = self._config.cameras[name], self._info is not None and not self._info.simulated
        with closing(open_configured(name, table, time.monotonic, real)) as camera:
            configured_calibration(name, table, optics_of(camera, table))
            times_s, oldest_s, end_s = set(), 0.0, time.monotonic() + WATCH_S
            while time.monotonic() < end_s:
                if (frame := camera.latest()) is None:
                    raise TwoamError("the camera opened without a frame. Report it to the plug-in's author")
                times_s.add(frame.time_s)
                oldest_s = max(oldest_s, time.monotonic() - frame.time_s)
                self._views[name] = frame.image
                time.sleep(0.005)
        image, path = self._views[name], self._snapshots / f"{name}.png"
        with atomic(path) as draft:
            Image.fromarray(image).save(draft)
        rate_hz = (len(times_s) - 1) / WATCH_S
        text = f"{image.shape[1]} × {image.shape[0]} at {rate_hz:.0f} Hz, up to {1e3 * oldest_s:.0f} ms old, in {path}"
        if oldest_s > self._limits.frame_age_s:
            return Verdict("FAIL", f"{text}. That is over frame_age_s: raise `fps`, or give it a USB bus of its own")
        if image.max() < DARK_LEVEL:
            return Verdict("warn", f"{text}. The picture is black: check the lens cap and the light")
        return Verdict("ok", text)

    def policy(self) -> Verdict:
        settings = self._config.policy
        if settings.bundle is not None:
            if not Path(settings.bundle).exists() and "/" not in settings.bundle:
                return Verdict("FAIL", f"there is no {settings.bundle}. Run: twoam-export --ckpt FILE")
            policy = Policy.load(settings.bundle, settings.engine, settings.threads)
        elif settings.address is not None:
            declared = {} if settings.openpi is None else {"declaration": settings.openpi}
            policy = Policy.connect(settings.address, keys=settings.keys, **declared)
        else:
            return Verdict("FAIL", "the config names none. Set `bundle` or `address` under [policy]")
        with policy:
            contract = policy.contract
            names = self._config.cameras or contract.cameras
            views = contract.select({name: self._views.get(name, _stand_in_view()) for name in names}, "[cameras]")
            for name, picture in self._views.items():
                check_picture(contract, name, picture, (self._config.cameras or {})[name])
            self._agent_view = views[contract.cameras[0]]
            chunk_s = statistics.median(_time_chunk(policy, views, shift) for shift in range(3))
        text = f"{policy.description}, {1e3 * chunk_s:.0f} ms a chunk"
        if self._info is not None:
            with closing(self._open_robot()) as robot:
                fit(robot, contract)
                if isinstance(robot, Sighted) and not self._config.cameras:
                    check_cameras(contract, cameras_of(robot))
                check_limits(self._config.limits_over(robot.info.limits), robot.info)
        elif self._config.robot_name is not None:
            text += "; whether it fits the robot is checked once that answers"
        if chunk_s > (half_s := contract.horizon / contract.rate_hz / 2):
            remedy = "Use a GPU, a narrower --precision, or smaller camera frames over a network"
            return Verdict("warn", f"{text}. Above {1e3 * half_s:.0f} ms the arm pauses between chunks. {remedy}")
        return Verdict("ok", text)

    def agent(self) -> Verdict:
        agent = self._config.agent
        name = (agent.name or "").strip()
        if "://" in name:
            return _reach(Address.parse(name, "tcp", "ipc"))
        if name.lower() not in ("", "vlm") or not (name or "url" in agent.options):
            return Verdict("skip", "the config names no VLM")
        if "url" not in agent.options:
            return Verdict("warn", "the config does not say where the VLM is. Set `url` under [agent.options]")
        options = {"instruction": agent.instruction, "hints": agent.hints} | agent.options | {"memory": None}
        drawing = self._snapshots / "agent_probe.png"
        with tempfile.TemporaryDirectory() as scratch:  # The Agent is a process of its own here too.
            Image.fromarray(self._views.get("agent_view", self._agent_view)).save(picture := Path(scratch, "view.png"))
            arguments = [f"--probe={picture}", f"--out={drawing}"]
            command = [sys.executable, "-m", "twoam_agent.cli", "--plugin=vlm", *arguments]
            env = os.environ | agent_environment(options)
            probe = subprocess.run(command, env=env, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if probe.returncode != 0:
            return Verdict("FAIL", probe.stderr.strip().rpartition("\n")[2].removeprefix("error: "))
        return Verdict("ok", f"the VLM answered {probe.stdout.strip()}, drawn in {drawing}")

    def _open_robot(self) -> Robot:
        return plugins.find("robot", str(self._config.robot_name))(self._config.robot_options, time.monotonic)


def _time_chunk(policy: Policy, views: dict[str, Array], shift: int) -> float:
    """The views are shifted, because a policy reuses its work on views that it has seen."""
    images = {name: np.roll(view, shift, axis=1) for name, view in views.items()}
    observation = Observation(images=images, state=vectors.at_home(policy.contract.state))
    began_s = time.monotonic()
    policy.predict(observation, "pick up the object")
    return time.monotonic() - began_s


def _reach(address: Address) -> Verdict:
    """Connect and no more: a real round would enter a running Agent's memory."""
    if address.scheme != "tcp":
        return Verdict("skip", f"{address} is not on a network")
    try:
        socket.create_connection((address.host, address.port), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        return Verdict("FAIL", f"cannot reach {address} ({error}). Start twoam-agent there with --bind and --keys")
    return Verdict("ok", f"something listens at {address}")


def _stand_in_view() -> Array:
    """A red block on a grey table, for when there is no camera."""
    view = np.full((256, 256, 3), 170, np.uint8)
    view[140:190, 60:110] = (200, 30, 30)
    return view
