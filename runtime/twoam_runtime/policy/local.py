"""A policy that runs a bundle in this process."""

import os
import threading
import time
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path

import numpy as np

from twoam.bundle import GOLDEN, TOKENIZER, Bundle
from twoam.errors import TwoamError
from twoam.graphs import HOST_OUTPUT, Pass
from twoam.messages import Array, Chunk, Command, Observation, checked_floats
from twoam.prompt import PromptEncoder
from twoam_runtime.engines import open_engine
from twoam_runtime.engines.watch import FileWatch
from twoam_runtime.policy.backend import Backend
from twoam_runtime.policy.feed import Feeder


class LocalPolicy(Backend):
    def __init__(self, bundle: str | Path, engine: str = "auto", threads: int | None = None) -> None:
        self.bundle, self._process = Bundle.open(bundle, verify=False), os.getpid()
        with ExitStack() as loading:
            self._files = loading.enter_context(closing(FileWatch(self.bundle)))
            self.bundle.verify()
            self._load(engine, threads)
            loading.callback(self._engine.close)
            self._replay_golden()
            self._resources = loading.pop_all()

    def _load(self, engine: str, threads: int | None) -> None:
        manifest = self.bundle.manifest
        prompt = PromptEncoder(manifest.spec, self.bundle.path(TOKENIZER).read_text(encoding="utf-8"))
        self._feeder = Feeder(manifest.spec, prompt, self.bundle.embeddings(), manifest.program)
        self._program = manifest.program
        self._engine = open_engine(self.bundle, engine, threads)
        self._random = np.random.default_rng()
        self._lock = threading.Lock()
        self._views_done = False
        """Whether the engine's buffers hold what follows from the pixels that are now in them."""
        self.contract, self.bundle_hash = manifest.spec.contract, self.bundle.hash
        self.description = f"{self._engine.description}, {manifest.precision}"

    def predict(
        self, observation: Observation, command: Command, noise: Array | None = None, pinned: Array | None = None
    ) -> Chunk:
        with self._turn():
            began = time.perf_counter()
            if noise is None:
                noise = self._random.standard_normal(self._feeder.noise_shape, dtype=np.float32)
            noise = checked_floats("noise", noise, self._feeder.noise_shape)
            self._files.check()  # Reading a mapped file that has been cut short would end the process.
            _, length = self._feeder.command(self._engine.host, observation.state, command, noise, pinned)
            self._show(observation)
            encoded = time.perf_counter()
            stage_ms = self._run(self._program.prompt_pass(length, self._views_done))
            ran = time.perf_counter()
            normalised = self._engine.host[HOST_OUTPUT][0]
            if not np.isfinite(normalised).all():
                raise TwoamError(f"the model gave NaN or infinity ({self.description}). Export it at a wider precision")
            actions = self._feeder.codec.decode_actions(normalised, observation.state)
            ended = time.perf_counter()
        stage_ms = {"encode": 1e3 * (encoded - began), **stage_ms, "decode": 1e3 * (ended - ran)}
        return Chunk(actions, 1e3 * (ended - began), noise, stage_ms)

    def see(self, observation: Observation) -> None:
        with self._turn():
            self._files.check()
            self._show(observation)
            if self._engine.resumes and not self._views_done:
                self._run(self._program.views_pass())

    def close(self) -> None:
        if os.getpid() == self._process:  # Stopping threads that a fork did not copy would wait for ever.
            with self._lock:
                self._resources.close()

    def _turn(self) -> AbstractContextManager[object]:
        if os.getpid() != self._process:
            raise TwoamError(
                "this policy was loaded before its process was forked, and its threads and its noise are the parent's. "
                "Call Policy.load in each worker, or Policy.connect to one twoam-serve"
            )
        return self._lock

    def _show(self, observation: Observation) -> None:
        done, self._views_done = self._views_done, False  # Half-written pixels must not count as seen.
        self._views_done = not self._feeder.views(self._engine.host, observation) and done

    def _run(self, work: Pass) -> dict[str, float]:
        self._views_done = False
        stage_ms = self._engine.run(work)
        self._files.check()  # A write may have begun meanwhile.
        self._views_done = self._engine.resumes
        return stage_ms

    def _replay_golden(self) -> None:
        """Compare this engine, on this device, with PyTorch. It is also the warm-up."""
        golden = self.bundle.manifest.golden
        with np.load(self.bundle.path(GOLDEN), allow_pickle=False) as sample:
            observation = Observation(
                images={name: sample[name] for name in self.contract.cameras}, state=sample["state"]
            )
            for route in ("a whole chunk", "a command on views already seen"):
                self.predict(observation, golden.command, sample["noise"])
                error = np.abs(self._engine.host[HOST_OUTPUT][0] - sample["normalised_actions"]).max()
                if error > golden.tolerance:
                    raise TwoamError(
                        f"{self.description} fails the golden sample of {self.bundle.folder} for {route}: it is "
                        f"{error:.3g} off, and {golden.tolerance:.3g} is allowed. Export it at a wider precision"
                    )
