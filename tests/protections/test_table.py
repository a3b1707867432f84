"""The quick first step of `make test-protections`: whether its table still matches the source."""

from pathlib import Path

import pytest

from protections.table import FAULTS

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_protection_and_its_test_are_still_there(fault):
    for removal in FAULTS[fault]:
        assert (ROOT / removal.path).read_text().count(removal.text) == 1, removal
        file, name = removal.test.partition("[")[0].split("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text(), removal
