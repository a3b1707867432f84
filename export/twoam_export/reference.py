"""What the PyTorch model computes in fp32, tensor by tensor, for graphs to be held against."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from twoam.graphs import HOST_INPUTS, Program
from twoam.messages import Array
from twoam_export.samples import Sample
from twoam_model.families.qwen_flow.model import ActionModel, Inputs
from twoam_model.layers import weights_as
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
    inputs = {name: buffer.zeros() for name, buffer in program.buffers.items() if name in HOST_INPUTS}
    noise = np.random.default_rng(seed).standard_normal(feeder.noise_shape, dtype=np.float32)
    feeder.views(inputs, sample.observation)
    ids, length = feeder.command(inputs, sample.observation.state, sample.command, noise)
    return Case(sample, noise, inputs, ids, length)


@torch.no_grad()
def run_reference(model: ActionModel, cases: Sequence[Case], program: Program) -> list[dict[str, Array]]:
    """For each case, the real rows of the buffers that the graphs should produce.

    It takes the model's own forward pass, as training does, and none of the cutting and hoisting under test.
    """

    def stacked(name: str) -> Tensor:
        return torch.from_numpy(np.concatenate([case.inputs[name] for case in cases]))

    inputs = Inputs(
        pixels=stacked("pixels").unflatten(0, (len(cases), -1)),
        ids=nn.utils.rnn.pad_sequence([torch.tensor(case.ids) for case in cases], batch_first=True),
        lengths=torch.tensor([len(case.ids) for case in cases]),
        state=stacked("state") if "state" in program.buffers else None,
    )
    with _in_fp32(model):
        views = model.embed_views(inputs.pixels, model.language.embedding(model.view_ids))
        hidden = model.read_prompt(views, inputs.ids)
        memory = model.read(hidden, inputs)
        actions, velocities = model.expert.flow(stacked("start"), stacked("pin"), memory, model.expert.schedule())
    tensors = {"hidden_0": views[0], "actions": actions[:, None], "velocities": torch.stack(velocities, dim=1)}
    tensors |= {f"deepstack_{index}": feature for index, feature in enumerate(views[1:])}
    results = []
    for index, case in enumerate(cases):
        real = model.view_tokens + len(case.ids)
        found = {name: tensor[index] for name, tensor in tensors.items()}
        found |= {f"hidden_{layer + 1}": output[index, :real] for layer, output in enumerate(hidden)}
        results.append({name: tensor.numpy().copy() for name, tensor in found.items() if name in program.buffers})
    return results


@contextmanager
def _in_fp32(model: ActionModel) -> Iterator[None]:
    """Widen each Linear only while it runs: the whole 4B in fp32 would take 18 GB."""
    running = ExitStack()

    def widen(linear: nn.Module, _: Any) -> None:
        running.enter_context(weights_as(torch.float32, linear))

    with running, ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(lambda _module, _ids, rows: rows.float()))
            elif isinstance(module, nn.Linear) and module is not model.vision.patch_embedding:
                stack.enter_context(module.register_forward_pre_hook(widen))
                stack.enter_context(module.register_forward_hook(lambda *_: running.close()))
            else:
                stack.enter_context(weights_as(torch.float32, module, recurse=False))
        yield
