"""Keys or values that a cache stores in another type than the model's, such as 8 bits."""

from collections.abc import Callable
from typing import Any

import torch

import rapt
from rapt._arrays.torch import internals
from rapt.transformers._pattern import Options

_SCALED_TYPES = (torch.int8, torch.float8_e4m3fn)
_HALF_TYPES = (torch.bfloat16, torch.float16)
TYPES = (*_SCALED_TYPES, *_HALF_TYPES, torch.float32, torch.float64)


class Rounded(torch.Tensor):
    """A (batch, head, token, channel) tensor of the model's type, built only if it is read.

    Most models hand a cache's keys straight to attention, which reads the `parts`: the stored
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

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Any,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if operator is torch.ops.aten.detach.default:
            return each_part(torch.detach, args[0])
        rest, kwargs = internals.tree_map(with_values, (args[1:], kwargs or {}))
        if isinstance(args[0], Rounded) and internals.writes_first_argument(operator):
            return args[0]._edit(lambda values: operator(values, *rest, **kwargs))
        return operator(internals.tree_map(with_values, args[0]), *rest, **kwargs)

    def __getitem__(self, index: Any) -> torch.Tensor:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if first is not None and all(x is ... or isinstance(x, slice) for x in rest):
            stored = self.stored[index]
            if stored.ndim == self.ndim and stored.shape[-1] == self.shape[-1]:
                return Rounded(self.dtype, stored, *[x[index] for x in _parts_of(self)[1:]])
        return with_values(self)[index]  # type: ignore[no-any-return]

    def __setitem__(self, index: Any, value: Any) -> None:
        value = value.float() if isinstance(value, torch.Tensor) else value
        self._edit(lambda values: values.__setitem__(index, value))

    def index_select(self, dim: Any, index: torch.Tensor) -> torch.Tensor:
        source = self if dim == 0 else with_values(self)
        return each_part(lambda part: part.index_select(dim, index), source)

    def repeat_interleave(self, repeats: Any, dim: Any = None, **rest: Any) -> torch.Tensor:
        source = self if dim == 0 else with_values(self)
        return each_part(lambda part: part.repeat_interleave(repeats, dim, **rest), source)

    def numpy(self, *, force: bool = False) -> Any:
        return with_values(self).numpy(force=force)

    def tolist(self) -> Any:
        return with_values(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Rounded({self.dtype}, stored={self.stored}, scales={self.scales})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return each_part(lambda part: part.__deepcopy__(memo), self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Rounded, (self.dtype, self.stored, self.scales)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["stored"] if self.scales is None else ["stored", "scales"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], dtype: torch.dtype, *_layout: Any) -> "Rounded":
        return Rounded(dtype, parts["stored"], parts.get("scales"))

    def _values_in(self, dtype: torch.dtype) -> torch.Tensor:
        if self.scales is None:
            return self.stored.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return _numbers_of(self).float().mul_(self.scales).to(dtype)

    def _edit(self, change: Callable[[torch.Tensor], object]) -> "Rounded":
        """In float32, the tokens that `change` leaves alone are rounded to what they were."""
        values = self._values_in(torch.float32)
        change(values)
        changed, _ = rounded(values, values, _type_of(self))
        for part, new in zip(_parts_of(self), _parts_of(changed), strict=True):
            part.copy_(new)
        return self


def with_values(value: Any) -> Any:
    """`value` itself, or its array if it is rounded."""
    return value._values_in(value.dtype) if isinstance(value, Rounded) else value


def each_part(function: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
    """Apply a function that treats all channels alike. The tensors are all stored in one way."""
    if not isinstance(tensors[0], Rounded):
        return function(*tensors)
    parts = zip(*[_parts_of(tensor) for tensor in tensors], strict=True)
    return Rounded(tensors[0].dtype, *[function(*same) for same in parts])


def rounded(
    keys: torch.Tensor, values: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The two as a cache of type `dtype` stores them, with no gradient."""
    if all(isinstance(x, Rounded) and _type_of(x) is dtype for x in (keys, values)):
        return keys, values
    keys, values = with_values(keys).detach(), with_values(values).detach()
    if dtype not in _SCALED_TYPES:
        return Rounded(keys.dtype, keys.to(dtype)), Rounded(values.dtype, values.to(dtype))
    batch, heads, tokens, _ = keys.shape
    if values.shape[1] != heads:
        return rounded(keys, keys, dtype)[0], rounded(values, values, dtype)[0]
    k, v = keys.new_empty(keys.shape, dtype=dtype), values.new_empty(values.shape, dtype=dtype)
    k_scale = keys.new_empty((batch, heads, tokens), dtype=torch.float32)
    v_scale = torch.empty_like(k_scale)
    slots = torch.arange(batch * tokens, device=keys.device).view(batch, tokens)
    # Under autocast, rotary embeddings may leave only the keys in float32.
    pair = (keys, values) if keys.dtype is values.dtype else (keys.float(), values.float())
    rapt.write_cache(k, v, *pair, slots, layout="bhsd", k_scale=k_scale, v_scale=v_scale)
    if dtype is torch.float8_e4m3fn:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    return Rounded(keys.dtype, k, k_scale[..., None]), Rounded(values.dtype, v, v_scale[..., None])


def with_gradient(whole: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
    """`whole`, whose last tokens pass their gradient to `last` as if they had not been rounded."""
    if not (last.requires_grad and torch.is_grad_enabled()):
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
            scales: Options = {"k_scale": key.scales[..., 0], "v_scale": value.scales[..., 0]}
            out: torch.Tensor = rapt.attention_cached(
                query, k, v, lengths, layout="bhsd", **scales, **options
            )
            return out
    return rapt.attention(query, with_values(key), with_values(value), layout="bhsd", **options)


def _suits_a_cache(query: torch.Tensor, options: Options) -> bool:
    """`rapt.attention_cached` has no gradient, and reads no 8-bit cache in float64."""
    tensors = query, options["sinks"], *(options["bias"] or ())
    is_tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    return not is_tracked and query.dtype is not torch.float64


def _type_of(tensor: Rounded) -> torch.dtype:
    return torch.float8_e4m3fn if tensor.stored.dtype is torch.uint8 else tensor.stored.dtype


def _numbers_of(tensor: Rounded) -> torch.Tensor:
    stored = tensor.stored
    return stored.view(torch.float8_e4m3fn) if stored.dtype is torch.uint8 else stored


def _parts_of(tensor: Any) -> tuple[torch.Tensor, ...]:
    return (tensor.stored,) if tensor.scales is None else (tensor.stored, tensor.scales)
