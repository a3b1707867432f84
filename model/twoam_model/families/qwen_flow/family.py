"""Qwen3-VL with a flow-matching expert, as a `Family`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from twoam.config import Settings
from twoam.graphs import DType, Program
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model.families.qwen_flow import stages, starvla, synthetic
from twoam_model.families.qwen_flow.config import ModelConfig
from twoam_model.families.qwen_flow.model import ActionModel, Inputs
from twoam_model.families.qwen_flow.starvla import run
from twoam_model.family import Contents, Options, Request, Tensors
from twoam_model.layers import weights_as
from twoam_model.stages import StageModule


class QwenFlow:
    name = "qwen_flow"
    config: type[Settings] = ModelConfig
    workloads: Sequence[str] = tuple(synthetic.WORKLOADS)
    files: Sequence[str] = ("*.pt", "steps_*.safetensors", "*/*.safetensors", *run.FILES)

    def find(self, folder: Path) -> Path | None:
        return run.newest_checkpoint(folder)

    def recognises(self, content: Mapping[str, Any]) -> bool:
        return starvla.is_starvla(content)

    def load(self, path: Path, content: dict[str, Any], options: Options) -> Contents:
        return starvla.import_starvla(path, content, options)

    def workload(self, name: str, options: Options) -> Contents:
        options.allow(f"random:{name}")
        return synthetic.describe(*synthetic.WORKLOADS[name])

    def build(self, config: ModelConfig, spec: Spec, prompt: PromptEncoder) -> ActionModel:
        return ActionModel(config, spec, prompt)

    def token_table(self, model: ActionModel) -> Tensor:
        return model.language.embedding.weight

    def blocks(self, model: ActionModel) -> list[nn.Module]:
        return [*model.vision.blocks, *model.language.layers, *model.expert.blocks]

    def cut(self, model: ActionModel, spec: Spec, dtype: DType) -> tuple[Program, Sequence[StageModule[Any]]]:
        return stages.cut(model, spec, dtype)

    def reference(self, model: ActionModel, requests: Sequence[Request]) -> list[Tensors]:
        """All requests in one batch, as training takes them."""

        def stacked(name: str) -> Tensor:
            return torch.cat([request.buffers[name] for request in requests])

        inputs = Inputs(
            pixels=stacked("pixels").unflatten(0, (len(requests), -1)),
            ids=nn.utils.rnn.pad_sequence([request.ids for request in requests], batch_first=True),
            lengths=torch.tensor([len(request.ids) for request in requests]),
            state=stacked("state") if "state" in requests[0].buffers else None,
        )
        with weights_as(torch.float32, model.vision.patch_embedding):  # Its weights are read, and it is never run.
            views = model.embed_views(inputs.pixels, model.language.embedding(model.view_ids))
        hidden = model.read_prompt(views, inputs.ids)
        memory = model.read(hidden, inputs)
        actions, velocities = model.expert.flow(stacked("start"), stacked("pin"), memory, model.expert.schedule())
        whole = {"hidden_0": views[0], "actions": actions[:, None], "velocities": torch.stack(velocities, dim=1)}
        whole |= {f"deepstack_{index}": feature for index, feature in enumerate(views[1:])}
        return [
            {name: tensor[index] for name, tensor in whole.items()}
            | {
                f"hidden_{layer + 1}": output[index, : model.view_tokens + length]
                for layer, output in enumerate(hidden)
            }
            for index, length in enumerate(inputs.lengths.tolist())
        ]
