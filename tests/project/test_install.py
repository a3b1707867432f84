"""What a user gets from a wheel or a git URL, in clean environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet", "--system-certs"]
CLEAN = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
PINS = ["--constraint", ROOT / "constraints.txt"]
LOAD_WITH_AND_WITHOUT_VNNI = """
import sys
from twoam_runtime import Policy
from twoam_runtime.engines import vnni
Policy.load(sys.argv[1]).close()
vnni.suits_this_cpu = lambda: False
Policy.load(sys.argv[1]).close()
"""


def run(*command, cwd, status=0, **options):
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def environment(folder, python, *requirements):
    run(*UV, "venv", "--python", python, folder / "venv", cwd=folder)
    run(*UV, "pip", "install", "--python", folder / "venv", *requirements, cwd=folder)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def bundle(wheel, tmp_path_factory):
    """Exported by the installed wheel. torch comes through pip, whose configuration may name a CPU build."""
    folder = tmp_path_factory.mktemp("full")
    bin_folder = environment(folder, sys.executable, f"twoam[cpu] @ {wheel.as_uri()}", *PINS)
    pip = [sys.executable, "-m", "pip", "--python", bin_folder / "python", "install", "--no-compile", "--no-deps"]
    run(*pip, f"torch=={torch.__version__.partition('+')[0]}", cwd=folder)
    run(
        *UV, "pip", "install", "--python", bin_folder / "python", f"twoam[export] @ {wheel.as_uri()}", *PINS, cwd=folder
    )
    run(bin_folder / "twoam-export", "--ckpt", "starter", cwd=folder)
    return folder / "model.twoam"


def test_the_wheel_is_typed_and_carries_the_starter(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert len([name for name in names if name.endswith("/py.typed")]) == 8
    assert "twoam_model/starter.pt" in names


def serves_without_torch(bin_folder, bundle, folder):
    run(bin_folder / "twoam-bench", "--bundle", bundle, "--calls", 10, "--no-peers", "--json", "r.json", cwd=folder)
    report = json.loads((folder / "r.json").read_text())
    assert report["latency_ms"]["expert"]["calls"] == 10 and "torch" not in report["conditions"]["versions"]
    moving = [
        "--robot",
        "ideal",
        "--say",
        "pick up the bowl",
        "--armed",
        "--seconds",
        1,
        "--set",
        "limits.tick_gap_s=5",
    ]
    assert "moving" in run(bin_folder / "twoam-run", "--bundle", bundle, *moving, cwd=folder, input="")
    refusal = run(bin_folder / "twoam-export", "--ckpt", "starter", cwd=folder, status=1)
    assert 'pip install ".[export]"' in refusal and "Traceback" not in refusal


@pytest.mark.parametrize("version", ["3.10", "3.12", "3.13"])
def test_the_wheel_serves_on_every_python(wheel, bundle, exported, tmp_path, version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    python = next(pyenv.glob(f"versions/{version}.*/bin/python"), None) or shutil.which(f"python{version}")
    if python is None:
        pytest.skip(f"Python {version} is not installed")
    bin_folder = environment(tmp_path, python, f"twoam[cpu] @ {wheel.as_uri()}")
    serves_without_torch(bin_folder, bundle, tmp_path)
    int8 = exported("--ckpt", "random:tiny", "--samples", 1, "--device", "cpu", "--precision", "int8")
    run(bin_folder / "python", "-c", LOAD_WITH_AND_WITHOUT_VNNI, int8, cwd=tmp_path)


def test_a_git_url_installs(bundle, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    bin_folder = environment(tmp_path, sys.executable, f"twoam[cpu] @ git+{ROOT.as_uri()}")
    serves_without_torch(bin_folder, bundle, tmp_path)
    assert list(bin_folder.parent.glob("lib/*/site-packages/twoam_model/starter.pt"))
