"""PyTorch's `scaled_dot_product_attention`, served by Rapt and fused in every form."""

from torch import Tensor

from rapt._calls import ATTEND, Call
from rapt._errors import ArgumentError, Error
from rapt._torch.route import run
from rapt.compat._count import served
from rapt.compat._tensors import (
    apply_autocast,
    check_tensor,
    has_tokens_outside_heads,
    in_order_of,
    need_no_views,
)
from rapt.compat.sdpa._dense import attend_broadcast, check_mask, set_mask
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
    call = {
        "q": query, "k": key, "v": value, "layout": "bhsd", "q_start": 0,
        "causal": is_causal, "scale": scale, "dropout": dropout_p,
    }  # fmt: skip
    if need_no_views(query, key, value, enable_gqa):
        if attn_mask is not None:
            set_mask(call, attn_mask)
        try:
            # Callers `view` PyTorch's result, which lies in memory as a 4-D query does.
            if query.is_contiguous():
                out: Tensor = run(ATTEND, query, call)
            else:
                call["_transposed"] = has_tokens_outside_heads(query)
                out = in_order_of(query, run(ATTEND, query, call))
        except Error:
            check_mask(attn_mask, (*query.shape[:-1], key.shape[-2]))
            raise
    else:
        out = _attend_to_views(call, attn_mask, enable_gqa)
    served("sdpa")
    return out


def _attend_to_views(call: Call, mask: Tensor | None, enable_gqa: bool) -> Tensor:
    query, key, value = call["q"], call["k"], call["v"]
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.dim() < 2:
            raise ArgumentError(
                f"{name} has shape {tuple(tensor.shape)}; expected (..., tokens, channels)"
            )
    apply_autocast(call)
    if query.is_nested or key.is_nested or value.is_nested:
        if mask is not None:
            raise ArgumentError("attn_mask is given with nested tensors; expected None")
        return attend_nested(call, enable_gqa)
    if query.dim() != 4:
        return attend_broadcast(call, mask, enable_gqa, False)
    query = call["q"]
    tokens_first = has_tokens_outside_heads(query)
    return in_order_of(query, attend_broadcast(call, mask, enable_gqa, tokens_first))
