"""Reading tensors from files without running any code in them, and loading them strictly."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from twoam.errors import InputError


def read_file(path: Path) -> dict[str, Any]:
    """The mapping in a `.safetensors` or torch file. Its tensors are mapped, not read."""
    if not path.is_file():
        raise InputError(f"{path} is a folder, not a checkpoint file" if path.is_dir() else f"{path} does not exist")
    try:
        if path.suffix.lower() == ".safetensors":
            return dict(load_file(path))
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged or holds pickled code, which twoam never runs. Save tensors only"
        ) from None
    except (RuntimeError, OSError, EOFError, ValueError, SafetensorError):
        raise InputError(f"{path} is truncated, damaged or not a checkpoint. Copy or download it again") from None
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise InputError(f"{path} holds a {type(content).__name__}, not a checkpoint")
    return content


class Source:
    """Another project's tensors, handed out once each, so that a missing or left-over one is an error."""

    def __init__(self, tensors: Mapping[str, Tensor], name: str) -> None:
        self._tensors, self.name = dict(tensors), name

    def __contains__(self, key: str) -> bool:
        return key in self._tensors

    def peek(self, key: str) -> Tensor:
        if key not in self._tensors:
            raise InputError(f"{self.name} lacks the tensor {key}")
        return self._tensors[key]

    def shape(self, key: str, rank: int = 2) -> tuple[int, ...]:
        if (tensor := self.peek(key)).ndim != rank or not tensor.numel():
            raise InputError(f"{self.name}: {key} has shape {list(tensor.shape)}, and {rank} sides are expected")
        return tuple(tensor.shape)

    def rename(self, old: str, new: str) -> None:
        self._tensors = {key.replace(old, new): value for key, value in self._tensors.items()}

    def take(self, key: str) -> Tensor:
        self.peek(key)
        return self._tensors.pop(key)

    def module(self, ours: str, *theirs: str, bias: bool = True) -> dict[str, Tensor]:
        """The weight and bias of our module `ours`, from one of theirs or from several stacked along the outputs."""
        parts = {kind: [self.take(f"{name}.{kind}") for name in theirs] for kind in ("weight", "bias")[: 1 + bias]}
        if len({part.shape[1:] for part in parts["weight"]}) > 1:
            raise InputError(f"{self.name}: the tensors {', '.join(theirs)} differ in width")
        return {f"{ours}.{kind}": torch.cat(part) if len(part) > 1 else part[0] for kind, part in parts.items()}

    def modules(
        self, ours: str, theirs: str, parts: Mapping[str, Iterable[str]], bias: bool = True
    ) -> dict[str, Tensor]:
        """`module` for each child of `ours`, from those children of `theirs` that `parts` gives it."""
        weights: dict[str, Tensor] = {}
        for child, names in parts.items():
            weights |= self.module(f"{ours}.{child}", *(f"{theirs}.{name}" for name in names), bias=bias)
        return weights

    def count(self, prefix: str) -> int:
        """How many numbered modules follow `prefix`."""
        numbers = [key[len(prefix) :].partition(".")[0] for key in self._tensors if key.startswith(prefix)]
        return 1 + max((int(number) for number in numbers if number.isdigit()), default=-1)

    def drop(self, *prefixes: str) -> None:
        self._tensors = {key: value for key, value in self._tensors.items() if not key.startswith(prefixes)}

    def finish(self) -> None:
        if self._tensors:
            raise InputError(f"{self.name} has tensors that twoam does not know: {_some(self._tensors)}")


def check(module: nn.Module, weights: Mapping[str, Tensor], source: str) -> None:
    """Raise unless `weights` are exactly the tensors of `module`."""
    expected = module.state_dict()
    if missing := expected.keys() - weights.keys():
        raise InputError(f"{source} lacks the tensor {_some(missing)}")
    if unknown := weights.keys() - expected.keys():
        raise InputError(f"{source} has tensors that its config has no place for: {_some(unknown)}")
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise InputError(f"{source}: {name} is not a floating-point tensor")
        if tensor.shape != expected[name].shape:
            raise InputError(f"{source}: {name} has shape {list(tensor.shape)}, not {list(expected[name].shape)}")


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:3]) + (f" and {len(ordered) - 3} more" if len(ordered) > 3 else "")
