"""The training loop."""

import math
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from twoam.cli import say
from twoam.errors import TwoamError
from twoam_train.batches import Batch, Batches
from twoam_train.config import Config
from twoam_train.holdout import Holdout
from twoam_train.monitor import Monitor
from twoam_train.objective import Objective
from twoam_train.optimizer import Optimizer, rate_factor
from twoam_train.parallel import Processes, restore, shards, whole
from twoam_train.run_folder import RunFolder
from twoam_train.sentences import check_lengths
from twoam_train.sources import open_data
from twoam_train.start import Start
from twoam_train.starter.tokens import missing_words
from twoam_train.tuning import choose_trained, merge_lora


def train(config: Config, out: Path) -> bool:
    """Train to the last step and return True, or save and return False when a signal asks to stop."""
    processes = Processes()
    with closing(RunFolder(out, config, processes)) as folder:
        if finished := folder.saved_step >= config.train.steps:
            if processes.rank == 0:
                say(f"{folder.model_file} has had its {folder.saved_step} steps. Raise train.steps to go on")
        else:
            finished = Trainer(config, folder, processes).run()
    processes.close()
    return finished


class Trainer:
    def __init__(self, config: Config, folder: RunFolder, processes: Processes) -> None:
        self._settings = settings = config.train
        self._processes, self._folder = processes, folder
        saved, self.step = folder.saved, folder.saved_step

        start = Start(config)
        data = open_data(config.data, start.contract)
        self._statistics = saved.statistics if saved else data.statistics
        if self._statistics != data.statistics:
            self._say("warning: the data has changed since the last save, so the run does not resume exactly")
        missing = missing_words(start.tokenizer, data.sentences)
        self._words = saved.words if saved else missing
        if dropped := sorted({*missing} - {*self._words}):
            self._say(
                f"warning: this run began without the words {', '.join(dropped[:8])}. "
                "To learn them, set model.start to its model.pt and choose another --out"
            )
        checkpoint = start.checkpoint(self._statistics, data.aspect_ratios, self._words)
        check_lengths(data.sentences, checkpoint.spec, checkpoint.prompt, "add a longer length to model.prompt.buckets")
        self._batches = Batches(data.train, checkpoint.spec, checkpoint.tokenizer, config)
        self._holdout = Holdout(data.holdout, data.kinematics, checkpoint, config) if data.holdout else None

        model = checkpoint.model(f"{config.model.start or config.model.backbone} at these model.sizes").train()
        self._described = replace(checkpoint, weights={})
        choose_trained(model, config.model)
        example = data.train.draw(np.random.default_rng(0), settings.batch)
        self._objective = Objective(model, torch.from_numpy(checkpoint.prompt.is_image), example, settings)
        self._processes.place(self._objective, settings)
        backbone = {*model.vision.parameters(), *model.language.parameters()}
        self._optimizer = Optimizer(self._objective, backbone, settings)
        if saved:
            state = folder.load_state()
            restore(self._objective.state_dict(), state["weights"])
            self._optimizer.load_state_dict(state["optimizer"])
        if settings.compile:
            self._objective.compile(dynamic=False)

    def run(self) -> bool:
        settings, processes = self._settings, self._processes
        batches_a_step = settings.accumulate * processes.count
        indices = range(self.step * batches_a_step + processes.rank, settings.steps * batches_a_step, processes.count)
        self._introduce(settings.batch * batches_a_step)
        with ExitStack() as stack:
            self._folder.make_room(*self._bytes_to_save())
            self._folder.commit(self.step, self._statistics, self._words)
            self._folder.keep_model()
            monitor = None
            if processes.rank == 0:
                monitor = Monitor(self._folder, settings, self.step, settings.batch * batches_a_step)
            batches = stack.enter_context(closing(self._batches.stream(indices, processes.device, settings.workers)))
            signals = stack.enter_context(_deferred_signals())
            stopping = False
            while self.step < settings.steps and not stopping:
                values = self._train_step(self._next_batches(batches))
                stopping = processes.any(bool(signals))
                if monitor:
                    monitor.record(self.step, values)
                if stopping or self.step % settings.save_every == 0 or self.step == settings.steps:
                    self._save()
                    if not stopping:
                        self._evaluate(monitor)
                    if not stopping and self.step < settings.steps:
                        self._folder.keep_model()
        finished = self.step == settings.steps
        advice = "" if finished else f" at step {self.step}. The same command resumes"
        self._say(f"saved {self._folder.model_file}{advice}")
        return finished

    def _next_batches(self, stream: Iterator[Batch]) -> list[Batch]:
        """One step's. A frame that is damaged deep inside a file ends the run, but loses none of its steps."""
        batches, failure = [], None
        try:
            batches = list(islice(stream, self._settings.accumulate))
        except TwoamError as error:
            failure = error
        if self._processes.any(failure is not None):
            if self.step > self._folder.saved_step:
                self._save()
                self._say(f"saved {self._folder.model_file} at step {self.step}")
            raise failure or TwoamError("another process could not read its data")
        return batches

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._processes.device.type, torch.bfloat16, enabled=self._settings.bf16)

    def _train_step(self, batches: Sequence[Batch]) -> dict[str, float]:
        settings = self._settings
        terms = self._objective.terms
        total = torch.zeros(len(terms), device=self._processes.device)
        for batch in batches:
            with self._autocast():
                losses = self._objective(batch) / settings.accumulate
            (losses * losses.new_tensor(list(terms.values()))).sum().backward()
            total += losses.detach()
        values = dict(zip(terms, self._processes.mean(total), strict=True))
        values["grad_norm"] = whole(self._optimizer.step(self.step)).item()
        values["lr"] = settings.lr * rate_factor(self.step, settings)
        self.step += 1
        if not all(map(math.isfinite, values.values())):
            raise TwoamError(f"step {self.step} gave NaN or infinity, and is not saved. Check the data and train.lr")
        return values

    def _evaluate(self, monitor: Monitor | None) -> None:
        if self._holdout is None:
            return
        with self._optimizer.averaged(), self._autocast():
            errors = self._holdout.measure(self._objective, self._processes)
        if monitor:
            monitor.report(self.step, errors)

    def _save(self) -> None:
        state = self._objective.state_dict()
        self._folder.save_state(self.step, {"weights": shards(state), "optimizer": self._optimizer.state_dict()})
        ours = {name: tensor for name, tensor in (state | self._optimizer.average).items() if name.startswith("model.")}
        gathered = self._processes.gather(ours, getattr(torch, self._settings.save_dtype))
        if self._processes.rank == 0:
            weights = {name.removeprefix("model."): tensor for name, tensor in gathered.items()}
            merge_lora(weights)
            with self._folder.writing():
                replace(self._described, weights=weights).save(self._folder.model_file)
        self._folder.commit(self.step, self._statistics, self._words)

    def _bytes_to_save(self) -> tuple[int, int]:
        """Of a whole save, and of its `model.pt`."""
        weights = sum(tensor.nbytes for tensor in self._objective.state_dict().values())
        numbers = sum(weight.numel() for weight in self._objective.model.parameters())
        model = numbers * getattr(torch, self._settings.save_dtype).itemsize
        return weights + torch.float32.itemsize * self._optimizer.saved_numbers + model, model

    def _introduce(self, samples_a_step: int) -> None:
        weights = list(self._objective.model.parameters())
        total, trained = sum(w.numel() for w in weights), sum(w.numel() for w in weights if w.requires_grad)
        place = f"{self._processes.count} × {self._processes.device.type}"
        resumed = f", resuming after step {self.step}" if self.step else ""
        self._say(f"training {trained:,} of {total:,} parameters on {place}, {samples_a_step} samples a step{resumed}")

    def _say(self, message: str) -> None:
        if self._processes.rank == 0:
            say(message)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the run can save between two steps. A second one stops it at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number in received:
            raise KeyboardInterrupt
        received.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
