"""One process or many. accelerate finds the processes and their devices, and FSDP shards the weights over them."""

import functools
from collections.abc import Mapping

import torch
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from twoam_model.families.qwen_flow.language import LanguageLayer
from twoam_model.families.qwen_flow.vision import VisionBlock
from twoam_train.config import TrainSettings


class Processes:
    def __init__(self) -> None:
        state = PartialState(cpu=not torch.cuda.is_available())
        self.device: torch.device = state.device
        self.rank: int = state.process_index
        self.count: int = state.num_processes
        self.wait_for_everyone = state.wait_for_everyone
        self.close = state.destroy_process_group

    def place(self, module: nn.Module, settings: TrainSettings) -> None:
        """Move `module` to the devices a block at a time, so that no process holds all of it in fp32.

        accelerate's own FSDP wrapper skips CPUs. Calling FSDP here lets tests run the code that GPUs run.
        """
        # The expert's blocks are read outside their `forward`, so they stay in the root's shard.
        blocks = [block for block in module.modules() if isinstance(block, VisionBlock | LanguageLayer)]
        mesh = init_device_mesh(self.device.type, (self.count,)) if self.count > 1 else None
        policy = MixedPrecisionPolicy(
            torch.bfloat16 if settings.bf16 else None, torch.float32, cast_forward_inputs=False
        )
        for block in [*blocks, module]:
            for weight in block.parameters():
                if not isinstance(weight, DTensor) and (weight.requires_grad or not settings.bf16):
                    weight.data = weight.data.float()
            if settings.recompute and block is not module:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
            if mesh is None:
                block.to(self.device)
            else:
                fully_shard(block, mesh=mesh, mp_policy=policy)
        register_fsdp_forward_method(module, "predict")  # It must gather the root's weights, as `forward` does.

    def reshard(self, module: nn.Module) -> None:
        """After a forward pass with no backward pass, FSDP leaves the root's weights gathered."""
        if isinstance(module, FSDPModule):
            module.reshard()

    def mean(self, values: Tensor) -> list[float]:
        if self.count > 1:
            torch.distributed.all_reduce(values)
        return (values / self.count).tolist()

    def any(self, flag: bool) -> bool:
        return self.mean(torch.tensor([float(flag)], device=self.device))[0] > 0

    def gather(self, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Whole copies on the first process's CPU, and nothing on the others. Every process must call it."""
        copies = {}
        for name, tensor in tensors.items():
            tensor = whole(tensor.detach())
            if self.rank == 0:
                copies[name] = tensor.to("cpu", dtype, copy=True)
        return copies


@torch.no_grad()
def shards(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """This process's part of each tensor, as a plain tensor on the same memory."""
    return {name: part.to_local() if isinstance(part, DTensor) else part for name, part in tensors.items()}


def restore(tensors: Mapping[str, Tensor], saved_shards: Mapping[str, Tensor]) -> None:
    for name, part in shards(tensors).items():
        part.copy_(saved_shards[name])


def sharded_like(part: Tensor, weight: Tensor) -> Tensor:
    """A shard as part of a tensor that is laid out as `weight` is. Scalars are never sharded."""
    if not isinstance(weight, DTensor) or part.ndim == 0:
        return part
    layout = weight.device_mesh, weight.placements
    return DTensor.from_local(part.to(weight.device), *layout, shape=weight.shape, stride=weight.stride())


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
