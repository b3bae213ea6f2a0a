"""One rerouted call of SDPA or of a fused layer: Rapt serves it if it can, or else PyTorch does."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from rapt._api.attention import attention, attention_packed
from rapt._arrays.torch import internals, library
from rapt.compat import _count
from rapt.compat._reroute import checkpoints, math_kernel, obstacles
from rapt.compat.sdpa import scaled_dot_product_attention as sdpa
from rapt.compat.sdpa._dense import is_causal_bias

_PADDING_MASK = 1  # The layer operator's `mask_type` for a mask of (batch, keys).


def attend(
    pytorchs: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    # A CausalBias has no data, and in PyTorch 2.6 cannot even be asked for its device.
    has_bias = attn_mask is not None and is_causal_bias(attn_mask)
    mask = None if has_bias else attn_mask
    reason = None
    # An eager call on the CPU needs no foresight, since Rapt refuses at once what it cannot serve.
    if internals.is_intercepted() or type(query) is not Tensor or not query.is_cpu:
        reason = obstacles.of_inputs(query, key, value, mask)
        if reason is None and torch.compiler.is_dynamo_compiling():
            return sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)
        reason = reason or obstacles.of_transforms()
    if reason is None and checkpoints.is_math_alone_enabled():
        reason = "only the MATH back end is enabled"
    if reason is None and checkpoints.repeats_pytorchs_call():
        reason = obstacles.REPEATED
    if reason is None:
        if dropout_p:
            checkpoints.guard_other_functions()
        try:
            if obstacles.needs_gradient(query, key, value, mask):
                return math_kernel.attend(math_kernel.Arguments(*arguments, scale, enable_gqa))
            out = sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)
            if out.is_nested or out.is_contiguous():
                return out
            return math_kernel.lay_out(out, math_kernel.Arguments(*arguments, scale, enable_gqa))
        except obstacles.REFUSALS as error:
            reason = obstacles.of_error(error)
            reason = obstacles.of_inputs(query, key, value, mask) or reason

    out = pytorchs(*arguments, scale=scale, enable_gqa=enable_gqa)
    if not has_bias:  # PyTorch passes such a call on to the operator, which counts it.
        _count.left("sdpa", reason)
    return out


def attend_in_layer(pytorchs: Callable[..., Any], *arguments: Any) -> Any:
    """The operator behind the fast path of `nn.MultiheadAttention` and the fused encoder layer.

    The rest of that path stays PyTorch's own, such as the encoder's leaving out of padding.
    """
    if arguments[0].is_meta or torch._C._meta_in_tls_dispatch_include():
        # A compiler is asking for shapes, and its graph will call again.
        return pytorchs(*arguments)
    reason = _layer_obstacle(*arguments)
    if reason is None:
        try:
            out = _run_layer(*arguments)
        except obstacles.REFUSALS as error:
            reason = obstacles.of_error(error)
        else:
            _count.served("sdpa")
            return out, None
    results = pytorchs(*arguments)
    _count.left("sdpa", reason)
    return results


def _layer_obstacle(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> str | None:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    channels, heads, *_ = others
    if len(others) < 8 or others[7]:
        return "a layer that returns its weights"
    is_usual = query is key is value and query.dim() == 3 and heads > 0 and channels % heads == 0
    if not is_usual or query.numel() == 0 or (query.is_nested and others[6] is not None):
        return obstacles.REFUSED
    return obstacles.of_tensor(query)


def _run_layer(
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
