"""The whole Action Model: its views, a command and the robot's state to a chunk of normalised actions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoam.codec import Codec
from twoam.errors import InputError
from twoam.graphs import MASKED
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model.families.qwen_flow.config import ModelConfig
from twoam_model.families.qwen_flow.expert import Expert, Memory
from twoam_model.families.qwen_flow.language import LanguageModel, token_positions, view_starts
from twoam_model.families.qwen_flow.vision import Stem, VisionTower


class Inputs(NamedTuple):
    pixels: Tensor
    """uint8 [batch, views, height, width, 3], from `twoam.images.encode_view`."""
    ids: Tensor
    """int64 [batch, tokens], from `PromptEncoder.encode`, padded on the right with any id."""
    lengths: Tensor
    """int64 [batch]: how many of the ids are real."""
    state: Tensor | None
    """float32 [batch, 10], from `Codec.encode_state`."""


class ActionModel(nn.Module):
    view_ids: Tensor

    def __init__(self, config: ModelConfig, spec: Spec, prompt: PromptEncoder) -> None:
        super().__init__()
        _check(config, spec)
        self.config = config
        self.view_tokens, self._starts = len(prompt.view_ids), view_starts(prompt.is_image, len(spec.views))
        length = self.view_tokens + max(spec.prompt.buckets)
        self.vision = VisionTower(config.vision, spec.contract.image_size, config.language.width)
        positions = token_positions(self._starts, self.vision.grid, length)
        self.language = LanguageModel(config.language, max(config.taps.values()) + 1, positions)
        self.expert = Expert(config.expert, config.taps, config.language.width)
        self.register_buffer("view_ids", torch.tensor(prompt.view_ids, device="cpu"), persistent=False)

    def embed_views(self, pixels: Tensor, markers: Tensor, stem: Stem | None = None) -> list[Tensor]:
        """The prompt up to the command, [batch, view_tokens, width], then each DeepStack feature likewise.

        `markers` is the embedding of `view_ids`: the text around the images.
        """
        batch = pixels.shape[0]
        tokens, *deepstack = self.vision(pixels.flatten(0, 1), stem)
        markers = markers.to(tokens.dtype).expand(batch, -1, -1)

        def place(images: Tensor, around: Tensor) -> Tensor:
            pieces, done = [], 0
            for start, view in zip(
                self._starts, images.unflatten(0, (batch, len(self._starts))).unbind(1), strict=True
            ):
                pieces += [around[:, done:start], view]
                done = start + view.shape[1]
            return torch.cat([*pieces, around[:, done:]], dim=1)

        nothing = torch.zeros_like(markers)
        return [place(tokens, markers), *(place(feature, nothing) for feature in deepstack)]

    def backbone(self, pixels: Tensor, ids: Tensor) -> list[Tensor]:
        """Each language layer's output, [batch, view_tokens + tokens, width]."""
        return self.read_prompt(self.embed_views(pixels, self.language.embedding(self.view_ids)), ids)

    def read_prompt(self, views: list[Tensor], ids: Tensor) -> list[Tensor]:
        """The language half of `backbone`, on what `embed_views` gave."""
        tokens, *deepstack = views
        x = torch.cat([tokens, self.language.embedding(ids)], dim=1)
        return self.language(x, [F.pad(feature, (0, 0, 0, ids.shape[1])) for feature in deepstack])

    def read(self, hidden: list[Tensor], inputs: Inputs) -> Memory:
        index = torch.arange(hidden[0].shape[1], device=hidden[0].device)
        bias = MASKED * (index >= self.view_tokens + inputs.lengths[:, None])
        return self.expert.read(hidden, bias, inputs.state)

    def forward(
        self, inputs: Inputs, noisy: Tensor, time: Tensor, pin: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """One training pass: the velocity at `noisy` and `time` (see `Expert.forward`), and the backbone's outputs."""
        hidden = self.backbone(inputs.pixels, inputs.ids)
        return self.expert(noisy, self.expert.timing(time), self.read(hidden, inputs), pin), hidden

    def predict(self, inputs: Inputs, start: Tensor, pin: Tensor | None = None) -> Tensor:
        """Normalised actions [batch, horizon, action_dim]. See `Expert.flow`."""
        memory = self.read(self.backbone(inputs.pixels, inputs.ids), inputs)
        pin = torch.zeros_like(start[..., :1]) if pin is None else pin
        return self.expert.flow(start, pin, memory, self.expert.schedule())[0]


def _check(config: ModelConfig, spec: Spec) -> None:
    expert = config.expert
    agreements = {
        "horizon": (expert.horizon, spec.contract.horizon),
        "action width": (expert.action_dim, Codec(spec).action_width),
        "view grid": (config.vision.grid(spec.contract.image_size), spec.prompt.view_grid),
    }
    for name, (in_model, in_spec) in agreements.items():
        if in_model != in_spec:
            raise InputError(f"the model's {name} is {in_model}, but its description says {in_spec}")
    if (expert.state_dim or spec.prompt.state_as_text) and spec.state_stats is None:
        raise InputError("the model takes the robot's state, but its state statistics are missing")
    if expert.state_dim not in (None, state_width := Codec(spec).state_width):
        raise InputError(f"the model's state has {expert.state_dim} dimensions, not {state_width}")
