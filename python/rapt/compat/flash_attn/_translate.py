"""Turns a flash-attn call into one of Rapt's, and Rapt's result into flash-attn's."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from rapt import _scalars
from rapt._attention import attention, attention_packed
from rapt._torch import seeds
from rapt.compat import _count
from rapt.compat._tensors import check_axes, is_autocast
from rapt.compat.flash_attn._signed_weights import signed_weights
from rapt.compat.flash_attn._version import presented_before

Result = Tensor | tuple[Tensor, Tensor, Tensor]
Offsets = tuple[Tensor, Tensor]

DENSE = ("batch", "tokens")
PACKED = ("tokens",)


def unstack(name: str, stacked: Tensor, rows: tuple[str, ...]) -> tuple[Tensor, ...]:
    """Views of the parts of "qkv" or "kv", one for each letter."""
    check_axes(name, stacked, *rows, len(name), "heads", "channels")
    return stacked.unbind(-3)


def options(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
) -> dict[str, Any]:
    """Rapt's keywords for those of flash-attn."""
    left, right = _scalars.sides("window_size", window_size)
    cap = _scalars.real("softcap", softcap)
    return {
        "dropout": _scalars.real("dropout_p", dropout_p),
        "scale": softmax_scale,
        "causal": causal,
        # Release 2.1 moved the causal diagonal from the first key to the last.
        "q_start": 0 if presented_before(2, 1) else None,
        "window": (None if left < 0 else left, None if right < 0 else right),
        "softcap": None if cap <= 0 else cap,
        # Slopes are constants to flash-attn, even when a model keeps them as a parameter.
        "alibi": alibi_slopes.detach() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
    }


def options_1x(dropout_p: float, softmax_scale: float | None, causal: bool) -> dict[str, Any]:
    return {**options(dropout_p, softmax_scale, causal), "q_start": 0}


def attend(
    qkv: tuple[Tensor, ...], offsets: Offsets | None, keywords: dict[str, Any], return_probs: bool
) -> Result:
    for name, tensor in zip("qkv", qkv, strict=True):
        check_axes(name, tensor, *(DENSE if offsets is None else PACKED), "heads", "channels")
    q, k, v = qkv
    if is_autocast(q):
        # flash-attn takes no part in autocast: the result has q's type.
        with torch.autocast(q.device.type, enabled=False):
            result = _run(q, k, v, offsets, keywords, return_probs)
    else:
        result = _run(q, k, v, offsets, keywords, return_probs)
    _count.served("flash_attn")
    return result


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Offsets | None,
    keywords: dict[str, Any],
    return_probs: bool,
) -> Result:
    kernel: functools.partial[Any]
    if offsets is None:
        kernel = functools.partial(attention, q, k, **keywords)
    else:
        queries, keys = offsets
        kernel = functools.partial(
            attention_packed, q, k, cu_seqlens_q=queries, cu_seqlens_k=keys, **keywords
        )
    if not return_probs:
        out: Tensor = kernel(v)
        return out

    if keywords["dropout"] == 0:
        out, lse = kernel(v, return_lse=True)
        weights = q.new_empty(0)
    else:
        # Reading the dropout pattern takes further calls, which must share this one's seed.
        # It is drawn as Rapt draws it, so that asking for the pattern does not change it.
        kernel = functools.partial(kernel, seed=int(seeds.draw()))
        out, lse = kernel(v, return_lse=True)
        weights = signed_weights(kernel, q, k, offsets)
    # flash-attn marks a row that sees no key with +inf.
    return out, lse.masked_fill(lse == -math.inf, math.inf), weights
