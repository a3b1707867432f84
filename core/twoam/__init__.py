"""The types that twoam's processes share."""

import os

from twoam.errors import TwoamError
from twoam.messages import Chunk, Command, Observation

__all__ = ["Chunk", "Command", "Observation", "TwoamError"]

# ONNX Runtime would otherwise give this machine an identifier and report its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
