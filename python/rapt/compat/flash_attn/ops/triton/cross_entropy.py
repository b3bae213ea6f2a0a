"""Cross-entropy with label smoothing and a z-loss, over a vocabulary that ranks may share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from rapt._arrays.torch import internals
from rapt.compat._tensors import check_axes
from rapt.compat.flash_attn.utils.distributed import all_gather

__all__ = ["cross_entropy_loss"]

# Trainers choose this loss to save memory, so only so many logits are widened at a time.
_CHUNK_LOGITS = 1 << 24


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: distributed.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the z-loss that is part of it. The second is only for logging.

    Args:
        logits: (rows, classes).
        labels: (rows,). A label that is no class leaves only the smoothing and the z-loss.
        precomputed_lse: (rows,): the lse of `logits`. It is read without smoothing or a scale,
            outside torch.func and forward mode.
        label_smoothing: The share of the target that is spread evenly over the classes.
        logit_scale: Multiplies the logits first.
        lse_square_scale: The z-loss is this times the square of the lse.
        ignore_index: The label of rows that have no loss.
        inplace_backward: Has no effect.
        process_group: Its ranks hold equal runs of the classes, in order, and get the same losses.
    """
    check_axes("logits", logits, "rows", "classes")
    check_axes("labels", labels, logits.shape[0])
    lse = precomputed_lse if logit_scale == 1 and label_smoothing == 0 else None
    if lse is not None:
        check_axes("precomputed_lse", lse, logits.shape[0])
    ranks = 1 if process_group is None else distributed.get_world_size(process_group)
    rank = 0 if process_group is None else distributed.get_rank(process_group)
    classes, columns = ranks * logits.shape[1], labels.long() - rank * logits.shape[1]
    shares = 1 - label_smoothing, label_smoothing / classes
    if process_group is None and (internals.is_transforming() or internals.in_forward_mode()):
        # A given lse would lack its derivatives by the logits.
        lse, target = _summarise(logits, columns, None, logit_scale, shares)
    else:
        lse, target = _Summary.apply(logits, columns, lse, logit_scale, shares, process_group)

    is_class, is_ignored = (labels >= 0) & (labels < classes), labels == ignore_index
    z_losses = (lse_square_scale * lse.square()).masked_fill(is_ignored, 0)
    losses = torch.where(is_class, lse, label_smoothing * lse) - target + z_losses
    return losses.masked_fill(is_ignored, 0), z_losses.detach()


def _summarise(
    logits: Tensor, columns: Tensor, lse: Tensor | None, scale: float, shares: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Each row's lse, and its logits' sum under the target distribution, on this rank.

    The distribution has `shares`: one for the row's own column, and one more for every column.
    """
    wide = torch.promote_types(logits.dtype, torch.float32)
    if lse is None:
        lse = torch.cat([(x.to(wide) * scale).logsumexp(1) for (x,) in _chunks(logits)])
    index = columns.clamp(0, logits.shape[1] - 1)
    target = torch.where(index == columns, logits.gather(1, index[:, None])[:, 0].to(wide), 0)
    target = target * (scale * shares[0])
    if shares[1] != 0:  # A hidden class has the logit -inf, which must not meet a zero.
        sums = torch.cat([x.sum(1, dtype=wide) for (x,) in _chunks(logits)])
        target = target + sums * (scale * shares[1])
    return lse.to(wide, copy=True), target


class _Summary(torch.autograd.Function):
    """`_summarise` over all ranks, with a backward pass that keeps no copy of the logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        columns: Tensor,
        lse: Tensor | None,
        scale: float,
        shares: tuple[float, float],
        group: distributed.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        lse, target = _summarise(logits, columns, lse, scale, shares)
        if group is not None:
            parts = all_gather(torch.stack((lse, target))[None], group)
            lse, target = parts[:, 0].logsumexp(0), parts[:, 1].sum(0)
        ctx.save_for_backward(logits, columns, lse)
        ctx.scale, ctx.shares, ctx.group = scale, shares, group
        return lse, target

    @staticmethod
    def backward(ctx: Any, grad_lse: Tensor, grad_target: Tensor) -> Any:
        logits, columns, lse = ctx.saved_tensors
        if torch.is_grad_enabled() and ctx.group is not None:
            lse, grad_lse, grad_target = _shared(
                torch.stack((lse, grad_lse, grad_target)), ctx.group
            )
        index = columns.clamp(0, logits.shape[1] - 1)
        own, every = (grad_target * share for share in ctx.shares)
        rows = (x[:, None] for x in (lse, index, grad_lse, own * (index == columns), every))
        # Made from the incoming gradient, it is a batch if that is one.
        gradient, first = grad_lse.new_empty(logits.shape, dtype=logits.dtype), 0
        for x, lse, index, grad_lse, own, every in _chunks(logits, *rows):
            wide = x.to(lse.dtype, copy=True).mul_(ctx.scale).sub_(lse).exp_()
            wide = torch.addcmul(every, wide, grad_lse)
            gradient[first : first + x.shape[0]] = wide.scatter_add_(1, index, own).mul_(ctx.scale)
            first += x.shape[0]
        return gradient, None, None, None, None, None


def _shared(x: Tensor, group: distributed.ProcessGroup) -> Tensor:
    """Every rank has the same `x` and uses it on its own classes, so their gradients add up."""
    return x.detach() + all_gather((x - x.detach())[None], group).sum(0)


def _chunks(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """The same runs of rows of each tensor. The first is the logits."""
    if torch.compiler.is_compiling():  # The compiler fuses the widening away.
        return [tensors]
    rows = max(1, _CHUNK_LOGITS // tensors[0].shape[1])
    return list(zip(*(torch.split(tensor, rows) for tensor in tensors), strict=True))
