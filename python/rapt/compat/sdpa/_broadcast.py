"""Brings SDPA's ranks, broadcasts and head counts into Rapt's form, by views alone."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from rapt._errors import ArgumentError
from rapt.compat.sdpa._masks import check_mask, mask_option

# `rapt.attention` or `rapt.attention_packed`, lacking only q, k, v, the layout and the mask.
Kernel = Callable[..., Tensor]

_HEADS = -3


def attend(
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    enable_gqa: bool,
    tokens_first: bool,
) -> Tensor:
    """Attention over (..., H, L, D). With `tokens_first` the result lies as (..., L, H, D)."""
    rank = max(q.dim(), k.dim(), v.dim())
    # Rapt always has an axis of heads.
    q, k, v = (_with_rank(tensor, max(rank, 3)) for tensor in (q, k, v))
    leading = _leading_shape(q, k, v, enable_gqa)
    if mask is not None:
        check_mask(mask, (*leading, q.shape[-2], k.shape[-2])[-rank:])
        mask = _with_rank(mask, q.dim())

    # Rapt's heads have at least one channel. One of zeros changes no score.
    value_channels = v.shape[-1]
    if q.shape[-1] == 0 and k.shape[-1] == 0:
        q, k = functional.pad(q, (0, 1)), functional.pad(k, (0, 1))
    if value_channels == 0:
        v = functional.pad(v, (0, 1))

    batch, k_heads, v_heads = leading[:-1], k.shape[_HEADS], v.shape[_HEADS]
    q = _expand(q, leading)
    k = _expand(k, (*batch, v_heads if k_heads == 1 else k_heads))
    v = _expand(v, (*batch, k_heads if v_heads == 1 else v_heads))
    if k.shape[_HEADS] != v.shape[_HEADS]:
        out = _attend_by_runs(kernel, q, k, v, mask)
    elif tokens_first:
        q, k, v = (tensor.transpose(_HEADS, -2) for tensor in (q, k, v))
        out = kernel(q, k, v, layout="bshd", **mask_option(mask)).transpose(_HEADS, -2)
    else:
        out = kernel(q, k, v, layout="bhsd", **mask_option(mask))

    if value_channels == 0:
        out = out[..., :0]
    return out.squeeze(0) if rank == 2 else out


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _expand(tensor: Tensor, leading: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape[:-2] == leading else tensor.expand(*leading, -1, -1)


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The batch axes and the heads of the result."""
    leading = list(q.shape[:-2])
    for name, tensor in (("key", k), ("value", v)):
        for axis, size in enumerate(tensor.shape[:-2]):
            if size == leading[axis] or size == 1:
                continue
            is_heads = axis == len(leading) - 1
            if is_heads and enable_gqa:
                if size == 0 or leading[axis] % size != 0:
                    raise ArgumentError(
                        f"{name} has {size} heads; expected a divisor of query's {leading[axis]}"
                    )
            elif leading[axis] == 1:
                leading[axis] = size
            else:
                raise ArgumentError(
                    f"query, key and value are read as {tuple(q.shape)}, {tuple(k.shape)} and "
                    f"{tuple(v.shape)}; expected the axes before the last two to broadcast"
                    + (". Grouped heads need enable_gqa=True." if is_heads else "")
                )
    return tuple(leading)


def _attend_by_runs(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """K and V have different head counts, which no one view can reconcile.

    So each run of query heads that share both their K and their V gets a call of its own.
    """
    heads = q.shape[_HEADS]
    if heads == 0:
        return kernel(q, k[..., :0, :, :], v[..., :0, :, :], layout="bhsd")
    k_group, v_group = heads // k.shape[_HEADS], heads // v.shape[_HEADS]
    firsts = [head for head in range(heads) if head % k_group == 0 or head % v_group == 0]
    lengths = [end - first for first, end in itertools.pairwise([*firsts, heads])]

    # Unlike slices, the parts of a split share one gradient buffer.
    q_runs = q.split_with_sizes(lengths, _HEADS)
    k_heads, v_heads = k.chunk(k.shape[_HEADS], _HEADS), v.chunk(v.shape[_HEADS], _HEADS)
    masks: list[Tensor | None] = [mask] * len(lengths)
    if mask is not None and mask.shape[_HEADS] != 1:
        masks = list(mask.split_with_sizes(lengths, _HEADS))
    outs = [
        kernel(
            run, k_heads[head // k_group], v_heads[head // v_group],
            layout="bhsd", **mask_option(own),
        )
        for head, run, own in zip(firsts, q_runs, masks, strict=True)
    ]  # fmt: skip
    return torch.cat(outs, _HEADS)
