"""A Transformers cache that appends in place."""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import rapt
from rapt.transformers._room import appended, started, trimmed, with_room
from rapt.transformers._rounded import TYPES, Pair, append_rounded, each_part, with_gradient

# What a layer was before a step: how many tokens it held, or a sliding layer's attributes.
_Before = int | dict[str, Any]


class Cache(DynamicCache):
    """A `DynamicCache` that appends each token in place, where that one copies all that it holds.

    `generate` makes one for a model on "rapt", unless the caller chooses a cache. Its layers are
    Transformers' own, and it works with any attention implementation.

    Args:
        config: The model's configuration, which gives the kind of each layer.
        dtype: The type in which keys and values are stored, by default the model's. `torch.int8`
            and `torch.float8_e4m3fn` get a scale for each token and KV head, found at the write.
    """

    __module__ = "rapt.transformers"  # Pickles name the public place.

    # `generate` would compile a model of linear layers alone for any other class of cache.
    is_compileable = False
    layers: list[Any]

    def __init__(self, config: PreTrainedConfig, *, dtype: torch.dtype | None = None) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise rapt.ArgumentTypeError(
                f"config is of type {type(config).__name__}; expected a model's configuration, "
                "such as model.config"
            )
        if dtype is not None and dtype not in TYPES:
            expected = ", ".join(map(str, TYPES))
            raise rapt.ArgumentTypeError(f"dtype is {dtype!r}; expected None or one of {expected}")
        super().__init__(config=config)
        self._dtype = dtype
        self._step: dict[int, _Before] = {}  # The layers that this forward pass has appended to.
        self._last = max((i for i, x in enumerate(self.layers) if _concatenates(x)), default=-1)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> Pair:
        """Append to a layer, and return the keys and values that the new tokens attend to.

        If that fails, as for lack of memory, the earlier layers of the same forward pass give their
        new tokens back, so that the pass can be repeated.
        """
        layer: Any = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not _concatenates(layer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        tokens = _tokens_of(layer)
        if torch.compiler.is_compiling():
            return self._append(layer, not tokens, key_states, value_states)
        step = self._step
        if layer_idx in step:
            step.clear()
        # Holding a full layer's old tensors would double the memory of a step in which all move.
        step[layer_idx] = vars(layer).copy() if layer.is_sliding else tokens
        try:
            states = self._append(layer, not tokens, key_states, value_states)
        except BaseException:
            self._take_back()
            raise
        if layer_idx == self._last:
            step.clear()
        return states

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Remove tokens as a `DynamicCache` does, and free their memory if they were many."""
        self._step.clear()
        super().crop(*args, **kwargs)
        for layer in filter(_holds_tokens, self.layers):
            layer.keys, layer.values = _trimmed(layer.keys), _trimmed(layer.values)

    def reorder_cache(self, beam_idx: Any) -> None:
        """Reorder the beams together with their room, so that the next token needs no new copy."""
        self._step.clear()
        for layer in self.layers:
            if not _holds_tokens(layer):
                layer.reorder_cache(beam_idx)
                continue
            tokens = _tokens_of(layer)
            layer.keys = each_part(with_room, layer.keys)
            layer.values = each_part(with_room, layer.values)
            try:
                layer.reorder_cache(beam_idx)
            finally:
                _keep_first(layer, tokens)

    def _append(self, layer: Any, is_empty: bool, k: torch.Tensor, v: torch.Tensor) -> Pair:
        if self._dtype is None or self._dtype is k.dtype:
            if is_empty:
                return _keep(layer, started(k), started(v), k, v)
            return _keep(layer, appended(layer.keys, k), appended(layer.values, v), k, v)
        held = None if is_empty else (layer.keys, layer.values)
        keys, values = _keep(layer, *append_rounded(held, (k, v), self._dtype), k, v)
        return with_gradient(keys, k), with_gradient(values, v)

    def _take_back(self) -> None:
        while self._step:
            index, before = self._step.popitem()
            layer = self.layers[index]
            if isinstance(before, dict):
                vars(layer).update(before)
            elif before:
                _keep_first(layer, before)
            else:
                layer.keys, layer.values, layer.is_initialized = None, None, False


def _keep(layer: Any, keys: torch.Tensor, values: torch.Tensor, *new: torch.Tensor) -> Pair:
    """Store what later tokens need of these, which end in `new`, and return what `new` sees."""
    if not layer.is_initialized:
        layer.lazy_initialization(*new)
    if not layer.is_sliding:
        layer.keys, layer.values = keys, values
        return keys, values
    count, reach = new[0].shape[-2], layer.sliding_window - 1  # The size counts the query's key.
    layer.cumulative_length += count
    if layer.record_past:
        layer.keys, layer.values = keys, values
        return _last(keys, reach + count), _last(values, reach + count)
    layer.keys, layer.values = _trimmed(_last(keys, reach)), _trimmed(_last(values, reach))
    return keys, values


def _last(states: torch.Tensor, tokens: int) -> torch.Tensor:
    return each_part(lambda part: part[..., -tokens:, :], states)


def _trimmed(states: torch.Tensor) -> torch.Tensor:
    return each_part(trimmed, states)


def _concatenates(layer: object) -> bool:
    """Whether its `update` is one of the two that `Cache` does in place. Hybrids inherit those."""
    update = getattr(type(layer), "update", None)
    return update is DynamicLayer.update or update is DynamicSlidingWindowLayer.update


def _tokens_of(layer: Any) -> int:
    """An empty layer has no tensor, or one with a single axis."""
    keys = layer.keys
    return 0 if keys is None or keys.ndim == 1 else keys.shape[-2]


def _holds_tokens(layer: Any) -> bool:
    return _concatenates(layer) and layer.keys is not None and layer.keys.ndim > 1


def _keep_first(layer: Any, tokens: int) -> None:
    layer.keys, layer.values = (
        each_part(lambda part: trimmed(part[..., :tokens, :]), states)
        for states in (layer.keys, layer.values)
    )
