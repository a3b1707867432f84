"""Tiny checkpoints that LeRobot and openpi themselves wrote and ran, through twoam-export and `Policy.predict`."""

import numpy as np
import pytest

from support.shared import DATA
from support.vla import errors_against_cases
from twoam import Command
from twoam.codec import Codec
from twoam_model.sources import open_checkpoint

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
    errors = errors_against_cases(bundle, FOLDER / name)
    assert len(errors) >= 2 and max(errors) < TOLERANCE


def test_a_sentencepiece_model_gives_openpis_ids():
    folder = FOLDER / "openpi-pi05_droid"
    checkpoint = open_checkpoint(
        str(folder), openpi_config="pi05_droid", tokenizer=str(folder / "paligemma_tokenizer.model")
    )
    cases, codec = np.load(folder / "cases.npz"), Codec(checkpoint.spec)
    for task, state, ids in zip(cases["task"], cases["state"], cases["input_ids"], strict=True):
        assert checkpoint.prompt.encode(Command(str(task)), codec.encode_state(state)) == ids[ids >= 0].tolist()
