"""Turns a flash-attn call into one of Rapt's, and Rapt's result into flash-attn's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt import _scalars
from rapt._api.attention import attention, attention_packed
from rapt._api.cache import attention_cached
from rapt._arrays.torch import inputs
from rapt._torch import seeds
from rapt.compat import _count
from rapt.compat._tensors import check_axes, is_autocast
from rapt.compat.flash_attn import _signed_weights
from rapt.compat.flash_attn._no_gradient import without_gradient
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
        # flash-attn's binding takes the truth of None, and of a tensor.
        "causal": bool(causal) if causal is None or isinstance(causal, Tensor) else causal,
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
    kernel: Callable[..., Any]
    if offsets is None:
        kernel = functools.partial(attention, q, k, v)
        signed = functools.partial(_signed_weights.of_batch, q, k)
    else:
        kernel = functools.partial(attention_packed, q, k, v, *offsets)
        signed = functools.partial(_signed_weights.of_packed, q, k, offsets)
    result: Result = serve(q, lambda: _run(q, kernel, signed, keywords, return_probs))
    return result


def attend_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Offsets,
    block_table: Tensor,
    keywords: dict[str, Any],
    return_probs: bool,
) -> Result:
    check_axes("q", q, *PACKED, "heads", "channels")
    check_axes("k", k, "pages", "page size", "heads", "channels")
    check_axes("v", v, "pages", "page size", "heads", "channels")
    check_axes("block_table", block_table, "batch", "pages")
    queries, keys = offsets
    check_axes("cu_seqlens_k", keys, block_table.shape[0] + 1)
    kernel = functools.partial(
        attention_cached, q, k, v, keys.diff(), page_table=block_table, cu_seqlens_q=queries
    )
    signed = functools.partial(_signed_weights.of_paged, q, k, offsets, block_table)
    result: Result = without_gradient(
        (q, k, v), lambda: serve(q, lambda: _run(q, kernel, signed, keywords, return_probs))
    )
    return result


def serve(q: Tensor, run: Callable[[], Any]) -> Any:
    """Counts the call. flash-attn takes no part in autocast: the result has q's type."""
    if is_autocast(q):
        with torch.autocast(q.device.type, enabled=False):
            result = run()
    else:
        result = run()
    _count.served("flash_attn")
    return result


def mark_empty_rows(lse: Tensor) -> Tensor:
    """flash-attn marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _run(
    q: Tensor,
    kernel: Callable[..., Any],
    signed_weights: Callable[[dict[str, Any]], Tensor],
    keywords: dict[str, Any],
    return_probs: bool,
) -> Result:
    """`kernel` and `signed_weights` have their arrays already, and lack only the keywords."""
    if not return_probs:
        out: Tensor = kernel(**keywords)
        return out
    if drops := keywords["dropout"] != 0:
        # Reading the dropout pattern takes further calls, which must share this one's seed.
        # It is drawn as Rapt draws it, so that asking for the pattern does not change it.
        seed = seeds.draw(inputs.home(q))
        keywords = {**keywords, "seed": seed if seed.is_cuda else int(seed)}
    out, lse = kernel(return_lse=True, **keywords)
    return out, mark_empty_rows(lse), signed_weights(keywords) if drops else q.new_empty(0)
