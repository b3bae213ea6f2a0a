"""`flex_attention` itself."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch

from rapt import _scalars
from rapt._calls import Call
from rapt._calls.functions import add_mask
from rapt._errors import ArgumentError, wrong_type
from rapt._torch.route import attend_with_maxima
from rapt.compat._count import served
from rapt.compat._tensors import (
    apply_autocast,
    attend,
    check_axes,
    check_tensor,
    has_tokens_outside_heads,
    in_order_of,
    need_no_views,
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
    call = {
        "q": query, "k": key, "v": value, "layout": "bhsd", "q_start": 0,
        "scale": scale, "score_mod": score_mod,
    }  # fmt: skip
    if enable_gqa is not False:
        enable_gqa = _scalars.flag("enable_gqa", enable_gqa)
    if not need_no_views(query, key, value, enable_gqa):
        _broadcast(call, enable_gqa)
    if kernel_options is not None and not isinstance(kernel_options, Mapping):
        raise wrong_type("kernel_options", kernel_options, "a dict, or None")
    kernel: Any = attend
    wanted = None
    if return_lse is not False or return_aux is not None:
        wanted = _wanted(_scalars.flag("return_lse", return_lse), return_aux)
        if wanted.max_scores:
            kernel = attend_with_maxima
        else:
            call["return_lse"] = True
    if block_mask is not None:
        add_mask(call, mask_option(block_mask, query, key))

    # Callers `view` PyTorch's result, which lies in memory as the query does.
    is_contiguous = query.is_contiguous()
    if not is_contiguous and has_tokens_outside_heads(query):
        call["_transposed"] = True
    results = kernel(call)
    out = results if wanted is None else results[0]
    if not is_contiguous:
        out = in_order_of(query, out)

    served("flex")
    if wanted is None:
        return out
    lse = results[1] if wanted.lse else None
    if return_aux is not None:
        return out, AuxOutput(lse, results[2] if wanted.max_scores else None)
    return (out, lse) if wanted.lse else out


def _broadcast(call: Call, enable_gqa: bool) -> None:
    """Checks what Flex asks beyond `rapt.attention`, and repeats a batch of one key and value."""
    query, key, value = call["q"], call["k"], call["v"]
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
    apply_autocast(call)
    for name in "kv":
        call[name] = call[name].expand(query.shape[0], -1, -1, -1)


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
        raise wrong_type("return_aux", return_aux, "an AuxRequest, or None")
    return AuxRequest(return_aux.lse, return_aux.max_scores)
