"""`make test-protections` takes ten minutes, so this keeps its table in step with the code between runs."""

from pathlib import Path

import pytest

from protections.table import FAULTS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_protection_and_its_test_are_still_there(fault):
    for removal in FAULTS[fault]:
        assert (ROOT / removal.path).read_text().count(removal.text) == 1, removal
        file, name = removal.test.partition("[")[0].split("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text(), removal
