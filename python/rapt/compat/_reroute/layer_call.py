"""One rerouted call of the operator behind the fast path of PyTorch's attention layers.

`nn.MultiheadAttention` and the fused encoder layer both call it. So the rest of that path stays
PyTorch's own, such as the encoder's leaving out of padding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from rapt._api.attention import attention, attention_packed
from rapt._arrays.torch import library
from rapt.compat import _count
from rapt.compat._reroute import obstacles

_PADDING_MASK = 1  # The operator's `mask_type` for a mask of (batch, keys).


def attend(pytorchs: Callable[..., Any], *arguments: Any) -> Any:
    if arguments[0].is_meta or torch._C._meta_in_tls_dispatch_include():
        return pytorchs(
            *arguments
        )  # A compiler is asking for shapes, and its graph will call again.
    reason = _obstacle(*arguments)
    if reason is None:
        try:
            out = _attend(*arguments)
        except obstacles.REFUSALS as error:
            reason = obstacles.of_error(error)
        else:
            _count.served("sdpa")
            return out, None
    results = pytorchs(*arguments)
    _count.left("sdpa", reason)
    return results


def _obstacle(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> str | None:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    channels, heads, *_ = others
    if len(others) < 8 or others[7]:
        return "a layer that returns its weights"
    is_usual = query is key is value and query.dim() == 3 and heads > 0 and channels % heads == 0
    if not is_usual or query.numel() == 0 or (query.is_nested and others[6] is not None):
        return obstacles.REFUSED
    return obstacles.of_tensor(query)


def _attend(
    x: Tensor,
    _key: Tensor,
    _value: Tensor,
    channels: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    _need_weights: bool,
    _average_weights: bool = True,
    mask_type: int | None = None,
) -> Tensor:
    def project(tokens: Tensor) -> tuple[Tensor, ...]:
        return torch.unflatten(linear(tokens, qkv_weight, qkv_bias), -1, (3, heads, -1)).unbind(-3)

    if not x.is_nested:
        q, k, v = project(x)
        out = attention(q, k, v, mask=None if mask is None else _visible(mask, mask_type))
        return linear(out.flatten(-2), out_weight, out_bias)

    x = x.contiguous()
    sizes = x._nested_tensor_size()
    offsets = np.cumsum([0, *sizes[:, 0].tolist()])
    q, k, v = project(x.values()[: x.numel()].view(-1, channels))
    out = linear(attention_packed(q, k, v, offsets, offsets).flatten(-2), out_weight, out_bias)
    strides, starts = x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(out.view(-1), sizes, strides, starts)


def _visible(mask: Tensor, mask_type: int | None) -> Tensor:
    """The operator hides a key wherever its mask is not zero, even in a mask of floats."""
    visible = library.without_repeats(mask) == 0
    return visible[:, None, None] if mask_type == _PADDING_MASK else visible
