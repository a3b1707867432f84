"""A robot that can tell its way home is not sent along one that leaves the workspace."""

import numpy as np
import pytest

from twoam_runtime.clock import SimulatedClock
from twoam_runtime.control.limits import Limits
from twoam_runtime.robots.ideal import open_robot
from twoam_runtime.run.reset_and_home import ResetAndHome
from twoam_runtime.workers import InlineWorker


def home_through(*corners):
    """Why it was refused, and whether the robot was told to home."""
    clock, homed = SimulatedClock(None), []
    robot = open_robot({}, clock.now)
    robot.home_path = lambda: np.concatenate(np.linspace(corners[:-1], corners[1:], 100, axis=1))
    robot.home = lambda: homed.append(True)
    routines = ResetAndHome(robot, Limits(), InlineWorker(clock))
    routines.add(["home"])
    while routines.busy:
        clock.wait(0.05)
        failure = routines.poll()
    return failure, bool(homed)


HOME = (0.3, 0, 0.5)


@pytest.mark.parametrize("start", [(0.7, 0.4, 0.1), (0.5, 0, -0.05), (0.1, 0.7, 0.9)])
def test_a_way_inside_or_inwards_is_taken(start):
    assert home_through(start, HOME) == (None, True)


@pytest.mark.parametrize(
    ("corners", "message"),
    [
        ([(0.5, 0, 0.01), (0.4, 0, -0.02), HOME], "20 mm below the workspace's z. Guide the arm"),
        ([(0.5, 0.55, 0.3), (0.5, 0.6, 0.3), HOME], "100 mm above the workspace's y"),
        ([(0.5, 0.7, 0.3), (0.5, 0.6, -0.01), HOME], "10 mm below the workspace's z"),
        ([(0.5, 0.7, 0.3), (0.5, 0.4, 0.3), (0.5, 0.55, 0.3), HOME], "above the workspace's y"),
        ([(0.5, 0, 0.3), (0.1, 0, 0.5)], "the home pose, at (0.100, 0.000, 0.500) m, is outside"),
    ],
)
def test_a_way_that_leaves_or_goes_further_out_is_refused_before_it_starts(corners, message):
    failure, homed = home_through(*corners)
    assert message in failure and not homed
