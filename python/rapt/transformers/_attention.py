"""The attention function: turns one layer's call into a call of `rapt.attention`."""

from typing import Any

import torch
from torch.nn.attention import flex_attention

import rapt
from rapt._arrays.torch import deferred, inputs, seeds
from rapt.compat import _count
from rapt.compat._tensors import apply_autocast
from rapt.compat.flex._visibility import mask_option
from rapt.transformers import _eager, _rounded, _weights
from rapt.transformers._mask import pattern_of, with_values
from rapt.transformers._packed import attend_packed, prepare_batch, split_given, split_pattern
from rapt.transformers._pattern import Options


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    eager_function: object = None,
    **keywords: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attend over (batch, head, token, channel) inputs; the result has tokens before heads.

    The layer's `eager_function` is the definition, so a keyword or a flag counts only if that reads
    it. The offsets of packed sequences, which eager attention has no way to apply, always count.
    """
    _count.served("transformers")
    settings = _eager.settings_of(module, eager_function, keywords, attention_mask is not None)
    offsets = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    is_batching = "write_index" in keywords
    if is_batching:
        # A mask that the model made knows nothing of the cached tokens.
        attention_mask = None
        key, value, offsets = prepare_batch(module, key, value, keywords)
    # The matrix products of eager attention autocast and broadcast unasked.
    is_rounded = isinstance(key, deferred.Deferred) or isinstance(value, deferred.Deferred)
    if not (is_rounded or query.dtype == key.dtype == value.dtype):
        # Under autocast, rotary embeddings and norms leave some of the three in float32.
        states = {"q": query, "k": key, "v": value}
        apply_autocast(states)
        query, key, value = states["q"], states["k"], states["v"]
    (query_batch, _, queries, _), (batch, _, keys, _) = query.shape, key.shape
    if query_batch == 1 and batch != 1:
        query = query.expand(batch, -1, -1, -1)  # The whole batch shares learned queries.
    wants_weights = _weights.are_wanted(keywords.get("output_attentions"))

    position_bias = settings.get("position_bias")
    biases = [] if position_bias is None else [_with_four_axes(position_bias)]
    options: Options = {
        "scale": settings.get("scaling") if scaling is None else scaling,
        "softcap": settings.get("softcap"),
        "sinks": settings.get("sinks", settings.get("s_aux")),
        "dropout": dropout if settings.get("training", True) else 0.0,
    }
    is_packed = offsets[0] is not None
    if is_packed != (offsets[1] is not None):
        raise rapt.ArgumentError(
            f"{type(module).__name__} passed only one of cu_seq_lens_q and cu_seq_lens_k; "
            "expected both, or neither."
        )
    if is_packed and attention_mask is None and (is_batching or not biases):
        if wants_weights:
            raise rapt.UnsupportedError(
                f"{type(module).__name__} passed cu_seq_lens_q with no mask, and such packed "
                "sequences have no one array of weights. Leave output_attentions out."
            )
        if biases:
            raise _eager.refusal(module, "position_bias under continuous batching")
        # This is flash-attn's form of a call, in which the flags stand for the mask.
        is_causal = is_batching or _eager.is_causal(module, keywords)
        options |= _band(is_causal, keywords.get("sliding_window"))
        return attend_packed(query, key, value, offsets, options), None

    sizes = batch, queries, keys
    pattern = pattern_of(attention_mask)
    visible = None if pattern is None else pattern.options(*sizes)
    causal, window = settings.get("is_causal"), settings.get("sliding_window")
    if attention_mask is not None and (causal or window is not None):
        _require_band(module, visible or {}, bool(causal) and queries > 1, window)
    if pattern is None or visible is None:
        if attention_mask is None:
            visible = _band(causal, window)
        else:
            visible = _from_given(with_values(attention_mask), biases, query, key)
        if is_packed:
            visible = split_given(visible, biases, sizes, *offsets)
    elif is_packed:
        visible = split_pattern(pattern, *offsets)

    options["bias"] = biases or None
    options |= visible
    if wants_weights and options["dropout"] > 0:
        options["seed"] = seeds.draw(inputs.home(query))  # Both calls must drop the same pairs.
    if is_rounded:
        out = _rounded.attend(query, key, value, options).transpose(1, 2)
        key = deferred.with_values(key).to(query.dtype) if wants_weights else key
    elif queries == 1:
        # With one token the two layouts share their memory, which saves making two views.
        out = rapt.attention(query, key, value, layout="bhsd", **options).transpose(1, 2)
    else:
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out = rapt.attention(q, k, v, **options)
    return out, _weights.weights_of(query, key, options) if wants_weights else None


def _band(causal: bool | None, sliding_window: int | None) -> Options:
    if sliding_window is None:
        return {"causal": bool(causal)}
    reach = sliding_window - 1  # The size counts the query's own key.
    return {"causal": bool(causal), "window": (reach, reach)}


def _require_band(
    module: torch.nn.Module, visible: Options, causal: bool, sliding_window: int | None
) -> None:
    """Eager attention may apply its flags on top of a mask, or only where there is none. The two
    are the same if the mask repeats them."""
    if causal and not visible.get("causal"):
        raise _eager.refusal(module, "is_causal beside a mask that need not be causal")
    if sliding_window is not None and visible.get("window", (None,))[0] != sliding_window - 1:
        raise _eager.refusal(module, "sliding_window beside a mask that need not be that window")


def _from_given(
    mask: object, biases: list[torch.Tensor], query: torch.Tensor, key: torch.Tensor
) -> Options:
    """The keywords for a block mask or a bool mask. An additive one joins `biases`."""
    queries, keys = query.shape[2], key.shape[2]
    if isinstance(mask, flex_attention.BlockMask):
        return {"mask": mask_option(mask, query, key), "q_start": 0}
    if isinstance(mask, rapt.BlockMask):
        # Only the mask function learns where a cache puts the queries, and it crops to them.
        if queries not in (keys, mask.q_len):
            raise rapt.ArgumentError(
                f"attention_mask is {mask!r}, but the layer has {queries} queries and {keys} keys; "
                "expected a mask of those queries alone. To use one for all positions with a "
                "cache, pass it as the model's whole attention_mask, and not in a dict."
            )
        return {"mask": mask, "q_start": 0}
    if isinstance(mask, torch.Tensor):
        if mask.dtype == torch.bool:
            return {"mask": _with_four_axes(mask)}
        if mask.is_floating_point():
            biases.append(_with_four_axes(mask))
            return {}
    raise rapt.ArgumentTypeError(
        f"attention_mask is of type {getattr(mask, 'dtype', type(mask).__name__)}; expected a bool "
        "tensor (True attends), a floating-point tensor (added to the scores) or a BlockMask."
    )


def _with_four_axes(tensor: torch.Tensor) -> torch.Tensor:
    """Align `tensor` with (batch, head, query, key) from the right, as broadcasting does."""
    return tensor if tensor.ndim >= 4 else tensor[(None,) * (4 - tensor.ndim)]
