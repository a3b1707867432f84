from pathlib import Path

import pytest

from support.fuzz_targets import TARGETS, manifest_seeds
from twoam.bundle import parse_manifest


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_every_input_that_once_broke_a_parser(name):
    target, seeds = TARGETS[name]
    for data in [*seeds(), *(path.read_bytes() for path in Path(__file__).with_name("found").glob(f"{name}-*"))]:
        target(data)


def test_the_manifest_seed_is_valid_so_that_fuzzing_gets_past_the_first_check():
    assert parse_manifest(next(manifest_seeds()))[0].files
