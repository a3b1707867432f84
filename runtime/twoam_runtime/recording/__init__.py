"""The flight recorder: one MCAP file a run, which can be read, drawn and played through the control step again."""

from twoam_runtime.recording.format import Entry, Header
from twoam_runtime.recording.reader import Prediction, Recording, read_views
from twoam_runtime.recording.trials import RecordedTrial

__all__ = ["Entry", "Header", "Prediction", "RecordedTrial", "Recording", "read_views"]
