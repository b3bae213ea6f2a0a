"""The passes under vmap.

The mapped axis becomes one more batch axis where that means the same and repeats no q, k or v.
Otherwise the entries run one after another: one more axis would renumber the sequences that dropout
and functions see, and cannot hold mapped offsets, sinks, seeds or tables.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import batching

from rapt._calls.parameters import is_table
from rapt.jax._operands import Arrays, Operands, Settings
from rapt.jax._passes import PASSES, Pass

_MOST_AXES = 12
# These arrays begin with the batch axes. The first kind may have axes of size 1 there.
_BROADCAST = ("mask", "bias")
_OF_SEQUENCES = ("q", "k", "v", "key_mask", *_BROADCAST)


def _varies(mapped: Operands, wanted: tuple[int, ...], place: int) -> bool:
    """Whether an input, or a derivative that must have its shape, differs between the entries."""
    fields = mapped.inputs, mapped.tangents, mapped.second_tangents
    return place in wanted or any(field[place] for field in fields if field)


def _takes_batch_axis(
    settings: Settings, at: Operands, mapped: Operands, wanted: tuple[int, ...]
) -> bool:
    scalars = dict(settings.scalars)
    texts = scalars.get("_mask_text", "") + scalars.get("_score_text", "")
    if scalars.get("dropout") or "mask" in scalars or "batch" in texts:
        return False

    def fits(place: int, key: str) -> bool:
        is_shared = is_table(key) or (key in ("sinks", "alibi") and at.inputs[place].ndim == 1)
        return key in _OF_SEQUENCES or (is_shared and not _varies(mapped, wanted, place))

    has_room = at.inputs[0].ndim <= _MOST_AXES
    return (
        has_room and all(mapped.inputs[:3]) and all(map(fits, range(len(at.inputs)), settings.keys))
    )


def _with_batch_axis(
    settings: Settings, at: Operands, mapped: Operands, wanted: tuple[int, ...]
) -> Operands:
    size = at.inputs[0].shape[0]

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

    if _takes_batch_axis(settings, at, mapped, wanted):
        results = of(settings, _with_batch_axis(settings, at, mapped, wanted), wanted)
    else:
        entries = [x if flag else None for x, flag in zip(leaves, flags, strict=True)]
        results = jax.lax.map(of_entry, entries)
    return results, [0] * len(results)


for _pass in PASSES:
    batching.primitive_batchers[_pass.primitive] = functools.partial(_rule, _pass)
