"""xFormers' attention functions. Their `op` names a kernel, and changes no result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rapt._api.merge import merge, parts_of
from rapt._errors import UnsupportedError
from rapt._torch.shapes import sum_type
from rapt.compat._tensors import check_tensor
from rapt.compat.xformers.ops.fmha._translate import Bias, attend, describe, differentiate


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention over (B, L, D), (B, L, H, D) or, in G groups of H heads, (B, L, G, H, D)."""
    return attend(describe(query, key, value, attn_bias, p, scale, output_dtype), attn_bias)[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The same, outside autograd."""
    with torch.no_grad():
        return memory_efficient_attention(
            query, key, value, attn_bias, p, scale, output_dtype=output_dtype
        )


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """The result and the lse, outside autograd, for `memory_efficient_attention_backward`."""
    _refuse_dropout(p)
    with torch.no_grad():
        call = describe(query, key, value, attn_bias, p, scale, output_dtype)
        return attend({**call, "return_lse": True}, attn_bias)


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
) -> tuple[Tensor, ...]:
    """The gradients of query, key and value. `output` and `lse` may cover further keys."""
    _refuse_dropout(p)
    with torch.no_grad():
        call = describe(query, key, value, attn_bias, p, scale, None)
        return differentiate(call, attn_bias, grad, output, lse)


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """The result, by default in at least float32, and the lse, for `merge_attentions`."""
    _refuse_dropout(p)
    check_tensor("query", query)
    call = describe(query, key, value, attn_bias, p, scale, output_dtype or sum_type(query))
    return attend({**call, "return_lse": True}, attn_bias)


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Joins the results of the same queries over disjoint keys, given as lists or as stacks."""
    outs, lses = parts_of("attn_split", attn_split), parts_of("lse_split", lse_split)
    groups = outs[0].shape[2:4] if outs and outs[0].ndim == 5 else None
    if groups is not None:
        outs, lses = [x.flatten(2, 3) for x in outs], [x.flatten(1, 2) for x in lses]
    if outs and output_dtype is not None:
        # The result has the first part's type, and must not be rounded to a narrower one.
        outs[0] = outs[0].to(torch.promote_types(outs[0].dtype, output_dtype))
    out, lse = merge(outs, lses)
    if groups is not None:
        out, lse = torch.unflatten(out, 2, groups), torch.unflatten(lse, 1, groups)
    return out.to(output_dtype or out.dtype), lse if write_lse else None


def _refuse_dropout(p: float) -> None:
    if p != 0.0:
        raise UnsupportedError(
            f"p is {p}, but this function returns no seed to repeat its dropout; "
            "expected 0, or a call of memory_efficient_attention"
        )
