"""Samples to tensors. Batch i depends on the seed and i alone, so neither resuming nor workers can change it."""

import signal
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from twoam.codec import Codec
from twoam.errors import TwoamError
from twoam.images import encode_view
from twoam.messages import Array
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model.families.qwen_flow.model import Inputs
from twoam_train.config import Config
from twoam_train.corruption import corrupt
from twoam_train.samples import Samples, Source

# StarVLA's distribution of flow times, which favours the noisy end.
TIME_BETA, LAST_TIME = (1.5, 1.0), 0.999


class Batch(NamedTuple):
    pixels: Tensor
    ids: Tensor
    lengths: Tensor
    state: Tensor
    actions: Tensor
    """[B, horizon, width], normalised."""
    aux: Tensor
    view_aux: Tensor
    noise: Tensor
    """[B · flow_samples, horizon, width]."""
    time: Tensor
    pinned: Tensor
    """[B · flow_samples]: how many leading actions are given clean."""

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.pixels, self.ids, self.lengths, self.state)

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


class Batches(Dataset[Batch | TwoamError]):
    def __init__(self, source: Source, spec: Spec, tokenizer: str, config: Config) -> None:
        self._source, self._spec, self._tokenizer, self._config = source, spec, tokenizer, config
        self._codec = Codec(spec)
        self._prompt: PromptEncoder | None = None  # Pickling a tokenizer for a worker would lose its settings.

    def stream(self, indices: Sequence[int], device: torch.device, workers: int = 0) -> Generator[Batch, None, None]:
        # Workers are spawned, as CUDA, EGL, HDF5 and FFmpeg do not survive a fork.
        helpers = {"num_workers": workers, "multiprocessing_context": "spawn", "worker_init_fn": _ignore_signals}
        options: dict[str, Any] = helpers if workers else {}
        loader = DataLoader(self, None, sampler=indices, pin_memory=device.type == "cuda", **options)
        for batch in loader:
            if isinstance(batch, TwoamError):
                raise batch
            yield batch.to(device)

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_prompt": None}

    def __getitem__(self, index: int) -> Batch | TwoamError:
        try:
            return self.draw(index)[1]
        except TwoamError as error:
            return error  # Raised inside a worker, it would come back wrapped in a traceback.

    def draw(self, index: int) -> tuple[Samples, Batch]:
        rng = np.random.default_rng([self._config.train.seed, index])
        samples = self._source.draw(rng, self._config.train.batch)
        if not self._spec.contract.takes_hints:
            samples = samples.without_points()
        return samples, self._encode(corrupt(samples, self._config.corruption, rng), rng)

    def _encode(self, samples: Samples, rng: np.random.Generator) -> Batch:
        train, contract = self._config.train, self._spec.contract
        samples.check(contract)
        state = self._codec.encode_state(samples.state)
        assert state is not None
        actions = self._codec.encode_actions(samples.actions, samples.state)
        aux, view_aux = (np.zeros(0) if targets is None else targets for targets in (samples.aux, samples.view_aux))
        count = len(state) * train.flow_samples
        noise = rng.standard_normal((count, *actions.shape[1:]), dtype=np.float32)
        time = (1 - rng.beta(*TIME_BETA, count) / LAST_TIME).clip(0)
        if samples.pinned is None:
            pins = np.ceil(rng.random(count) * contract.max_pinned) * (rng.random(count) < train.pin_probability)
        else:
            pins = samples.pinned.repeat(train.flow_samples)
        floats = (array.astype(np.float32, copy=False) for array in (state, actions, aux, view_aux, noise, time, pins))
        return Batch(*map(torch.from_numpy, (self._pixels(samples), *self._ids(samples, state), *floats)))

    def _pixels(self, samples: Samples) -> Array:
        views = samples.views
        for index, images in enumerate(views):
            if images.shape[1:3] != self._spec.contract.image_size:
                views[index] = np.stack([encode_view(image, self._spec) for image in images])
        return np.stack(views, axis=1)

    def _ids(self, samples: Samples, state: Array) -> tuple[Array, Array]:
        prompt = self._prompt = self._prompt or PromptEncoder(self._spec, self._tokenizer)
        rows = [prompt.encode(command, row) for command, row in zip(samples.commands(), state, strict=True)]
        lengths = np.array([len(row) for row in rows])
        # Each new length would be compiled anew, and otherwise padding is only wasted work.
        width = prompt.bucket(lengths.max()) if self._config.train.compile else lengths.max()
        ids = np.zeros((len(rows), width), np.int64)
        ids[np.arange(width) < lengths[:, None]] = np.concatenate(rows)
        return ids, lengths


def _ignore_signals(_worker: int) -> None:
    """Ctrl-C and schedulers signal every process. A worker must outlive the step that the trainer then saves."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
