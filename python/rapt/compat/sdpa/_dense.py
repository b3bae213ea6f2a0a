"""Brings SDPA's masks, ranks, broadcasts and head counts into Rapt's form, by views alone."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rapt._arrays.torch import inputs, internals, library
from rapt._calls import Call
from rapt._errors import ArgumentError, ArgumentTypeError
from rapt.compat._tensors import attend, check_tensor

Shape = tuple[int, ...]

_HEADS = -3


def is_causal_bias(mask: object) -> bool:
    """Whether `mask` is a `CausalBias`, a tensor whose data mean nothing.

    It is told by its attributes, as importing the class would import all of Dynamo.
    """
    return isinstance(mask, Tensor) and hasattr(mask, "seq_len_kv") and hasattr(mask, "variant")


def set_mask(call: Call, mask: Tensor) -> None:
    """Gives a call its `attn_mask`, whose shape and type Rapt then checks."""
    check_tensor("attn_mask", mask)
    if is_causal_bias(mask):
        if call["causal"]:
            raise ArgumentError("attn_mask is a CausalBias; expected is_causal=False with it")
        call["q_start"] = _causal_bias_start(mask, call["q"].shape[-2], call["k"].shape[-2])
        call["causal"] = True
        return
    is_bool = mask.dtype is torch.bool
    if is_bool and torch.is_grad_enabled():
        mask = _for_backward(mask, call)
    if mask.ndim != 2:
        mask = _with_rank(mask, call["q"].ndim)
    call["mask" if is_bool else "bias"] = mask


def _causal_bias_start(bias: Any, queries: int, keys: int) -> int:
    """The position of the first query under a `CausalBias`."""
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if bias.seq_len_kv != keys or (bias.seq_len_q != queries and bias.seq_len_q != 1):
        raise ArgumentError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"expected one for {queries} and {keys}"
        )
    start: int = bias.seq_len_kv - bias.seq_len_q
    return start


def _for_backward(mask: Tensor, call: Call) -> Tensor:
    """PyTorch keeps its own conversion of a bool mask, so a program may change the original."""
    # Under vmap a tensor does not show that it requires a gradient.
    is_hidden = not torch.compiler.is_dynamo_compiling() and internals.is_transforming()
    if not (is_hidden or library.may_be_differentiated(call["q"], call["k"], call["v"])):
        return mask
    # The operator's copy is one that a compiler cannot leave out.
    return (
        inputs.frozen("attn_mask", mask) if internals.is_intercepted() else library.snapshot(mask)
    )


def check_mask(mask: Tensor | None, scores: Shape) -> None:
    """Refuses, in SDPA's words, a mask that Rapt would refuse in its own."""
    if mask is None or is_causal_bias(mask):
        return
    check_tensor("attn_mask", mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ArgumentTypeError(f"attn_mask is {mask.dtype}; expected bool or a float type")
    missing = len(scores) - mask.dim()
    if missing < 0 or any(
        size != 1 and size != scores[missing + axis] for axis, size in enumerate(mask.shape)
    ):
        raise ArgumentError(
            f"attn_mask has shape {tuple(mask.shape)}; expected one that broadcasts to "
            f"(..., queries, keys) = {scores}"
        )


def attend_broadcast(
    call: Call,
    mask: Tensor | None,
    enable_gqa: bool,
    tokens_first: bool,
    kernel: Callable[[Call], Tensor] = attend,
) -> Tensor:
    """Attention over (..., H, L, D). With `tokens_first` the result lies as (..., L, H, D)."""
    q, k, v = call["q"], call["k"], call["v"]
    rank = max(q.ndim, k.ndim, v.ndim)
    if rank < 3 or not q.ndim == k.ndim == v.ndim:
        # Rapt always has an axis of heads.
        q, k, v = (_with_rank(tensor, max(rank, 3)) for tensor in (q, k, v))
    # Shapes are read once, as tuples: PyTorch's own are slow to make and to slice.
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    leading = _leading_shape(q_shape, k_shape, v_shape, enable_gqa)
    if mask is not None:
        check_mask(mask, (*leading, q_shape[-2], k_shape[-2])[-rank:])

    # Rapt's heads have at least one channel. One of zeros changes no score.
    value_channels = v_shape[-1]
    if q_shape[-1] == 0 and k_shape[-1] == 0:
        q, k = functional.pad(q, (0, 1)), functional.pad(k, (0, 1))
    if value_channels == 0:
        v = functional.pad(v, (0, 1))

    k_heads = v_shape[_HEADS] if k_shape[_HEADS] == 1 else k_shape[_HEADS]
    v_heads = k_shape[_HEADS] if v_shape[_HEADS] == 1 else v_shape[_HEADS]
    call["q"] = _expand(q, q_shape, leading)
    call["k"] = _expand(k, k_shape, (*leading[:-1], k_heads))
    call["v"] = _expand(v, v_shape, (*leading[:-1], v_heads))
    if mask is not None:
        set_mask(call, mask)
    if k_heads != v_heads:
        out = _attend_by_runs(call, kernel)
    else:
        out = kernel({**call, "_transposed": tokens_first})

    if value_channels == 0:
        out = out[..., :0]
    return out.squeeze(0) if rank == 2 else out


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim >= rank else tensor[(None,) * (rank - tensor.ndim)]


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


def _attend_by_runs(call: Call, kernel: Callable[[Call], Tensor]) -> Tensor:
    """K and V have different head counts, which no one view can reconcile.

    So each run of query heads that share both their K and their V gets a call of its own.
    """
    q, k, v = call["q"], call["k"], call["v"]
    heads = q.shape[_HEADS]
    if heads == 0:
        return kernel({**call, "k": k[..., :0, :, :], "v": v[..., :0, :, :]})
    k_group, v_group = heads // k.shape[_HEADS], heads // v.shape[_HEADS]
    firsts = [head for head in range(heads) if head % k_group == 0 or head % v_group == 0]
    lengths = [end - first for first, end in itertools.pairwise([*firsts, heads])]

    # Unlike slices, the parts of a split share one gradient buffer.
    k_heads, v_heads = k.chunk(k.shape[_HEADS], _HEADS), v.chunk(v.shape[_HEADS], _HEADS)
    runs = [{**call, "k": k_heads[h // k_group], "v": v_heads[h // v_group]} for h in firsts]
    for name in ("q", "mask", "bias"):
        if name in call and call[name].ndim > 2 and call[name].shape[_HEADS] != 1:
            for run, own in zip(runs, call[name].split_with_sizes(lengths, _HEADS), strict=True):
                run[name] = own
    return torch.cat([kernel(run) for run in runs], _HEADS)
