"""Progress on the terminal, and curves for TensorBoard."""

import datetime
import time

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from twoam.cli import say
from twoam_train.config import TrainSettings
from twoam_train.run_folder import RunFolder


class Monitor:
    def __init__(self, folder: RunFolder, settings: TrainSettings, first_step: int, samples_a_step: int) -> None:
        self._folder, self._file = folder, folder.logs / f"events.out.tfevents.{time.time():.6f}"
        # A killed run has logged steps beyond its last save, and a session that starts there hides them.
        restart = Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._write(Event(file_version="brain.Event:2"), restart)
        self._settings, self._first_step, self._samples_a_step = settings, first_step, samples_a_step
        self._since, self._rows = time.monotonic(), list[dict[str, float]]()

    def record(self, step: int, values: dict[str, float]) -> None:
        """Note the end of `step`, and now and then report the means since the last report."""
        self._rows.append(values)
        if step % self._settings.log_every and step not in (self._first_step + 1, self._settings.steps):
            return
        now = time.monotonic()
        step_s = (now - self._since) / len(self._rows)
        means = {name: float(np.mean([row[name] for row in self._rows])) for name in values}
        left = datetime.timedelta(seconds=round(step_s * (self._settings.steps - step)))
        self.report(step, means | {"samples_per_s": self._samples_a_step / step_s}, f"  {left} left")
        self._since, self._rows = now, []

    def report(self, step: int, values: dict[str, float], suffix: str = "") -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(Event(step=step, summary=Summary(value=scalars)))
        figures = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
        say(f"step {step}/{self._settings.steps}  {figures}{suffix}")

    def _write(self, *events: Event) -> None:
        """On this thread. `SummaryWriter` has one of its own, which a full disk kills with a traceback."""
        with self._folder.writing():
            self._file.parent.mkdir(exist_ok=True)
            with self._file.open("ab") as file:
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(file).write(event.SerializeToString())
