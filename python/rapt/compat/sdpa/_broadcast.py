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
Shape = tuple[int, ...]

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
    # Shapes are read once, as tuples: PyTorch's own are slow to make and to slice.
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    rank = max(len(q_shape), len(k_shape), len(v_shape))
    # Rapt always has an axis of heads.
    if rank < 3 or not len(q_shape) == len(k_shape) == len(v_shape):
        q, k, v = (_with_rank(tensor, max(rank, 3)) for tensor in (q, k, v))
        q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    leading = _leading_shape(q_shape, k_shape, v_shape, enable_gqa)
    if mask is not None:
        check_mask(mask, (*leading, q_shape[-2], k_shape[-2])[-rank:])
        mask = _with_rank(mask, len(q_shape))

    # Rapt's heads have at least one channel. One of zeros changes no score.
    value_channels = v_shape[-1]
    if q_shape[-1] == 0 and k_shape[-1] == 0:
        q, k = functional.pad(q, (0, 1)), functional.pad(k, (0, 1))
    if value_channels == 0:
        v = functional.pad(v, (0, 1))

    k_heads = v_shape[_HEADS] if k_shape[_HEADS] == 1 else k_shape[_HEADS]
    v_heads = k_shape[_HEADS] if v_shape[_HEADS] == 1 else v_shape[_HEADS]
    q = _expand(q, q_shape, leading)
    k = _expand(k, k_shape, (*leading[:-1], k_heads))
    v = _expand(v, v_shape, (*leading[:-1], v_heads))
    if k_heads != v_heads:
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


def _expand(tensor: Tensor, shape: Shape, leading: Shape) -> Tensor:
    return tensor if shape[:-2] == leading else tensor.expand(*leading, -1, -1)


def _leading_shape(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> Shape:
    """The batch axes and the heads of the result."""
    leading = list(q[:-2])
    for name, shape in (("key", k), ("value", v)):
        for axis, size in enumerate(shape[:-2]):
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
                    f"query, key and value are read as {q}, {k} and {v}; "
                    "expected the axes before the last two to broadcast"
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
