"""What the first release stored, against what it made of that itself."""

from pathlib import Path

import numpy as np

from twoam.bundle import Bundle
from twoam.libero import BINARY_DELTAS
from twoam_runtime.cli.replay import main
from twoam_runtime.recording import Recording
from twoam_runtime.recording.replay import replay

TESTS = Path(__file__).parents[1]


def test_a_bundle_keeps_the_hash_that_recordings_and_evaluations_know_it_by():
    assert (
        Bundle.open(TESTS / "stored" / "version-1.twoam").hash
        == "d9c95e9613ded7fd5e25b783e422773cf84f4df2c765be7158efa44f7809e60f"
    )


def test_limited_deltas_with_lost_steps_and_a_reset_replay_exactly_also_once_repaired(tmp_path):
    original = TESTS / "recording" / "version_1_deltas.mcap"
    assert main([str(original), f"--repair={tmp_path / 'copy.mcap'}"]) == 0
    for recording in map(Recording, (original, tmp_path / "copy.mcap")):
        entries, rules = list(recording.entries()), recording.header.rules
        outputs = [entry.record.outputs for entry in entries]
        assert rules.contract.action == BINARY_DELTAS and rules.contract.simulator_only
        assert {output.mode for output in outputs} == {"waiting", "moving", "held"}
        assert ("reset",) in [output.routines for output in outputs] and any(output.limited for output in outputs)
        assert [entry.step.lost for entry in entries if entry.step.state] == [5]
        result = replay(entries, rules)
        assert result.targets.actions > 30 and result.targets.max_abs < 1e-12 and not result.other_decisions
        assert np.shape(next(recording.predictions()).observation.wrist_view) == (4, 4, 3)
