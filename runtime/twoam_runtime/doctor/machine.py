"""Checks of this computer. What the config does not need of it is skipped."""

import contextlib
import os
import re
import resource
import subprocess
from pathlib import Path
from typing import get_args

import psutil

from twoam.bundle import Bundle, EngineName
from twoam.errors import TwoamError
from twoam_runtime.doctor.verdict import Verdict
from twoam_runtime.engines import driver, gpu
from twoam_runtime.run.config import Config

ROOT = Path("/")
JETPACK_OF_L4T = {36: 6, 38: 7, 39: 7}
LEAST_TENSORRT = (10, 3)
SPARE_BYTES = 1e9
"""For the processes themselves, beside the weights."""


class Machine:
    def __init__(self, config: Config) -> None:
        self._drives_arm = config.robot_name == "franka" and config.robot.get("simulator") is not True
        self._tegra = _read("etc/nv_tegra_release")
        self._bundle: Bundle | None = None
        if config.policy.bundle is not None:
            with contextlib.suppress(TwoamError, OSError):  # The policy's check reports it.
                self._bundle = Bundle.open(config.policy.bundle, verify=False)
        engine = config.policy.engine
        self._engine = self._bundle.manifest.engine if self._bundle and engine == "auto" else engine
        self._on_gpu = self._engine == "tensorrt" or (
            self._bundle is not None and self._bundle.manifest.device == "cuda"
        )

    def gpu(self) -> Verdict:
        found = gpu.require_gpu("the bundle") if self._on_gpu else gpu.find_gpu()
        if found is None:
            return Verdict("skip", "none is visible to cuda-bindings, and the config needs none here")
        text = f"{found.name}, SM {found.sm}"
        if self._bundle and not self._on_gpu:
            return Verdict("warn", f"{text}, but the bundle runs on the CPU. Export it with --engine tensorrt")
        if self._bundle and found.sm < gpu.LEAST_SM[precision := self._bundle.manifest.precision]:
            return Verdict("FAIL", f"{text}, which has no {precision}. Export the bundle with --gpu sm{found.sm}")
        return Verdict("ok", text)

    def driver(self) -> Verdict:
        if (cuda := driver.driver_cuda()) is None:
            return Verdict("skip", "cuda-bindings finds no NVIDIA driver")
        try:
            # Until a GPU bundle is named, TensorRT stands for the engine that an export would choose.
            driver.check_driver(self._engine if self._on_gpu and self._engine in get_args(EngineName) else "tensorrt")
        except TwoamError as error:
            return Verdict("FAIL" if self._on_gpu else "warn", str(error))
        return Verdict("ok", f"it runs CUDA {cuda[0]}.{cuda[1]}, which suits the installed libraries")

    def jetpack(self) -> Verdict:
        if self._tegra is None:
            return Verdict("skip", "this is not a Jetson")
        release = re.search(r"R(\d+) \(release\), REVISION: ([\d.]+)", self._tegra)
        if release is None or int(release[1]) > max(JETPACK_OF_L4T):
            return Verdict("warn", "twoam does not know this release. It is written for JetPack 6 and 7")
        linux = f"Jetson Linux {release[1]}.{release[2]}"
        if int(release[1]) not in JETPACK_OF_L4T:
            return Verdict("FAIL", f"{linux} is older than JetPack 6. Flash JetPack 6.2 or later")
        return Verdict("ok", f"JetPack {JETPACK_OF_L4T[int(release[1])]} ({linux})")

    def tensorrt(self) -> Verdict:
        if self._engine != "tensorrt" and self._tegra is None:
            return Verdict("skip", "the config does not use it here")
        cuda = driver.driver_cuda()
        suffix = "-cu12" if cuda and cuda[0] == 12 else ""
        if not gpu.has_tensorrt():
            on_jetson = "sudo apt install nvidia-jetpack, and make the virtual environment with --system-site-packages"
            remedy = on_jetson if self._tegra else f'pip install ".[gpu{suffix}]" in the twoam checkout'
            return Verdict("FAIL", f"Python does not find it. Run {remedy}")
        remedy = "Install JetPack 6.2 or later" if self._tegra else f"Run pip install --upgrade tensorrt{suffix}"
        try:
            trt = gpu.tensorrt()
        except ImportError as error:
            return Verdict("FAIL", f"it does not load ({error}). {remedy}")
        text = f"{trt.__name__} {trt.__version__}"
        if trt.__name__ == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < LEAST_TENSORRT:
            return Verdict("FAIL", f"{text} is older than 10.3. {remedy}")
        return Verdict("ok", text)

    def power_mode(self) -> Verdict:
        if self._tegra is not None:
            return _jetson_power_mode()
        governor = _read("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
        if governor is None:
            return Verdict("skip", "this machine does not scale its CPU's frequency")
        if self._drives_arm and governor != "performance":
            remedy = "Run: sudo cpupower frequency-set -g performance"
            return Verdict("warn", f"the CPU governor is {governor}, which can make the arm's packets late. {remedy}")
        return Verdict("ok", f"the CPU governor is {governor}")

    def memory(self) -> Verdict:
        needed = SPARE_BYTES
        if self._bundle is not None:
            needed += sum(self._bundle.path(file).stat().st_size for file in self._bundle.manifest.files)
        name, free = "memory", psutil.virtual_memory().available
        if self._on_gpu and self._tegra is None:  # A Jetson's GPU shares the CPU's memory.
            mib = _output("nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits").split()
            if mib and mib[0].isdigit():
                name, free = "GPU memory", int(mib[0]) << 20
        text = f"{free / 1e9:.1f} GB of {name} are free, and about {needed / 1e9:.1f} GB are needed"
        if free < needed:
            return Verdict("FAIL", f"{text}. Close other programs, or export at a narrower --precision")
        return Verdict("ok", text)

    def real_time(self) -> Verdict:
        if not self._drives_arm:
            return Verdict("skip", "the config drives no real Franka from here")
        problems = []
        if _read("sys/kernel/realtime") != "1":  # What libfranka looks at.
            problems.append("the kernel is not PREEMPT_RT. Boot one, such as Ubuntu Pro's realtime-kernel")
        if os.geteuid() != 0 and 0 <= resource.getrlimit(resource.RLIMIT_RTPRIO)[0] < 99:
            remedy = "Add `USER - rtprio 99` to /etc/security/limits.conf, with your user name, and log in again"
            problems.append(f"this user may not run at priority 99. {remedy}")
        return Verdict("FAIL", "; and ".join(problems)) if problems else Verdict("ok", "PREEMPT_RT, priority 99")


def _jetson_power_mode() -> Verdict:
    mode = re.search(r"NV Power Mode: *(\S+)", _output("nvpmodel", "-q"))
    if mode is None:
        return Verdict("warn", "nvpmodel did not name the mode. Check that `sudo nvpmodel -q` says MAXN")
    # The fastest mode's number differs from module to module.
    fastest = re.findall(r"^< POWER_MODEL ID=(\d+) NAME=(MAXN\w*)", _read("etc/nvpmodel.conf") or "", re.MULTILINE)
    if mode[1].startswith("MAXN") or not fastest:
        return Verdict("ok", mode[1])
    return Verdict("warn", f"{mode[1]} slows the model. Run: sudo nvpmodel -m {fastest[-1][0]} && sudo jetson_clocks")


def _read(path: str) -> str | None:
    try:
        return (ROOT / path).read_text(errors="replace").strip()
    except OSError:
        return None


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10, stdin=subprocess.DEVNULL).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
