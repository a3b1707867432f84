from pathlib import Path

import pytest

DATA = Path(__file__).parents[3] / "shared" / "data"
STARVLA = DATA / "starvla"
needs_starvla = pytest.mark.skipif(not STARVLA.is_dir(), reason="StarVLA's test checkpoints are not in ../shared")
