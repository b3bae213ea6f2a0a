"""`flex_attention` itself."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

from rapt import _scalars
from rapt._api.attention import attention, attention_with_maxima
from rapt._arrays import gpu_device
from rapt._errors import ArgumentError
from rapt.compat import _count
from rapt.compat._tensors import (
    autocast,
    check_axes,
    check_tensor,
    has_tokens_outside_heads,
    in_order_of,
    is_autocast,
)
from rapt.compat.flex._functions import Mod
from rapt.compat.flex._visibility import mask_option

FlexKernelOptions = dict[str, Any]


class AuxRequest(NamedTuple):
    """What `flex_attention` is to return beside its result."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """Each is (B, H, Lq), with -inf in a row that sees no key; or None if it was not asked for."""

    lse: Tensor | None = None
    max_scores: Tensor | None = None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: pytorch.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, in memory linear in the lengths.

    Args:
        query: (B, H, Lq, D).
        key: (B, Hk, Lk, D). Its B may be 1.
        value: (B, Hk, Lk, Dv). Its B may be 1.
        score_mod: `(score, b, h, q_idx, kv_idx) -> score`, applied to the scaled scores. The
            tensors that it captures get gradients.
        block_mask: Rapt's or PyTorch's own, for exactly Lq queries and Lk keys.
        scale: By default 1 / sqrt(D).
        enable_gqa: Let Hk be any divisor of H.
        return_lse: The older spelling of `return_aux=AuxRequest(lse=True)`, which gives the lse
            itself in place of an `AuxOutput`.
        kernel_options: Hints for PyTorch's kernels. None of them changes the result, or has any
            effect here.
        return_aux: Also return each row's natural log-sum-exp, its highest score, or both. The
            latter has no gradient.

    Returns:
        (B, H, Lq, Dv), with zeros in rows that see no key; or a pair of that and an `AuxOutput`.
    """
    _check_inputs(query, key, value, _scalars.flag("enable_gqa", enable_gqa))
    wanted = _wanted(_scalars.flag("return_lse", return_lse), return_aux)
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise _scalars.wrong_type("kernel_options", kernel_options, "a dict, or None")
    batch, heads, q_len, _ = query.shape
    mask = None
    if block_mask is not None:
        mask = mask_option(block_mask, (batch, heads, q_len, key.shape[2]), gpu_device(query))

    q, k, v = query, key, value
    if is_autocast(query):
        # Done before broadcasting, since the cast of a broadcast view is a full copy.
        q, k, v = autocast(q), autocast(k), autocast(v)
    k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    # Callers `view` PyTorch's result, which lies in memory as the query does.
    tokens_first = has_tokens_outside_heads(query)
    if tokens_first:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    options: dict[str, Any] = {
        "layout": "bshd" if tokens_first else "bhsd",
        "q_start": 0,
        "mask": mask,
        "scale": scale,
        "score_mod": score_mod,
    }
    lse = maxima = None
    if wanted.max_scores:
        out, lse, maxima = attention_with_maxima(q, k, v, **options)
    elif wanted.lse:
        out, lse = attention(q, k, v, return_lse=True, **options)
    else:
        out = attention(q, k, v, **options)
    out = in_order_of(query, out.transpose(1, 2) if tokens_first else out)

    _count.served("flex")
    if return_aux is not None:
        return out, AuxOutput(lse if wanted.lse else None, maxima)
    return (out, lse) if return_lse else out


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    """What Flex asks beyond `rapt.attention`, which checks the rest."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.is_nested:
            raise ArgumentError(
                f"{name} is a nested tensor; expected a dense one. "
                "rapt.attention_packed takes sequences of several lengths."
            )
        check_axes(name, tensor, "batch", "heads", "tokens", "channels")
        if tensor.shape[0] != query.shape[0] and tensor.shape[0] != 1:
            raise ArgumentError(
                f"{name} has a batch of {tensor.shape[0]}; expected 1, or query's {query.shape[0]}"
            )
    if not enable_gqa and key.shape[1] != query.shape[1]:
        raise ArgumentError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; "
            "expected the same number, or enable_gqa=True"
        )


def _wanted(return_lse: bool, return_aux: Any) -> AuxRequest:
    if return_aux is None:
        if return_lse and not torch.compiler.is_compiling():  # The compiler cannot trace a warning.
            message = "return_lse is deprecated; use return_aux=AuxRequest(lse=True)"
            warnings.warn(message, FutureWarning, stacklevel=3)
        return AuxRequest(lse=return_lse)
    if return_lse:
        raise ArgumentError("both return_lse and return_aux are given; expected return_aux alone")
    # PyTorch's class of that name is as good, but only its later releases have one.
    if not (hasattr(return_aux, "lse") and hasattr(return_aux, "max_scores")):
        raise _scalars.wrong_type("return_aux", return_aux, "an AuxRequest, or None")
    return AuxRequest(return_aux.lse, return_aux.max_scores)
