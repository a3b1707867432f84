"""Calibration takes a recording that any policy made, and shows it as the exported policy would have seen it."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from support.rig import Rig
from twoam import Command, TwoamError
from twoam.embodiment import Wording, load
from twoam.spec import Contract
from twoam_export import samples
from twoam_runtime.recording import Header, Recording
from twoam_runtime.recording.writer import RecordingWriter

RECORDING = Path(__file__).parents[1] / "recording" / "version_1.mcap"


def contract(name, **fields):
    return Contract.of(load(name), image_size=(64, 64), **fields)


def test_views_state_and_points_become_the_policys_own():
    hinted = contract("libero", hints=Wording(grasp="at {x} {y}"))
    (sample,), (plain,) = (samples.read(RECORDING, each, 1) for each in (hinted, contract("libero", takes_hints=False)))
    seen, base_m = sample.observation, hinted.state[0].base_m
    recorded = next(
        each
        for each in Recording(RECORDING).predictions()
        if np.allclose(each.observation.state[:3] + base_m, seen.state[:3], atol=1e-6, rtol=0)
    )
    np.testing.assert_array_equal(seen.images["image"], recorded.observation.agent_view[:, ::-1])
    np.testing.assert_array_equal(seen.images["wrist_image"], recorded.observation.wrist_view[:, ::-1])
    turn = Rotation.from_rotvec(seen.state[3:6]).inv() * Rotation.from_quat(recorded.observation.state[3:7])
    assert turn.magnitude() < 1e-5
    assert sample.command.grasp == (1000 - recorded.command.grasp[0], recorded.command.grasp[1])
    assert plain.command == Command(recorded.command.subtask)


def test_another_robots_recording_is_refused():
    with pytest.raises(TwoamError, match="cannot calibrate this policy: 5 joints cannot be had"):
        samples.read(RECORDING, contract("so101"), 1)


def test_a_taught_recording_is_sent_to_the_trainer_for_its_commands(tmp_path):
    rules = Rig(has_policy=False, has_agent=False).rules
    RecordingWriter(tmp_path / "taught.mcap", Header(rules=rules, started_ns=0)).close()
    with pytest.raises(TwoamError, match="twoam-train CONFIG --samples"):
        samples.read(tmp_path / "taught.mcap", rules.contract, 1)
