"""The mask function, whose result is a 4-D tensor to the model and a `Pattern` to Rapt."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

import rapt
from rapt._arrays.torch import internals
from rapt.transformers._pattern import Pattern

_ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
_COPIES = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
# Autograd turns these into copies or aliases, but inference mode leaves them whole.
_CASTS = (torch.ops.aten.to, torch.ops.aten.type_as)
_SLICE_DEFAULTS: tuple[Any, ...] = (0, None, None, 1)  # The axis, start, stop and step.


class LazyMask(torch.Tensor):
    """The additive mask of eager attention, built only if a model computes with it.

    Between the mask function and the attention function a mask is in the model's hands. Most
    models only pass it on, or a cast of it or some of its rows, and then no (queries, keys) array
    ever exists. Some join it to another or add it to scores of their own: they get the numbers that
    they were written for.
    """

    _rapt_pattern: Pattern

    def __new__(
        cls,
        pattern: Pattern,
        dtype: torch.dtype,
        device: torch.device,
        strides: tuple[int, ...] | None = None,
    ) -> "LazyMask":
        batch, queries, keys = pattern.sizes
        mask = cls._make_wrapper_subclass(
            cls, (batch, 1, queries, keys), strides=strides, dtype=dtype, device=device
        )
        mask._rapt_pattern = pattern
        return mask

    # Reading the shape, and calls that change nothing such as `contiguous`, must not build it.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Any,
        types: tuple[type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if operator.overloadpacket in _CASTS:
            return operator.decompose(*args, **kwargs)
        if operator in _COPIES:
            mask = args[0]
            dtype, device = kwargs.get("dtype") or mask.dtype, kwargs.get("device") or mask.device
            if dtype.is_floating_point and device == mask.device:
                twin = mask._rapt_pattern.copy_as(dtype)
                if twin is not None:
                    return cls(twin, dtype, device)
        pattern = _pattern_of_view(operator, args)
        if pattern is not None:
            return cls(pattern, args[0].dtype, args[0].device, args[0].stride())
        args, kwargs = internals.tree_map(with_values, (args, kwargs))
        return operator(*args, **kwargs)


def _pattern_of_view(operator: Callable[..., Any], args: tuple[Any, ...]) -> Pattern | None:
    """The pattern of the result, if it is the whole mask or a run of its rows."""
    # A reentrant checkpoint detaches its inputs, and a slice that keeps everything is an alias.
    if operator in _ALIASES:
        return pattern_of(args[0])
    if operator is not torch.ops.aten.slice.Tensor:
        return None
    mask = args[0]
    axis, start, stop, step = args[1:] + _SLICE_DEFAULTS[len(args) - 1 :]
    pattern: Pattern = mask._rapt_pattern
    kept = range(mask.shape[axis])[start:stop:step]
    if len(kept) == mask.shape[axis]:
        return pattern
    # Gemma 4 drops all but a prompt's last queries before the layers that share a cache.
    return pattern.rows(kept.start, kept.stop) if axis in (2, -2) and step == 1 and kept else None


def with_values(value: Any) -> Any:
    """`value` itself, or its array if it is a lazy mask."""
    return value._rapt_pattern.dense() if isinstance(value, LazyMask) else value


def pattern_of(mask: Any) -> Pattern | None:
    """What `make_mask` was told, if `mask` is its result."""
    pattern: Pattern | None = getattr(mask, "_rapt_pattern", None)
    if pattern is None or isinstance(mask, LazyMask):
        return pattern
    if torch.compiler.is_compiling():
        _refuse_edits(mask)
        return pattern
    return None if internals.was_edited(mask) else pattern


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _refuse_edits(mask: torch.Tensor) -> None:
    """Dynamo cannot branch on an edit, but it calls this on its own stand-in for the mask."""
    if internals.was_edited(mask):
        raise rapt.UnsupportedError(
            "The model changed its attention mask in place, which Rapt cannot follow in compiled "
            "code. Change a clone of the mask, or do not compile the model."
        )


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | rapt.BlockMask | None = None,
    local_size: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **_hints: Any,
) -> torch.Tensor | rapt.BlockMask:
    """Describe the mask of one forward pass, for all the layers of one kind.

    The hints that allow a mask to be skipped are not taken, since a layer with no mask has to
    guess whether it is causal.
    """
    if isinstance(attention_mask, rapt.BlockMask):
        return _cropped(attention_mask, q_length, kv_length, q_offset, kv_offset)
    if attention_mask is not None and attention_mask.ndim != 2:
        raise rapt.ArgumentError(
            f"attention_mask has shape {tuple(attention_mask.shape)}; expected (batch, keys) for "
            "padding, or (batch, heads, queries, keys) for a mask of your own."
        )
    pattern = Pattern(
        mask_function,
        attention_mask,
        sizes=(batch_size, q_length, kv_length),
        q_offset=q_offset,
        kv_offset=kv_offset,
        window_hint=local_size,
        dtype=dtype,
        device=device,
        use_vmap=use_vmap,
    )
    if not torch.compiler.is_compiling():
        return LazyMask(pattern, dtype, torch.device(device))
    # A graph is lazy in itself: the compiler drops the array unless the model computes with it.
    mask = pattern.additive()
    mask._rapt_pattern = pattern  # type: ignore[attr-defined]
    return mask


def _cropped(
    mask: rapt.BlockMask, queries: int, keys: int, q_offset: int | torch.Tensor, kv_offset: int
) -> rapt.BlockMask:
    """A caller's mask is over positions, and a layer counts from its own first query and key."""
    if not isinstance(q_offset, torch.Tensor):
        if q_offset + queries > mask.q_len or kv_offset + keys > mask.kv_len:
            raise rapt.ArgumentError(
                f"attention_mask is {mask!r}; expected one that covers {q_offset + queries} "
                f"positions and {kv_offset + keys} keys, those of the cache included."
            )
        if queries == mask.q_len and kv_offset == 0:
            return mask

    def shifted(b: Any, h: Any, p: Any, j: Any) -> Any:
        return mask(b, h, p + q_offset, j + kv_offset)

    return rapt.block_mask(shifted, queries, keys, batch=mask.batch, heads=mask.heads)
