"""The attention function: turns one layer's call into a call of `rapt.attention`."""

from typing import Any

import torch

import rapt

from ._keywords import refuse_unhandled
from ._lazy_mask import LazyMask


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Attend over (batch, head, token, channel) inputs; the result has tokens before heads.

    As in eager attention, a mask is the whole pattern. `is_causal` and `sliding_window` repeat
    what the model put into it, and so count only where there is none.
    """
    refuse_unhandled(module, others)
    query, key, value = _unify(query, key, value)

    biases = [] if position_bias is None else [_with_four_axes(position_bias)]
    if attention_mask is None:
        pattern = _pattern_without_mask(module, is_causal, sliding_window)
    else:
        pattern, additive_mask = _split_mask(attention_mask, query, key)
        if additive_mask is not None:
            biases.append(additive_mask)

    output = rapt.attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        bias=biases or None,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
        dropout=dropout,
        **pattern,
    )
    return output, None


def _unify(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Do what the matrix products of eager attention do unasked: autocast and broadcast."""
    # Under autocast, rotary embeddings and norms leave some of the three in float32.
    if not query.dtype == key.dtype == value.dtype and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    # Learned queries are shared by the whole batch.
    if query.shape[0] == 1 and key.shape[0] != 1:
        query = query.expand(key.shape[0], -1, -1, -1)
    return query, key, value


def _pattern_without_mask(
    module: torch.nn.Module, is_causal: bool | None, sliding_window: int | None
) -> dict[str, Any]:
    # A layer that says nothing attends to every key, as it does in eager attention.
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if sliding_window is None:
        return {"causal": bool(causal)}
    reach = sliding_window - 1  # The size counts the query's own key.
    return {"causal": bool(causal), "window": (reach, reach)}


def _split_mask(
    mask: torch.Tensor, query: torch.Tensor, key: torch.Tensor
) -> tuple[dict[str, Any], torch.Tensor | None]:
    """A mask as the keywords that hide keys, and what is to be added to the scores."""
    if isinstance(mask, LazyMask):
        batch, _, queries, _ = query.shape
        options = mask.options(batch, queries, key.shape[2])
        return ({}, mask.dense()) if options is None else (options, None)
    if isinstance(mask, torch.Tensor):
        if mask.dtype == torch.bool:
            return {"mask": _with_four_axes(mask)}, None
        if mask.is_floating_point():
            return {}, _with_four_axes(mask)
    raise rapt.ArgumentTypeError(
        f"attention_mask is of type {getattr(mask, 'dtype', type(mask).__name__)}; expected a bool "
        "tensor (True attends) or a floating-point tensor (added to the scores)."
    )


def _with_four_axes(tensor: torch.Tensor) -> torch.Tensor:
    """Align `tensor` with (batch, head, query, key) from the right, as broadcasting does."""
    return tensor if tensor.ndim >= 4 else tensor[(None,) * (4 - tensor.ndim)]
