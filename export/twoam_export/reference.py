"""What the PyTorch model computes in fp32, tensor by tensor, for graphs to be held against."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from twoam.graphs import Program
from twoam.messages import Array
from twoam_export.samples import Sample
from twoam_model.family import Family, Request
from twoam_model.layers import weights_as
from twoam_model.stages import to_tensor
from twoam_runtime.policy.feed import Feeder


@dataclass(frozen=True)
class Case:
    sample: Sample
    noise: Array
    inputs: dict[str, Array]
    """The host's buffers, as serving would fill them."""
    ids: list[int]
    length: int
    """The padded prompt's."""


def prepare(sample: Sample, seed: int, feeder: Feeder, program: Program) -> Case:
    inputs = {name: program.buffers[name].zeros() for name in program.host_inputs}
    noise = np.random.default_rng(seed).standard_normal(feeder.noise_shape, dtype=np.float32)
    feeder.views(inputs, sample.observation)
    ids, length = feeder.command(inputs, sample.observation.state, sample.command, noise)
    return Case(sample, noise, inputs, ids, length)


@torch.no_grad()
def run_reference(family: Family, model: nn.Module, cases: Sequence[Case], program: Program) -> list[dict[str, Array]]:
    """For each case, the real rows of the buffers that the graphs should produce.

    It takes the model's own forward pass, and none of the cutting and hoisting under test.
    """
    requests = [
        Request({name: to_tensor(array) for name, array in case.inputs.items()}, torch.tensor(case.ids))
        for case in cases
    ]
    with _in_fp32(model):
        results = family.reference(model, requests)
    return [
        {name: tensor.numpy().copy() for name, tensor in found.items() if name in program.buffers} for found in results
    ]


@contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    """Widen each Linear only while it runs: the whole 4B in fp32 would take 18 GB."""
    running = ExitStack()

    def widen(linear: nn.Module, _: Any) -> None:
        running.enter_context(weights_as(torch.float32, linear))

    with running, ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(lambda _module, _ids, rows: rows.float()))
            elif isinstance(module, nn.Linear):
                stack.enter_context(module.register_forward_pre_hook(widen))
                stack.enter_context(module.register_forward_hook(lambda *_: running.close()))
            else:
                stack.enter_context(weights_as(torch.float32, module, recurse=False))
        yield
