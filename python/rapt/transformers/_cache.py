"""A Transformers cache that appends in place."""

from typing import Any

import torch
from transformers import DynamicCache, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

import rapt
from rapt.transformers import _room

_Pair = tuple[torch.Tensor, torch.Tensor]
# What a layer was before a step: how many tokens it held, or a sliding layer's attributes.
_Before = int | dict[str, Any]


class Cache(DynamicCache):
    """A `DynamicCache` that appends each token in place, where that one copies all that it holds.

    `generate` makes one for a model on "rapt", unless the caller chooses a cache. Its layers are
    Transformers' own, and it works with any attention implementation.

    Args:
        config: The model's configuration, which gives the kind of each layer.
    """

    __module__ = "rapt.transformers"  # Pickles name the public place.

    # `generate` would compile a model of linear layers alone for any other class of cache.
    is_compileable = False

    def __init__(self, config: PreTrainedConfig) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise rapt.ArgumentTypeError(
                f"config is of type {type(config).__name__}; expected a model's configuration, "
                "such as model.config"
            )
        super().__init__(config=config)
        self._step: dict[int, _Before] = {}  # The layers that this forward pass has appended to.
        self._last = max((i for i, x in enumerate(self.layers) if _concatenates(x)), default=-1)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> _Pair:
        """Append to a layer, and return the keys and values that the new tokens attend to.

        If that fails, as for lack of memory, the earlier layers of the same forward pass give their
        new tokens back, so that the pass can be repeated.
        """
        layer: Any = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not _concatenates(layer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        if torch.compiler.is_compiling():
            return self._append(layer, key_states, value_states)
        step = self._step
        if layer_idx in step:
            step.clear()
        # Holding a full layer's old tensors would double the memory of a step in which all move.
        before = vars(layer).copy() if layer.is_sliding else _tokens_of(layer)
        try:
            states = self._append(layer, key_states, value_states)
        except BaseException:
            self._take_back()
            raise
        step[layer_idx] = before
        if layer_idx == self._last:
            step.clear()
        return states

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Remove tokens as a `DynamicCache` does, and free their memory if they were many."""
        self._step.clear()
        super().crop(*args, **kwargs)
        for layer in filter(_holds_tokens, self.layers):
            layer.keys, layer.values = _room.trimmed(layer.keys), _room.trimmed(layer.values)

    def reorder_cache(self, beam_idx: Any) -> None:
        """Reorder the beams together with their room, so that the next token needs no new copy."""
        self._step.clear()
        for layer in self.layers:
            if not _holds_tokens(layer):
                layer.reorder_cache(beam_idx)
                continue
            tokens = _tokens_of(layer)
            layer.keys, layer.values = _room.with_room(layer.keys), _room.with_room(layer.values)
            try:
                layer.reorder_cache(beam_idx)
            finally:
                _keep_first(layer, tokens)

    def _append(self, layer: Any, key_states: torch.Tensor, value_states: torch.Tensor) -> _Pair:
        """The layer changes only once nothing can fail."""
        held = (layer.keys, layer.values) if _tokens_of(layer) else (None, None)
        keys, values = _room.appended(held[0], key_states), _room.appended(held[1], value_states)
        kept = keys, values
        count = key_states.shape[-2]
        if layer.is_sliding:
            reach = layer.sliding_window - 1  # The size counts the query's own key.
            if layer.record_past:
                keys, values = keys[:, :, -reach - count :], values[:, :, -reach - count :]
            else:
                kept = _room.trimmed(keys[:, :, -reach:]), _room.trimmed(values[:, :, -reach:])
        if not layer.is_initialized:
            layer.lazy_initialization(key_states, value_states)
        if layer.is_sliding:
            layer.cumulative_length += count
        layer.keys, layer.values = kept
        return keys, values

    def _take_back(self) -> None:
        while self._step:
            index, before = self._step.popitem()
            layer: Any = self.layers[index]
            if isinstance(before, dict):
                vars(layer).update(before)
            elif before:
                _keep_first(layer, before)
            else:
                layer.keys, layer.values, layer.is_initialized = None, None, False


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
    keys, values = layer.keys[..., :tokens, :], layer.values[..., :tokens, :]
    layer.keys, layer.values = _room.trimmed(keys), _room.trimmed(values)
