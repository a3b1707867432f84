"""Tiny checkpoints that LeRobot and openpi themselves wrote and ran, through twoam-export and `Policy.predict`."""

import numpy as np
import pytest

from support.shared import DATA
from twoam import Command, Observation, TwoamError
from twoam.bundle import Bundle
from twoam.codec import Codec
from twoam_model.sources import open_checkpoint
from twoam_runtime import Policy

FOLDER = DATA / "families"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason=f"{FOLDER} is not here")
OPTIONS = {
    "pi05": "",
    "pi0": "",
    "smolvla": "--backbone {}/backbone",
    "pi05-lerobot0.4": "--lerobot-version 0.4 --tokenizer {}/tokenizer",
    "openpi-pi05_droid": "--openpi-config pi05_droid --tokenizer {}/tokenizer",
    "openpi-pi0_libero": "--openpi-config pi0_libero --tokenizer {}/tokenizer",
}
TOLERANCE = 5e-4
"""In units of the normalisation's scale. openpi's own sum of the flow's time in fp32 costs 1.2e-4."""


@pytest.mark.parametrize("engine", ["torch", pytest.param("onnxruntime", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_references_actions(exported, name, engine):
    options = [word.format(FOLDER / name) for word in OPTIONS[name].split()]
    bundle = exported("--ckpt", FOLDER / name, *options, "--engine", engine, "--device", "cpu", "--samples", 1)
    scale, cases = np.array(Bundle.open(bundle).manifest.spec.action_stats.scale), np.load(FOLDER / name / "cases.npz")
    cameras = {key.rpartition(".")[2]: cases[key] for key in cases if key.startswith("observation.")}
    with Policy.load(bundle) as policy:
        assert policy.contract.cameras == tuple(cameras)
        for index, task in enumerate(map(str, cases["task"])):
            seen = Observation(
                images={name: views[index] for name, views in cameras.items()}, state=cases["state"][index]
            )
            if cases["input_ids"][index, -1] >= 0:  # The reference has cut this text.
                with pytest.raises(TwoamError, match="too long"):
                    policy.predict(seen, task)
                continue
            error = np.abs(policy.predict(seen, task, cases["noise"][index]).actions - cases["actions"][index]) / scale
            print(f"{name} on {engine}, case {index}: {error.max():.1e}")
            assert error.max() < TOLERANCE


def test_a_sentencepiece_model_gives_openpis_ids():
    folder = FOLDER / "openpi-pi05_droid"
    checkpoint = open_checkpoint(
        str(folder), openpi_config="pi05_droid", tokenizer=str(folder / "paligemma_tokenizer.model")
    )
    cases, codec = np.load(folder / "cases.npz"), Codec(checkpoint.spec)
    for task, state, ids in zip(cases["task"], cases["state"], cases["input_ids"], strict=True):
        assert checkpoint.prompt.encode(Command(str(task)), codec.encode_state(state)) == ids[ids >= 0].tolist()
