"""Collectives between an engine's ranks, through Gloo. vLLM's own for CPUs need its compiled extension."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class GlooCommunicator(DeviceCommunicatorBase):
    """Adds what experts need under data parallelism: every rank's tokens go to all ranks, and their sums come back.

    The base class would skip that exchange without a word, and the answers would be wrong.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.combine(*args, **kwargs)

    def all_gatherv(
        self, parts: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        """Joins each rank's part along `dim`. `sizes` has their lengths, if they differ."""
        if isinstance(parts, list):
            return [self.all_gatherv(part, dim, sizes) for part in parts]
        own = parts.movedim(dim, 0).contiguous()
        pieces = []
        for rank, size in enumerate(sizes or [len(own)] * self.world_size):
            piece = own if rank == self.rank_in_group else own.new_empty(size, *own.shape[1:])
            dist.broadcast(piece, src=self.ranks[rank], group=self.device_group)
            pieces.append(piece)
        return torch.cat(pieces).movedim(0, dim)

    def reduce_scatterv(self, whole: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        """Sums over the ranks, and returns this rank's part along `dim`."""
        total = self.all_reduce(whole.clone(memory_format=torch.contiguous_format))
        parts = total.split(sizes or whole.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()
