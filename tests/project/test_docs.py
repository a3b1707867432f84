"""The docs' examples run, their links lead somewhere, and every command explains itself without loading a model."""

import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^(<!-- not run: .+ -->\n)?```(sh|python)\n((?:.*\n)*?)```$", re.MULTILINE)
COMMANDS = [entry for entry in distribution("twoam").entry_points if entry.group == "console_scripts"]


def examples(page):
    return [(language, code) for excuse, language, code in BLOCK.findall(page.read_text()) if not excuse]


@pytest.mark.parametrize("page", filter(examples, PAGES), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, starter_bundle, tmp_path):
    (tmp_path / "model.twoam").symlink_to(starter_bundle)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in examples(page):
        command = [sys.executable, "-c", code] if language == "python" else ["bash", "-euo", "pipefail", "-c", code]
        result = subprocess.run(command, cwd=tmp_path, env=environment, input="", capture_output=True, text=True)
        assert result.returncode == 0, f"{code}\n{result.stdout}\n{result.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("entry", COMMANDS, ids=lambda entry: entry.name)
def test_help_needs_no_extra(entry):
    absent = ["torch", "transformers", "onnx", "onnxruntime", "mujoco", "av", "h5py", "franky"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from {entry.module} import main; main(['--help'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.startswith(f"Usage: {entry.name}"), result.stderr
