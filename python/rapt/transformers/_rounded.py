"""Keys or values that a cache stores in another type than the model's, such as 8 bits."""

import copy
from collections.abc import Callable
from typing import Any

import torch

import rapt
from rapt._arrays.torch import internals, library
from rapt._arrays.torch.deferred import Change, Deferred, with_values
from rapt.transformers._pattern import Options
from rapt.transformers._room import extended

Pair = tuple[torch.Tensor, torch.Tensor]

_SCALED_TYPES = (torch.int8, torch.float8_e4m3fn)
_HALF_TYPES = (torch.bfloat16, torch.float16)
TYPES = (*_SCALED_TYPES, *_HALF_TYPES, torch.float32, torch.float64)


class Rounded(Deferred):
    """A (batch, head, token, channel) tensor of the model's type, built only if it is read.

    Most models hand a cache's keys straight to attention, which reads the parts: the stored
    numbers and, for 8 bits, the scale of each token and head. Any other operation gets a copy of
    the values that they stand for. The methods by which Transformers crops and reorders a cache
    act on the parts.
    """

    stored: torch.Tensor  # float8 is held as uint8, since PyTorch cannot unpickle the former.
    scales: torch.Tensor | None  # With one channel, so that both parts take the same indices.

    def __new__(
        cls, dtype: torch.dtype, stored: torch.Tensor, scales: torch.Tensor | None = None
    ) -> "Rounded":
        return cls._make_wrapper_subclass(cls, stored.shape, dtype=dtype, device=stored.device)

    def __init__(
        self, dtype: torch.dtype, stored: torch.Tensor, scales: torch.Tensor | None = None
    ) -> None:
        self.stored, self.scales = stored, scales

    def build(self) -> torch.Tensor:
        return self._values_in(self.dtype)

    def edit(self, change: Change) -> None:
        """In float32, the tokens that `change` leaves alone are rounded to what they were."""
        values = self._values_in(torch.float32)
        change(values)
        _write_alone(self, values)

    def _viewed(self, operator: Any, rest: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is not torch.ops.aten.detach.default:
            return super()._viewed(operator, rest, kwargs)
        with torch.inference_mode(self.is_inference()):
            return each_part(torch.detach, self)

    def __getitem__(self, index: Any) -> torch.Tensor:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is not None and all(x is ... or isinstance(x, slice) for x in rest):
            shape = self.stored[index].shape
            if len(shape) == self.ndim and shape[-1] == self.shape[-1]:
                return each_part(lambda part: part[index], self)
        return super().__getitem__(index)

    def index_select(self, dim: Any, index: torch.Tensor) -> torch.Tensor:
        source = self if dim == 0 else with_values(self)
        return each_part(lambda part: part.index_select(dim, index), source)

    def repeat_interleave(self, repeats: Any, dim: Any = None, **rest: Any) -> torch.Tensor:
        source = self if dim == 0 else with_values(self)
        return each_part(lambda part: part.repeat_interleave(repeats, dim, **rest), source)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Rounded({self.dtype}, stored={self.stored}, scales={self.scales})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return each_part(lambda part: copy.deepcopy(part, memo), self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Rounded, (self.dtype, self.stored, self.scales)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["stored"] if self.scales is None else ["stored", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], dtype: torch.dtype, *_layout: Any) -> "Rounded":
        return Rounded(dtype, parts["stored"], parts.get("scales"))

    def _values_in(self, dtype: torch.dtype) -> torch.Tensor:
        wide = dtype if self.scales is None else torch.float32
        values = _numbers_of(self).to(wide, copy=True, memory_format=torch.contiguous_format)
        return values if self.scales is None else values.mul_(self.scales).to(dtype)


def each_part(function: Callable[[torch.Tensor], torch.Tensor], tensor: Any) -> torch.Tensor:
    """Apply a function that treats all channels alike, to any tensor."""
    if not isinstance(tensor, Rounded):
        return function(tensor)
    scales = None if tensor.scales is None else function(tensor.scales)
    return Rounded(tensor.dtype, function(tensor.stored), scales)


def append_rounded(held: Pair | None, new: Pair, dtype: torch.dtype) -> Pair:
    """The keys and values of `held` and then of `new`, as a cache of type `dtype` stores them."""
    if held is None:
        held = _no_tokens(new[0], dtype), _no_tokens(new[1], dtype)
    elif not (_type_of(held[0]) is dtype and _type_of(held[1]) is dtype):
        held = append_rounded(None, held, dtype)  # A caller has given the layer other tensors.
    keys, values = _extended(held[0], new[0]), _extended(held[1], new[1])
    _write_last(keys, values, _constant(new[0]), _constant(new[1]))
    return keys, values


def with_gradient(whole: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
    """`whole`, whose last tokens pass their gradient to `last` as if they had not been rounded."""
    if not library.may_be_differentiated(last):
        return whole
    earlier = whole.shape[2] - last.shape[2]
    zeros = torch.nn.functional.pad(last - last.detach(), (0, 0, earlier, 0))
    return with_values(whole) + zeros  # type: ignore[no-any-return]


def attend(query: torch.Tensor, key: Any, value: Any, options: Options) -> torch.Tensor:
    """`rapt.attention` with heads before tokens, which reads the parts wherever a kernel can."""
    if isinstance(key, Rounded) and isinstance(value, Rounded):
        k, v = _numbers_of(key), _numbers_of(value)
        if k.dtype in _HALF_TYPES and query.dtype in (k.dtype, torch.float32):
            return rapt.attention(query, k, v, layout="bhsd", **options)
        if key.scales is not None and value.scales is not None and _suits_a_cache(query, options):
            lengths = torch.full(k.shape[:1], k.shape[2], dtype=torch.int64, device=k.device)
            out: torch.Tensor = rapt.attention_cached(
                query, k, v, lengths, layout="bhsd", **_scales_of(key, value), **options
            )
            return out
    return rapt.attention(query, with_values(key), with_values(value), layout="bhsd", **options)


def _suits_a_cache(query: torch.Tensor, options: Options) -> bool:
    """`rapt.attention_cached` has no gradient, and reads no 8-bit cache in float64."""
    tensors = query, options["sinks"], *(options["bias"] or ())
    return not library.may_be_differentiated(*tensors) and query.dtype is not torch.float64


def _no_tokens(like: torch.Tensor, dtype: torch.dtype) -> Rounded:
    batch, heads, _, channels = like.shape
    stored_type = torch.uint8 if dtype is torch.float8_e4m3fn else dtype
    stored = torch.empty((batch, heads, 0, channels), dtype=stored_type, device=like.device)
    if dtype not in _SCALED_TYPES:
        return Rounded(like.dtype, stored)
    return Rounded(like.dtype, stored, stored.new_empty((batch, heads, 0, 1), dtype=torch.float32))


def _extended(held: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    (batch, heads, _, channels), count = held.shape, new.shape[-2]
    if new.shape != (batch, heads, count, channels):
        raise rapt.ArgumentError(
            f"the new keys or values have shape {tuple(new.shape)}; expected "
            f"({batch}, {heads}, tokens, {channels}), as in the cache"
        )
    return each_part(lambda part: extended(part, count), held)


def _write_last(keys: Any, values: Any, k: torch.Tensor, v: torch.Tensor) -> None:
    """Store `k` and `v` as the last tokens of `keys` and `values`."""
    (batch, heads, total, _), count = keys.shape, k.shape[2]
    if keys.scales is None:
        keys.stored[:, :, total - count :], values.stored[:, :, total - count :] = k, v
    elif v.shape[1] != heads:
        _write_alone(keys, k)
        _write_alone(values, v)
    elif count:
        slots = torch.arange(total - count, total, device=k.device)[None]
        if batch != 1:
            slots = slots + torch.arange(0, batch * total, total, device=k.device)[:, None]
        if k.dtype is not v.dtype:  # Under autocast, rotation may leave only the keys in float32.
            k, v = k.float(), v.float()
        caches = _numbers_of(keys), _numbers_of(values)
        rapt.write_cache(*caches, k, v, slots, layout="bhsd", **_scales_of(keys, values))


def _write_alone(tensor: Any, states: torch.Tensor) -> None:
    """`rapt.write_cache` takes a pair, so the other half goes to memory that nothing reads."""
    _write_last(tensor, each_part(torch.empty_like, tensor), states, states)


def _constant(states: torch.Tensor) -> torch.Tensor:
    is_tracked = states.requires_grad or internals.in_forward_mode()
    return with_values(states.detach() if is_tracked else states)  # type: ignore[no-any-return]


def _type_of(tensor: torch.Tensor) -> torch.dtype | None:
    if not isinstance(tensor, Rounded):
        return None
    return torch.float8_e4m3fn if tensor.stored.dtype is torch.uint8 else tensor.stored.dtype


def _numbers_of(tensor: Rounded) -> torch.Tensor:
    stored = tensor.stored
    return stored.view(torch.float8_e4m3fn) if stored.dtype is torch.uint8 else stored


def _scales_of(keys: Any, values: Any) -> Options:
    return {"k_scale": keys.scales.squeeze(3), "v_scale": values.scales.squeeze(3)}
