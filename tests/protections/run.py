"""Takes each protection out of a copy of the source in turn, and requires its test to fail: `make test-protections`."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click
from table import FAULTS

from twoam.cli import command

ROOT = Path(__file__).resolve().parents[2]
TESTS_FAILED = 1


def copy_checkout(folder):
    """With links to the environments, and to the data that lies beside a checkout."""
    copy = folder / "main"
    names = subprocess.check_output(
        ["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(lambda name: (ROOT / name).is_file(), names.splitlines()):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    for environment in ROOT.glob(".venv*"):
        (copy / environment.name).symlink_to(environment)
    (folder / "shared").symlink_to(ROOT.parent / "shared")
    return copy


def run_test(copy, test):
    """pytest's exit status, and its line about the first failure or else its last."""
    sources = [marker.parents[1] for marker in copy.glob("*/twoam*/py.typed")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sources)), "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-m", "", f"tests/{test}"]
    if "pytest.mark.franka" in (copy / "tests" / test.partition("::")[0]).read_text():
        command = ["tests/franka/run.sh", "-k", test.partition("::")[2]]
    result = subprocess.run([*command, "-qx", "--tb=short"], cwd=copy, env=environment, capture_output=True, text=True)
    lines = (result.stderr + result.stdout).splitlines()
    return result.returncode, next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])


def check(copy, removal):
    """Whether the test passes with the protection and fails without it, and pytest's words."""
    status, words = run_test(copy, removal.test)
    if status or "passed" not in words:
        return False, f"it does not pass to begin with: {words}"
    path = copy / removal.path
    original = path.read_text()
    path.write_text(original.replace(removal.text, removal.replacement))
    status, words = run_test(copy, removal.test)
    path.write_text(original)
    return status == TESTS_FAILED, words


@command("tests/protections/run.py")
@click.argument("only", nargs=-1)
def main(only):
    """Check the faults whose names hold any of the words ONLY, or all of them."""
    only, results = only or [""], []
    with tempfile.TemporaryDirectory() as scratch:
        copy = copy_checkout(Path(scratch))
        for fault, removals in FAULTS.items():
            for removal in removals if any(words in fault for words in only) else ():
                caught, words = check(copy, removal)
                results.append(caught)
                print(f"{'caught' if caught else 'MISSED'}: {fault}, in {removal.path}\n    {words[:150]}", flush=True)
    print(f"{sum(results)} of {len(results)} removals were caught")
    return int(not (results and all(results)))


if __name__ == "__main__":
    sys.exit(main())
