"""The differentiable collective that sequence-parallel models borrow from flash-attn."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

__all__ = ["all_gather"]


def all_gather(input_: Tensor, process_group: distributed.ProcessGroup | None) -> Tensor:
    """Joins every rank's tensor along the first axis.

    A rank's gradient is the sum, over all ranks, of the gradients of its own rows.
    """
    gathered: Tensor = _AllGather.apply(input_, process_group)
    return gathered


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: distributed.ProcessGroup | None) -> Tensor:
        ctx.group = group
        ranks = distributed.get_world_size(group)
        gathered = own.new_empty(ranks * len(own), *own.shape[1:])
        distributed.all_gather(list(gathered.tensor_split(ranks)), own.contiguous(), group)
        return gathered

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A reduce-scatter would move less, but Gloo, the CPU's back end, has long lacked one.
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=ctx.group)
        shares = total.tensor_split(distributed.get_world_size(ctx.group))
        return shares[distributed.get_rank(ctx.group)], None
