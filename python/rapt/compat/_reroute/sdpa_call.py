"""One rerouted call of SDPA: Rapt serves it if it can, and otherwise PyTorch does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.compat import _count, sdpa
from rapt.compat._reroute import checkpoints, math_kernel, obstacles
from rapt.compat.sdpa._masks import is_causal_bias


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
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    # A CausalBias has no data, and in PyTorch 2.6 cannot even be asked for its device.
    has_bias = attn_mask is not None and is_causal_bias(attn_mask)
    mask = None if has_bias else attn_mask
    reason = obstacles.of_inputs(query, key, value)
    if reason is None and isinstance(mask, Tensor):
        reason = obstacles.of_tensor(mask)

    if reason is None and torch.compiler.is_dynamo_compiling():
        return sdpa.scaled_dot_product_attention(*arguments, **options)
    if reason is None and checkpoints.is_math_alone_enabled():
        reason = "only the MATH back end is enabled"
    reason = reason or obstacles.of_autograd((query, key, value, mask))
    if reason is None:
        if dropout_p:
            checkpoints.guard_other_functions()
        try:
            return math_kernel.attend_as_freely(
                math_kernel.Arguments(*arguments, scale, enable_gqa)
            )
        except obstacles.REFUSALS as error:
            reason = obstacles.of_error(error)

    out = pytorchs(*arguments, **options)
    if not has_bias:  # PyTorch passes such a call on to the operator, which counts it.
        _count.left("sdpa", reason)
    return out
