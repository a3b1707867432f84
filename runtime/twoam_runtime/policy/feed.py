"""Fills an engine's input buffers from an observation and a command. Serving and the parity gate share it."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from twoam.codec import Codec
from twoam.errors import InputError
from twoam.graphs import MASKED, Program
from twoam.images import encode_view
from twoam.messages import Array, Command, Observation, checked_floats
from twoam.prompt import PromptEncoder
from twoam.spec import Spec

_LARGE_FRAME = 256 * 256 * 3


class Feeder:
    def __init__(self, spec: Spec, prompt: PromptEncoder, embeddings: Array, program: Program) -> None:
        self._spec, self._prompt, self._embeddings, self._program = spec, prompt, embeddings, program
        self._resizer = ThreadPoolExecutor(len(spec.contract.cameras), "resizer")
        self.codec = Codec(spec)
        self.noise_shape = program.buffers["start"].shape[1:]

    def views(self, host: Mapping[str, Array], observation: Observation) -> bool:
        """Write every view, and return whether that changed any pixel."""
        named = self._spec.contract.select(observation.images)
        images, changed = [named[camera] for camera in self._spec.views], False
        # Resizing a camera's frame takes milliseconds and releases the GIL, so the views do it side by side.
        beside = [
            self._resizer.submit(encode_view, i, self._spec) if i.size > _LARGE_FRAME else None for i in images[1:]
        ]
        views = [
            job.result() if job else encode_view(image, self._spec)
            for job, image in zip([None, *beside], images, strict=True)
        ]
        for slot, pixels in zip(host["pixels"], views, strict=True):
            if changed := changed or not np.array_equal(slot, pixels):
                slot[:] = pixels
        return changed

    def command(
        self, host: Mapping[str, Array], state: Array, command: Command, noise: Array, pinned: Array | None = None
    ) -> tuple[list[int], int]:
        """Write all but the views. Returns the command's ids and the padded length of the whole prompt."""
        features = self.codec.encode_state(state)
        ids = self._prompt.encode(command, features)
        first, bucket = self._program.view_tokens, self._prompt.bucket(len(ids))
        rows = host[self._program.text][first - self._program.lengths[-1] :]
        # Nothing attends to padding, so any token serves as long as it is finite.
        rows[:bucket] = self._embeddings[ids + ids[-1:] * (bucket - len(ids))]
        host["padding"][: first + len(ids)] = 0
        host["padding"][first + len(ids) :] = MASKED
        if "state" in host:
            host["state"][0] = features
        host["start"][0] = noise
        if "pin" in host:
            host["pin"][:] = 0
        if pinned is not None and len(pinned):
            contract = self._spec.contract
            if len(pinned) > contract.max_pinned:
                raise InputError(f"{len(pinned)} actions are pinned, and this policy takes {contract.max_pinned}")
            pinned = checked_floats("pinned", pinned, (len(pinned), contract.action_dim))
            host["start"][0, : len(pinned)] = self.codec.encode_actions(pinned, state)
            host["pin"][0, : len(pinned)] = 1
        return ids, first + bucket
