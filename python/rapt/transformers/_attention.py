"""The attention function: turns one layer's call into a call of `rapt.attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import rapt
from rapt._torch import inputs, seeds
from rapt.transformers import _batching, _weights
from rapt.transformers._keywords import refuse_unhandled
from rapt.transformers._mask import pattern_of, with_values
from rapt.transformers._packed import attend_packed, split_pattern
from rapt.transformers._pattern import Options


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
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Attend over (batch, head, token, channel) inputs; the result has tokens before heads.

    As in eager attention, a mask is the whole pattern. `is_causal` and `sliding_window` repeat
    what the model put into it, and so count only where there is none.
    """
    if "write_index" in others:
        # Continuous batching. A mask that the model made knows nothing of the cached tokens.
        attention_mask, is_causal = None, True
        sliding_window = sliding_window or _batching.layer_window(module)
        if isinstance(cu_seq_lens_k, dict):
            kind = "sliding_attention" if sliding_window else "full_attention"
            cu_seq_lens_k = cu_seq_lens_k[kind]
        if "cache" in others:
            key, value = _batching.update_cache(module, key, value, others)
    refuse_unhandled(module, others)
    query, key, value = _unify(query, key, value)
    wants_weights = _weights.are_wanted(output_attentions)

    biases = [] if position_bias is None else [_with_four_axes(position_bias)]
    options: Options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    batch, _, queries, _ = query.shape
    pattern = pattern_of(attention_mask)
    visible = None if pattern is None else pattern.options(batch, queries, key.shape[2])

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise rapt.ArgumentError(
                f"{type(module).__name__} passed only one of cu_seq_lens_q and cu_seq_lens_k; "
                "expected both, or neither."
            )
        if attention_mask is None and not biases:
            if wants_weights:
                raise rapt.UnsupportedError(
                    f"{type(module).__name__} passed cu_seq_lens_q with no mask, and such packed "
                    "sequences have no one array of weights. Leave output_attentions out."
                )
            options |= _without_mask(module, is_causal, sliding_window)
            return attend_packed(query, key, value, (cu_seq_lens_q, cu_seq_lens_k), options), None
        if pattern is None or visible is None:
            raise rapt.UnsupportedError(
                f"{type(module).__name__} passed cu_seq_lens_q to its attention beside a mask or "
                "a bias that is an array, which Rapt cannot divide among the sequences. Keep "
                "them apart in that array, and leave cu_seq_lens_q and cu_seq_lens_k out."
            )
        visible = split_pattern(pattern, cu_seq_lens_q, cu_seq_lens_k)
    elif attention_mask is None:
        visible = _without_mask(module, is_causal, sliding_window)
    elif visible is None:
        visible = _from_array(with_values(attention_mask), biases)

    options |= {"bias": biases or None, **visible}
    if not wants_weights:
        return _attend(query, key, value, options), None
    if dropout > 0:
        options["seed"] = seeds.draw(inputs.home(query))  # Both calls must drop the same pairs.
    return _attend(query, key, value, options), _weights.weights_of(query, key, options)


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Options
) -> torch.Tensor:
    attention: Callable[..., torch.Tensor] = partial(rapt.attention, **options)
    if query.shape[2] == 1:
        # With one token the two layouts share their memory, which saves making two views.
        return attention(query, key, value, layout="bhsd").transpose(1, 2)
    return attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))


def _unify(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Do what the matrix products of eager attention do unasked: autocast and broadcast."""
    # Under autocast, rotary embeddings and norms leave some of the three in float32.
    if not query.dtype == key.dtype == value.dtype and torch.is_autocast_enabled(query.device.type):
        device = query.device.type
        dtype = torch.get_autocast_dtype(device)
        query, key, value = (inputs.autocast(x, dtype, device) for x in (query, key, value))
    # Learned queries are shared by the whole batch.
    if query.shape[0] == 1 and key.shape[0] != 1:
        query = query.expand(key.shape[0], -1, -1, -1)
    return query, key, value


def _without_mask(
    module: torch.nn.Module, is_causal: bool | None, sliding_window: int | None
) -> Options:
    # A layer that says nothing attends to every key, as it does in eager attention.
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if sliding_window is None:
        return {"causal": bool(causal)}
    reach = sliding_window - 1  # The size counts the query's own key.
    return {"causal": bool(causal), "window": (reach, reach)}


def _from_array(mask: torch.Tensor, biases: list[torch.Tensor]) -> Options:
    """The keywords for a bool mask. An additive one joins `biases`."""
    if isinstance(mask, torch.Tensor):
        if mask.dtype == torch.bool:
            return {"mask": _with_four_axes(mask)}
        if mask.is_floating_point():
            biases.append(_with_four_axes(mask))
            return {}
    raise rapt.ArgumentTypeError(
        f"attention_mask is of type {getattr(mask, 'dtype', type(mask).__name__)}; expected a bool "
        "tensor (True attends) or a floating-point tensor (added to the scores)."
    )


def _with_four_axes(tensor: torch.Tensor) -> torch.Tensor:
    """Align `tensor` with (batch, head, query, key) from the right, as broadcasting does."""
    return tensor if tensor.ndim >= 4 else tensor[(None,) * (4 - tensor.ndim)]
