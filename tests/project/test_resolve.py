"""Every install that the manual shows resolves to packages that work together. Nothing is installed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version

from twoam.config import read_toml

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
PC, JETSON = "x86_64-manylinux_2_35", "aarch64-manylinux_2_35"
EXTRAS = read_toml(ROOT / "pyproject.toml")["project"]["optional-dependencies"]


def documented():
    """The extras of each `pip install ".[...]"`, and each extra alone, less the sets that a larger one covers."""
    text = "".join(page.read_text() for page in [ROOT / "README.md", ROOT / "Makefile", *ROOT.glob("docs/*.md")])
    shown = {frozenset(extras.split(",")) for extras in [*re.findall(r'"\.\[([\w,-]+)\]"', text), *EXTRAS]}
    return sorted(",".join(sorted(extras)) for extras in shown if not any(extras < other for other in shown))


def resolve(requirements, python, platform):
    command = [sys.executable, "-m", "uv", "--quiet", "--system-certs", "--no-python-downloads", "pip", "compile"]
    command += ["-", "--no-header", "--no-annotate"]
    command += ["--python-version", python, "--python-platform", platform]
    command += ["--only-binary", ":all:"] * (platform == JETSON)
    result = subprocess.run(command, input="\n".join(requirements), cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {name: Version(version) for name, version in re.findall(r"^(\S+)==(\S+)", result.stdout, re.MULTILINE)}


def cuda_majors(pins):
    named = {int(major) for name in pins for major in re.findall(r"-cu(\d\d)\b", name)}
    return named | {pins[name].major for name in ("cuda-bindings", "nvidia-cuda-runtime") if name in pins}


@pytest.mark.parametrize("python", ["3.10", "3.11", "3.12", "3.13"])
@pytest.mark.parametrize("extras", documented())
def test_on_a_pc(extras, python):
    pins, asked = resolve([f".[{extras}]"], python, PC), extras.split(",")
    # Builds of one library for two CUDA versions, or for the CPU and the GPU, overwrite each other's files.
    assert not {"onnxruntime", "onnxruntime-gpu"} <= pins.keys()
    if {"gpu", "gpu-cu12"} & set(asked):
        assert cuda_majors(pins) == {13 if "gpu" in asked else 12}
        assert ("onnxruntime-gpu" in pins) == (python != "3.10")
        assert python == "3.10" or pins["onnxruntime-gpu"] >= Version("1.24.1")  # The first to load a bf16 Gelu.


@pytest.mark.parametrize(("extras", "python", "cuda"), [("gpu-cu12", "3.10", 12), ("gpu", "3.12", 13)])
def test_on_a_jetson(extras, python, cuda):
    pins = resolve([f".[cpu,{extras}]"], python, JETSON)
    assert cuda_majors(pins) == {cuda}
    assert "pyzmq" in pins and not [name for name in pins if name.startswith(("torch", "tensorrt"))]


@pytest.mark.parametrize("project", sorted(ROOT.glob("examples/*/pyproject.toml")), ids=lambda path: path.parent.name)
def test_an_example_on_its_oldest_python(project):
    python = read_toml(project)["project"].get("requires-python", "3.10").removeprefix(">=")
    assert "pyzmq" in resolve([".", f"./examples/{project.parent.name}"], python, PC)
