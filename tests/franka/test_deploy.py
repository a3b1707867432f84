import configparser
import importlib
import shlex
from pathlib import Path

import pytest

UNITS = sorted((Path(__file__).parents[2] / "deploy").glob("*.service"))


@pytest.mark.parametrize("path", UNITS, ids=lambda path: path.name)
def test_a_unit_starts_its_command_with_options_that_exist(path):
    unit = configparser.ConfigParser()
    unit.read(path)
    program, *arguments = shlex.split(unit["Service"]["ExecStart"])
    assert Path(program).name == path.stem
    command = importlib.import_module(f"twoam_runtime.cli.{path.stem.removeprefix('twoam-')}")
    assert not command.main.make_context(path.stem, arguments).params.get("armed")
