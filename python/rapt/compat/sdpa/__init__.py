"""PyTorch's `scaled_dot_product_attention`, served by Rapt and fused in every form."""

import functools
from typing import Any

from torch import Tensor

from rapt._api.attention import attention
from rapt._errors import ArgumentError
from rapt.compat import _count
from rapt.compat._tensors import (
    autocast,
    check_tensor,
    has_tokens_outside_heads,
    in_order_of,
    is_autocast,
)
from rapt.compat.sdpa._broadcast import attend
from rapt.compat.sdpa._masks import causal_bias_start, for_backward, is_causal_bias
from rapt.compat.sdpa._nested import attend_nested

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, in memory linear in the lengths.

    Args:
        query: (..., H, Lq, D). The axes before the last two are optional, and broadcast among the
            three inputs. All three may instead be nested tensors.
        key: (..., Hk, Lk, D).
        value: (..., Hv, Lk, Dv).
        attn_mask: Bool, true where a query may see a key; or floats to add to the scores, which may
            require a gradient. It broadcasts to (..., H, Lq, Lk). Or a `CausalBias`.
        dropout_p: The probability of dropping a weight. It applies whenever it is above 0.
        is_causal: Query i sees the keys j <= i. It combines with a mask.
        scale: By default 1 / sqrt(D).
        enable_gqa: Let Hk and Hv be any divisors of H.

    Returns:
        (..., H, Lq, Dv), with zeros in rows that see no key.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.dim() < 2:
            raise ArgumentError(
                f"{name} has shape {tuple(tensor.shape)}; expected (..., tokens, channels)"
            )
    if is_autocast(query):
        # Done before broadcasting, since the cast of a broadcast view is a full copy.
        query, key, value = autocast(query), autocast(key), autocast(value)

    options: dict[str, Any]
    options = {"causal": is_causal, "q_start": 0, "scale": scale, "dropout": dropout_p}
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ArgumentError("attn_mask is given with nested tensors; expected None")
        out = attend_nested(query, key, value, enable_gqa, options)
    else:
        if is_causal_bias(attn_mask):
            if is_causal:
                raise ArgumentError("attn_mask is a CausalBias; expected is_causal=False with it")
            start = causal_bias_start(attn_mask, query.shape[-2], key.shape[-2])
            attn_mask, options = None, {**options, "causal": True, "q_start": start}
        elif attn_mask is not None:
            attn_mask = for_backward(attn_mask, query, key, value)
        # Callers `view` PyTorch's result, which follows a 4-D query's order and else is contiguous.
        tokens_first = query.dim() == 4 and has_tokens_outside_heads(query)
        kernel = functools.partial(attention, **options)
        out = attend(kernel, query, key, value, attn_mask, enable_gqa, tokens_first)
        if query.dim() == 4:
            out = in_order_of(query, out)
    _count.served("sdpa")
    return out
