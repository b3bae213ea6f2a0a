"""The passes under vmap.

The mapped axis becomes one more batch axis where that means the same. Otherwise the entries run one
after another: one more axis would renumber the sequences that dropout and functions see, and cannot
hold mapped offsets, sinks, seeds or tables. Queries that share their keys become heads instead.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from rapt._calls.parameters import is_table
from rapt.jax._operands import Arrays, Operands, Settings
from rapt.jax._passes import FOR_DERIVATIVES, FORWARD, PASSES, Pass

_MOST_AXES = 12
# XLA has no broadcast views, so a batch axis would repeat a q, k or v that is not mapped. That pays
# only while a copy takes less time than a callback, and the copies should stay in the cache.
_MOST_BYTES_REPEATED = 1 << 16
_BYTES_OF_COPIES = 1 << 21
# These arrays begin with the batch axes. The first kind may have axes of size 1 there.
_BROADCAST = ("mask", "bias")
_OF_SEQUENCES = ("q", "k", "v", "key_mask", *_BROADCAST)


def _varies(mapped: Operands, wanted: tuple[int, ...], place: int) -> bool:
    """Whether an input, or a derivative that must have its shape, differs between the entries."""
    fields = mapped.inputs, mapped.tangents, mapped.second_tangents
    return place in wanted or any(field[place] for field in fields if field)


def _reads(settings: Settings, index: str) -> bool:
    """Whether dropout, a block mask or a function may depend on that number."""
    scalars = dict(settings.scalars)
    texts = scalars.get("_mask_text", "") + scalars.get("_score_text", "")
    return bool(scalars.get("dropout")) or "mask" in scalars or index in texts


def _takes_batch_axis(
    settings: Settings, at: Operands, mapped: Operands, wanted: tuple[int, ...]
) -> bool:
    def fits(place: int, key: str) -> bool:
        is_shared = is_table(key) or (key in ("sinks", "alibi") and at.inputs[place].ndim == 1)
        return key in _OF_SEQUENCES or (is_shared and not _varies(mapped, wanted, place))

    has_room = at.inputs[0].ndim - mapped.inputs[0] < _MOST_AXES - 1
    all_fit = all(map(fits, range(len(at.inputs)), settings.keys))
    return has_room and all_fit and not _reads(settings, "batch")


def _takes_more_heads(settings: Settings, at: Operands, mapped: Operands) -> bool:
    def fits(key: str, x: Any) -> bool:
        return x.shape[-3:-2] in ((), (1,)) if key in _BROADCAST else key not in ("sinks", "alibi")

    all_fit = all(map(fits, settings.keys, at.inputs))
    return all_fit and not any(mapped.inputs[1:]) and not _reads(settings, "head")


def _as_more_heads(settings: Settings, at: Operands) -> Arrays:
    """The forward pass, with the entries of each head side by side in the group of its KV head."""
    q, *rest = at.inputs
    axis = -3 if dict(settings.scalars).get("layout") == "bhsd" else -2
    entries, heads = q.shape[0], q.shape[axis]
    joined = jax.lax.collapse(jnp.moveaxis(q, 0, axis), q.ndim + axis - 1, q.ndim + axis + 1)

    def parted(x: Any, axis: int) -> Any:
        shape = *x.shape[:axis], heads, entries, *x.shape[axis + 1 :]
        return jnp.moveaxis(x.reshape(shape), axis, 0)

    return [*map(parted, FORWARD(settings, Operands([joined, *rest])), (axis, -2, -3))]


def _repeated_bytes(at: Operands, mapped: Operands) -> int:
    pairs = zip(at.inputs[:3], mapped.inputs, strict=False)
    return sum(x.size * x.dtype.itemsize for x, is_mapped in pairs if not is_mapped)


def _with_batch_axis(
    settings: Settings, at: Operands, mapped: Operands, wanted: tuple[int, ...], size: int
) -> Operands:
    def spread(x: Any, is_mapped: bool, size: int = size) -> Any:
        return x if x is None or is_mapped else jnp.broadcast_to(x, (size, *x.shape))

    def like_input(place: int, x: Any, is_mapped: bool) -> Any:
        key = settings.keys[place]
        if key not in _OF_SEQUENCES:
            return x
        is_shared = key in _BROADCAST and not _varies(mapped, wanted, place)
        return spread(x, is_mapped, 1 if is_shared else size)

    def field(name: str, arrays: Arrays, flags: Arrays) -> Arrays:
        if name in ("inputs", "tangents", "second_tangents"):
            return [*map(like_input, range(len(arrays)), arrays, flags)]
        return [*map(spread, arrays, flags)]

    return Operands(*map(field, Operands._fields, at, mapped))


def _rule(
    of: Pass, leaves: Arrays, axes: Arrays, *, settings: Settings, tree: Any, wanted: Any
) -> tuple[Arrays, Arrays]:
    flags = [axis is not None for axis in axes]
    leaves = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(leaves, axes, strict=True)]
    at, mapped = tree.unflatten(leaves), tree.unflatten(flags)

    def of_entry(entry: Arrays) -> Arrays:
        own = [x if flag else shared for x, shared, flag in zip(entry, leaves, flags, strict=True)]
        return of(settings, tree.unflatten(own), wanted)

    size, repeated = leaves[flags.index(True)].shape[0], _repeated_bytes(at, mapped)
    is_batch = repeated <= _MOST_BYTES_REPEATED and _takes_batch_axis(settings, at, mapped, wanted)
    # Statistics serve only passes with the same groups of heads, whose scores round alike.
    is_last = of is FORWARD and wanted != FOR_DERIVATIVES
    if is_last and size and _takes_more_heads(settings, at, mapped):
        results = _as_more_heads(settings, at)
    elif is_batch and size * repeated <= _BYTES_OF_COPIES:
        results = of(settings, _with_batch_axis(settings, at, mapped, wanted, size), wanted)
    else:
        entries = [x if flag else None for x, flag in zip(leaves, flags, strict=True)]
        # A group of entries comes back to this rule, and is then small enough.
        group = _BYTES_OF_COPIES // repeated if is_batch else None
        results = jax.lax.map(of_entry, entries, batch_size=group)
    return results, [0] * len(results)


for _pass in PASSES:
    batching.primitive_batchers[_pass.primitive] = functools.partial(_rule, _pass)
