"""The control step: one pure function of time and inputs, which simulators, hardware, replay and tests share.

On each tick `steering` picks the command in force, `schedule` picks the action, and `guard` limits it.
"""

from twoam_runtime.control.rules import Rules
from twoam_runtime.control.signals import Event, Inputs, Outputs
from twoam_runtime.control.step import State, start, step

__all__ = ["Event", "Inputs", "Outputs", "Rules", "State", "start", "step"]
