import numpy as np
import pytest

from support import marker_scene as scene
from twoam_runtime.cli.calibrate import main


@pytest.fixture(scope="session")
def card(tmp_path_factory):
    path = tmp_path_factory.mktemp("marker") / "marker.png"
    assert main(["--marker", str(path)]) == 0
    return scene.Card.printed(path)


@pytest.fixture(scope="session")
def shots(card):
    """A dozen poses of the hand, each with its picture."""
    rng = np.random.default_rng(0)
    return [(hand, card.photograph(hand, rng)) for hand in scene.hand_poses(rng)]
