"""What the exporter and the engines ask of a kind of model. Nothing outside a family's folder names its layers."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Protocol

from msgspec import Meta
from torch import Tensor, nn

from twoam.config import Settings
from twoam.embodiment import Embodiment
from twoam.errors import InputError
from twoam.graphs import DType, Program
from twoam.prompt import PromptEncoder
from twoam.spec import Spec
from twoam_model.stages import StageModule

Size = Annotated[int, Meta(ge=1, le=1 << 20)]
Index = Annotated[int, Meta(ge=0, le=1 << 20)]
Tensors = dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class Options:
    """What another project's files do not record. Each is the option of `twoam-export` by that name."""

    conventions: Literal["libero", "raw"] | None = None
    backbone: str | None = None
    embodiment: Embodiment | None = None
    tokenizer: str | None = None
    openpi_config: str | None = None
    lerobot_version: str | None = None
    starvla: dict[str, Any] | None = None

    def allow(self, owner: str, *names: str) -> None:
        """Refuse any other option, which would otherwise be ignored."""
        given = [field.name for field in dataclasses.fields(self) if getattr(self, field.name) is not None]
        if unused := [f"--{name.replace('_', '-')}" for name in given if name not in names]:
            raise InputError(f"{' and '.join(unused)} cannot be used with {owner}. Leave that out")


class Contents(NamedTuple):
    """The fields of a `Checkpoint`."""

    config: Any
    spec: Spec
    tokenizer: str
    weights: Tensors


class Request(NamedTuple):
    """One sample, as serving would hand it to the graphs."""

    buffers: Mapping[str, Tensor]
    ids: Tensor
    """The command's tokens, without padding."""


class Family(Protocol):
    """Each `model` below is what `build` made."""

    name: str
    config: type[Settings]
    workloads: Sequence[str]
    """The names that follow `random:`."""
    files: Sequence[str]
    """Patterns for what it needs of a Hugging Face repository."""

    def find(self, folder: Path) -> Path | None:
        """The weights file to take, if `folder` is laid out as this family's trainers leave it."""

    def recognises(self, content: Mapping[str, Any]) -> bool:
        """Whether the content of another project's weights file is this family's."""

    def load(self, path: Path, content: dict[str, Any], options: Options) -> Contents:
        """That file, with what lies beside it. Anything that is missing or not understood is an error."""

    def workload(self, name: str, options: Options) -> Contents:
        """A description with no weights yet, which needs no download."""

    def build(self, config: Any, spec: Spec, prompt: PromptEncoder) -> nn.Module: ...

    def token_table(self, model: Any) -> Tensor:
        """The embeddings, which the host looks up."""

    def blocks(self, model: Any) -> list[nn.Module]:
        """The repeated modules, which the torch engine compiles one by one."""

    def cut(self, model: Any, spec: Spec, dtype: DType) -> tuple[Program, Sequence[StageModule[Any]]]:
        """The program that runs `model` with `dtype` activations, and the module behind each of its graphs."""

    def reference(self, model: Any, requests: Sequence[Request]) -> list[Tensors]:
        """For each request, what the buffers should come to hold, by the model's own forward pass."""
