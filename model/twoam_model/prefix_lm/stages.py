"""A prefix model cut into the graphs of `twoam.graphs`, with all that is constant computed beforehand.

The views' tokens see the text, so a new command on the same views reuses only the vision graph's work.
"""

import torch
from torch import Tensor, nn

from twoam.graphs import Buffer, DType, Graph, Port, Program
from twoam.images import pixel_buffer
from twoam.spec import Spec
from twoam_model.layers import weights_as
from twoam_model.prefix_lm.model import PrefixModel
from twoam_model.stages import TORCH_DTYPES, StageModule, assemble, parts


class VisionStage(StageModule[PrefixModel]):
    def __init__(self, model: PrefixModel, dtype: torch.dtype) -> None:
        super().__init__(model, Graph("vision", "vision", (Port("pixels"),), (Port("views"),)))
        self.markers = [rows.detach().to(dtype) for rows in model.markers()]

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"views": self.model.embed_views(inputs["pixels"], self.markers)}


class LanguageStage(StageModule[PrefixModel]):
    def __init__(self, model: PrefixModel, layers: range) -> None:
        state = [Port("state")] if model.state_tokens else []
        inputs = [Port(f"hidden_{layers[0]}", "prompt")] if layers[0] else [Port("views"), Port("text", "text"), *state]
        outputs = [f"hidden_{layers.stop}"] if layers.stop < len(model.layers) else []
        outputs += _cache([layer for layer in layers if layer in model.config.taps])
        ports = (*inputs, Port("padding", "prompt")), tuple(Port(name, "prompt") for name in outputs)
        super().__init__(model, Graph(f"language_{layers[0]}", "language", *ports))
        self.layers = layers

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if first := self.layers[0]:
            x = inputs[f"hidden_{first}"][None]
        else:
            x = self.model.embed_prefix(inputs["views"], inputs["text"], inputs.get("state"))
        tables = self.model.tables(inputs["padding"])
        results: dict[str, Tensor] = {}
        for index in self.layers:
            x, keys, values = self.model.layers[index](x, *tables)
            results |= {f"hidden_{index + 1}": x, f"keys_{index}": keys, f"values_{index}": values}
        return {port.name: results[port.name].squeeze(0) for port in self.graph.outputs}


class ExpertStage(StageModule[PrefixModel]):
    def __init__(self, model: PrefixModel, dtype: torch.dtype) -> None:
        inputs = [Port(name, "prompt") for name in [*_cache(list(model.config.taps)), "padding"]]
        inputs += [Port("start"), *([Port("state")] if model.expert.state_tokens else [])]
        super().__init__(model, Graph("expert", "expert", tuple(inputs), (Port("actions"), Port("velocities"))))
        with torch.no_grad(), weights_as(torch.float32, model.expert):
            self.schedule = [[tensor.to(dtype, copy=True) for tensor in step] for step in model.expert.schedule()]

    def step(self) -> nn.Module:
        return self.model.expert

    def compute(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        keys_values = [[inputs[name][None] for name in _cache([tap])] for tap in self.model.config.taps]
        memory = self.model.expert.read(keys_values, self.model.rotary, inputs["padding"], inputs.get("state"))
        actions, velocities = self.model.expert.flow(inputs["start"], memory, self.schedule)
        return {"actions": actions, "velocities": velocities}


def cut(model: PrefixModel, spec: Spec, dtype: DType) -> tuple[Program, list[StageModule[PrefixModel]]]:
    """The program that runs `model` with `dtype` activations, and the module behind each of its graphs."""
    language = [LanguageStage(model, layers) for layers in parts(model.layers)]
    stages = [VisionStage(model, TORCH_DTYPES[dtype]), *language, ExpertStage(model, TORCH_DTYPES[dtype])]
    config, tokens, horizon = model.config, model.max_tokens, spec.contract.horizon
    width = config.language.width
    kinds = {
        "pixels": pixel_buffer(spec),
        "views": Buffer((model.tokens_before_text - model.state_tokens, width), dtype),
        "text": Buffer((max(spec.prompt.buckets), width), dtype),
        "hidden": Buffer((tokens, width), dtype),
        **dict.fromkeys(["keys", "values"], Buffer((tokens, config.expert.kv_heads, config.expert.head_dim), dtype)),
        "padding": Buffer((tokens,), "float32"),
        "state": Buffer((1, config.state_dim or 1), "float32"),
        **dict.fromkeys(["start", "actions"], Buffer((1, horizon, config.flow.width), "float32")),
        "velocities": Buffer((config.flow.steps, horizon, config.flow.width), "float32"),
    }
    return assemble(stages, kinds, model.tokens_before_text, spec, text="text"), stages


def _cache(layers: list[int]) -> list[str]:
    return [f"{kind}_{layer}" for layer in layers for kind in ("keys", "values")]
