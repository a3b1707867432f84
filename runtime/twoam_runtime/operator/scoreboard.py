"""The trials of a run that is going on, as the operator is told of them."""

from collections import Counter
from collections.abc import Iterator

from twoam import rates
from twoam.trials import Outcome, Trial
from twoam_runtime.control import Outputs
from twoam_runtime.recording.recorder import Recorder


class Scoreboard:
    """A mark is confirmed only once it is on the disk, so whatever the operator saw confirmed outlives a kill."""

    def __init__(self, recorder: Recorder | None) -> None:
        self.saving = ""
        """What has become of the last mark."""
        self._recorder = recorder
        self._outcomes: dict[int, Outcome] = {}
        self._unsaved: list[Trial] = []

    @property
    def score(self) -> str:
        counts = Counter(self._outcomes.values())
        scored = counts["success"] + counts["failure"]
        return rates.in_words(counts["success"], scored) if scored else ""

    def news(self, outputs: Outputs) -> Iterator[str]:
        recorder = self._recorder
        self._unsaved += outputs.marked
        self._outcomes |= {trial.number: trial.outcome for trial in outputs.marked}
        while self._unsaved:
            if recorder is not None and recorder.saved_marks:
                recorder.saved_marks.popleft()
                self.saving = "saved"
            elif recorder is None or recorder.stopped is not None:
                self.saving = "NOT saved, because nothing is being recorded"
            else:
                self.saving = "saving"
                return
            trial = self._unsaved.pop(0)
            yield f"{trial.number}, {trial.outcome}, {self.saving}" + (f": {trial.note}" if trial.note else "")
