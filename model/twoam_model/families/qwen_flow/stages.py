"""The model cut into the graphs of `twoam.graphs`, for one sample, with all that is constant computed beforehand."""

from collections.abc import Sequence

import torch
from torch import Tensor

from twoam.graphs import Buffer, DType, Graph, Port, Program
from twoam.images import pixel_buffer
from twoam.spec import Spec
from twoam_model.families.qwen_flow.expert import Timing
from twoam_model.families.qwen_flow.model import ActionModel
from twoam_model.families.qwen_flow.vision import Stem
from twoam_model.layers import weights_as
from twoam_model.stages import TORCH_DTYPES, StageModule, assemble, parts


class VisionStage(StageModule[ActionModel]):
    def __init__(self, model: ActionModel, dtype: torch.dtype) -> None:
        outputs = (Port(name, "views") for name in ["hidden_0", *_deepstack(model).values()])
        super().__init__(model, Graph("vision", "vision", (Port("pixels"),), tuple(outputs)))
        with torch.no_grad(), weights_as(torch.float32, model.vision):
            self.stem = Stem(*(tensor.to(dtype).contiguous() for tensor in model.vision.stem()))
            self.markers = model.language.embedding(model.view_ids).to(dtype)

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        # TensorRT can do nothing with uint8 but cast it, so that comes before any reshape.
        rows = self.model.embed_views(inputs["pixels"].float()[None], self.markers, self.stem)
        return {port.name: tensor.squeeze(0) for port, tensor in zip(self.graph.outputs, rows, strict=False)}


class LanguageStage(StageModule[ActionModel]):
    def __init__(self, model: ActionModel, layers: range) -> None:
        cache = [f"{kind}_{layer}" for layer in layers for kind in ("keys", "values")]
        inputs = [Port(f"hidden_{layers[0]}", "new"), *(Port(name, "past") for name in cache)]
        deepstack = _deepstack(model, layers)
        inputs += [Port(name, "new") for name in deepstack.values()]
        kept = [layer for layer in layers if layer == layers[-1] or layer in model.config.taps.values()]
        outputs = [Port(name, "new") for name in [*(f"hidden_{layer + 1}" for layer in kept), *cache]]
        super().__init__(model, Graph(f"language_{layers[0]}", "language", tuple(inputs), tuple(outputs)))
        self.layers, self.deepstack = layers, deepstack

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        language, first = self.model.language, self.layers[0]
        x, start = inputs[f"hidden_{first}"][None], inputs[f"past_keys_{first}"].shape[0]
        tables = language.tables(start, start + x.shape[1])
        added = {feature: inputs[name] for feature, name in self.deepstack.items()}
        results: dict[str, Tensor] = {}
        for index in self.layers:
            past = inputs[f"past_keys_{index}"][None], inputs[f"past_values_{index}"][None]
            x, keys, values = language.step(index, x, tables, past, added)
            results |= {f"hidden_{index + 1}": x, f"keys_{index}": keys, f"values_{index}": values}
        return {port.name: results[port.name].squeeze(0) for port in self.graph.outputs}


class ExpertStage(StageModule[ActionModel]):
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


def cut(model: ActionModel, spec: Spec, dtype: DType) -> tuple[Program, list[StageModule[ActionModel]]]:
    """The program that runs `model` with `dtype` activations, and the module behind each of its graphs."""
    cuts = [LanguageStage(model, layers) for layers in parts(model.language.layers)]
    stages = [VisionStage(model, TORCH_DTYPES[dtype]), *cuts, ExpertStage(model, TORCH_DTYPES[dtype])]
    language, expert, tokens = model.config.language, model.config.expert, model.view_tokens + max(spec.prompt.buckets)
    kinds = {
        "pixels": pixel_buffer(spec),
        **dict.fromkeys(["hidden", "deepstack"], Buffer((tokens, language.width), dtype)),
        **dict.fromkeys(["keys", "values"], Buffer((tokens, language.kv_heads, language.head_dim), dtype)),
        "padding": Buffer((tokens,), "float32"),
        "state": Buffer((1, expert.state_dim or 1), "float32"),
        **dict.fromkeys(["start", "actions"], Buffer((1, expert.horizon, expert.action_dim), "float32")),
        "pin": Buffer((1, expert.horizon, 1), "float32"),
        "velocities": Buffer((expert.flow_steps, expert.horizon, expert.action_dim), "float32"),
    }
    return assemble(stages, kinds, model.view_tokens, spec, text="hidden_0"), stages


def _deepstack(model: ActionModel, layers: range | None = None) -> dict[int, str]:
    """The buffer of each DeepStack feature that those layers add, or that any does."""
    layers, features = layers or range(len(model.language.layers)), range(len(model.vision.deepstack))
    return {index: f"deepstack_{index}" for index in features if model.language.deepstack_step(index) in layers}
