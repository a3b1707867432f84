"""The model cut into the graphs of `twoam.graphs`, for one sample, with all that is constant computed beforehand."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from twoam.graphs import Buffer, DType, Graph, Port, Program, numpy_dtype
from twoam.messages import Array
from twoam.prompt import VIEWS
from twoam.spec import Spec
from twoam_model.families.qwen_flow.expert import Timing
from twoam_model.families.qwen_flow.model import ActionModel
from twoam_model.families.qwen_flow.vision import Stem
from twoam_model.layers import weights_as

MAX_PART_PARAMETERS = 620_000_000
"""TensorRT needs three times a graph's weights to build it, so the language model is cut into parts."""

TORCH_DTYPES: dict[DType, torch.dtype] = {"uint8": torch.uint8, "float32": torch.float32, "bfloat16": torch.bfloat16}


class StageModule(nn.Module):
    """`forward` takes the tensors of `graph.inputs` and returns those of `graph.outputs`."""

    def __init__(self, model: ActionModel, graph: Graph) -> None:
        super().__init__()
        self.model, self.graph = model, graph

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = self.compute({port.name: tensor for port, tensor in zip(self.graph.inputs, tensors, strict=True)})
        return tuple(results[port.name] for port in self.graph.outputs)

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError


class VisionStage(StageModule):
    def __init__(self, model: ActionModel, dtype: torch.dtype) -> None:
        outputs = (Port(name, "views") for name in ["hidden_0", *_deepstack(model)])
        super().__init__(model, Graph("vision", "vision", (Port("pixels"),), tuple(outputs)))
        with torch.no_grad(), weights_as(torch.float32, model.vision):
            self.stem = Stem(*(tensor.to(dtype).contiguous() for tensor in model.vision.stem()))
            self.markers = model.language.embedding(model.view_ids).to(dtype)

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        # TensorRT can do nothing with uint8 but cast it, so that comes before any reshape.
        rows = self.model.embed_views(inputs["pixels"].float()[None], self.markers, self.stem)
        return {port.name: tensor.squeeze(0) for port, tensor in zip(self.graph.outputs, rows, strict=False)}


class LanguageStage(StageModule):
    def __init__(self, model: ActionModel, layers: range) -> None:
        cache = [f"{kind}_{layer}" for layer in layers for kind in ("keys", "values")]
        inputs = [Port(f"hidden_{layers[0]}", "new"), *(Port(name, "past") for name in cache)]
        inputs += [Port(name, "new") for name in _deepstack(model)[layers.start : layers.stop]]
        kept = [layer for layer in layers if layer == layers[-1] or layer in model.config.taps.values()]
        outputs = [Port(name, "new") for name in [*(f"hidden_{layer + 1}" for layer in kept), *cache]]
        super().__init__(model, Graph(f"language_{layers[0]}", "language", tuple(inputs), tuple(outputs)))
        self.layers = layers

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        language, first = self.model.language, self.layers[0]
        x, start = inputs[f"hidden_{first}"][None], inputs[f"past_keys_{first}"].shape[0]
        tables = language.tables(start, start + x.shape[1])
        results: dict[str, Tensor] = {}
        for index in self.layers:
            past = inputs[f"past_keys_{index}"][None], inputs[f"past_values_{index}"][None]
            x, keys, values = language.layers[index](x, *tables, past, inputs.get(f"deepstack_{index}"))
            results |= {f"hidden_{index + 1}": x, f"keys_{index}": keys, f"values_{index}": values}
        return {port.name: results[port.name].squeeze(0) for port in self.graph.outputs}


class ExpertStage(StageModule):
    def __init__(self, model: ActionModel, dtype: torch.dtype) -> None:
        self.taps = {layer: f"hidden_{layer + 1}" for layer in model.config.taps.values()}
        inputs = [Port(name, "prompt") for name in [*self.taps.values(), "padding"]]
        inputs += [Port(name) for name in ["start", "pin", *["state"] * bool(model.config.expert.state_dim)]]
        super().__init__(model, Graph("expert", "expert", tuple(inputs), (Port("actions"), Port("velocities"))))

        def constants(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [tensor.clone() for tensor in tensors]

        with torch.no_grad(), weights_as(torch.float32, model.expert):
            self.schedule = [
                Timing(step.actions.to(dtype), step.pinned.to(dtype), constants(step.gains), constants(step.shifts))
                for step in model.expert.schedule()
            ]

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden = {layer: inputs[name][None] for layer, name in self.taps.items()}
        memory = self.model.expert.read(hidden, inputs["padding"][None], inputs.get("state"))
        actions, velocities = self.model.expert.flow(inputs["start"], inputs["pin"], memory, self.schedule)
        return {"actions": actions, "velocities": torch.cat(velocities)}


def cut(model: ActionModel, spec: Spec, dtype: DType) -> tuple[Program, list[StageModule]]:
    """The program that runs `model` with `dtype` activations, and the module behind each of its graphs."""
    depth = len(model.language.layers)
    size = max(1, MAX_PART_PARAMETERS // sum(weight.numel() for weight in model.language.layers[0].parameters()))
    parts = [LanguageStage(model, range(first, min(first + size, depth))) for first in range(0, depth, size)]
    stages = [VisionStage(model, TORCH_DTYPES[dtype]), *parts, ExpertStage(model, TORCH_DTYPES[dtype])]

    lengths = tuple(model.view_tokens + bucket for bucket in sorted(spec.prompt.buckets))
    language, expert, tokens = model.config.language, model.config.expert, lengths[-1]
    kinds = {
        "pixels": Buffer((VIEWS, *spec.contract.image_size, 3), "uint8"),
        **dict.fromkeys(["hidden", "deepstack"], Buffer((tokens, language.width), dtype)),
        **dict.fromkeys(["keys", "values"], Buffer((tokens, language.kv_heads, language.head_dim), dtype)),
        "padding": Buffer((tokens,), "float32"),
        "state": Buffer((1, expert.state_dim or 1), "float32"),
        **dict.fromkeys(["start", "actions"], Buffer((1, expert.horizon, expert.action_dim), "float32")),
        "pin": Buffer((1, expert.horizon, 1), "float32"),
        "velocities": Buffer((expert.flow_steps, expert.horizon, expert.action_dim), "float32"),
    }
    graphs = tuple(stage.graph for stage in stages)
    names = [port.buffer for graph in graphs for port in graph.inputs + graph.outputs]
    return Program({name: kinds[name.partition("_")[0]] for name in names}, graphs, model.view_tokens, lengths), stages


def to_tensor(array: Array) -> Tensor:
    """A tensor on the array's memory. Neither numpy nor torch knows the other's bfloat16."""
    if array.dtype == numpy_dtype("bfloat16"):
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: Tensor) -> Array:
    """The inverse of `to_tensor`."""
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.detach().numpy()


def _deepstack(model: ActionModel) -> list[str]:
    return [f"deepstack_{index}" for index in range(min(len(model.vision.deepstack), len(model.language.layers)))]
