"""What a robot plug-in tells the guard about its arm."""

from twoam_runtime.control.limits import Limits

__all__ = ["Limits"]
